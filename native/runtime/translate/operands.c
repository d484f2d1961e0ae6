/* Keeps an operand pointing where it did, at any distance from the cache. */
#include "block.h"

/* Has the operand go by a register that the instruction does not use. */
static void relocate_far(uint8_t *code, const struct instruction *found, uintptr_t pc,
                         uintptr_t target) {
    uint8_t *payload = code + found->opcode + 1, *modrm = code + found->modrm;
    unsigned used = 1 << (*modrm >> 3 & 7);
    if (found->encoding != LEGACY)
        used |= 1 << (~payload[found->encoding != VEX2] >> 3 & 7);
    enum reg scratch = !(used >> RSI & 1) ? RSI : !(used >> RDI & 1) ? RDI : RBP;
    enum state spilled = RBP_SPILLED * (scratch - RSP);
    if (found->rex)
        code[found->opcode - 1] &= ~REX_B;
    if (found->encoding >= VEX3)
        *payload |= 0x20;
    *modrm = 0x80 | (*modrm & 0x38) | scratch;
    emit_32(modrm + 1, 0);
    block.out = emit_spill(block.out, scratch, SPILL_SCRATCH);
    mark(pc, spilled);
    block.out = emit_set(block.out, scratch, target);
    copy(code, found->length);
    mark(pc + found->length, spilled);
    block.out = emit_unspill(block.out, scratch, SPILL_SCRATCH);
}

/* An absolute address takes a SIB byte, in which an extended index would mean a register. */
static bool can_be_absolute(const uint8_t *code, const struct instruction *found,
                            uintptr_t target) {
    bool extends = found->encoding >= VEX3 ? !(code[found->opcode + 1] & 0x40) : found->rex & REX_X;
    return target < 1ul << 31 && !extends && found->length < MAX_INSTRUCTION;
}

void operands_relocate(const uint8_t *original, const struct instruction *found, uintptr_t pc) {
    uint8_t code[DECODE_REACH];
    __builtin_memcpy(code, original, 8);
    __builtin_memcpy(code + 8, original + 8, 8);
    if (found->prefixes & PREFIX_GS) /* The guest's GS has the base 0, as DS does. */
        for (int i = 0; i < found->opcode; i++)
            code[i] = code[i] == 0x65 ? 0x3e : code[i];
    unsigned rest = found->modrm + 5, more = found->length - rest;
    uintptr_t target = pc + found->length + read_32(code + found->modrm + 1);
    if (!found->is_relative || is_near(target, (uintptr_t)cache.code)) {
        copy(code, found->length);
        if (found->is_relative)
            emit_distance(block.out - more - 4, (void *)target, more);
        return;
    }
    if (can_be_absolute(code, found, target)) {
        copy(code, found->modrm);
        block.out = emit_32(emit_8(emit_8(block.out, code[found->modrm] ^ 1), 0x25), target);
        copy(code + rest, more);
    } else {
        relocate_far(code, found, pc, target);
    }
    mark(pc + found->length, ADVANCES);
}
