/* The instructions that the translator writes. Each returns the end of what it wrote, and none but
 * those that say so changes a flag. */
#pragma once

#include "../sys.h"

enum reg { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI };

enum { JUMP_LENGTH = 5, NOT_EQUAL = 5 };

static inline bool is_near(uintptr_t one, uintptr_t other) {
    enum { REACH = 0x70000000 }; /* leaves room for the whole cache */
    return one - other + REACH < 2ul * REACH;
}

#define EMIT(at, bytes)                                                                            \
    ((uint8_t *)__builtin_memcpy(at, bytes, sizeof bytes - 1) + sizeof bytes - 1)

static inline uint8_t *emit_8(uint8_t *at, uint8_t value) {
    *at = value;
    return at + 1;
}

static inline uint8_t *emit_32(uint8_t *at, uint32_t value) {
    return (uint8_t *)__builtin_memcpy(at, &value, sizeof value) + sizeof value;
}

static inline uint8_t *emit_64(uint8_t *at, uint64_t value) {
    return (uint8_t *)__builtin_memcpy(at, &value, sizeof value) + sizeof value;
}

/* A displacement, in an instruction that has `more` bytes after it. */
static inline uint8_t *emit_distance(uint8_t *at, const void *target, int more) {
    return emit_32(at, (const uint8_t *)target - (at + 4 + more));
}

static inline uint8_t *emit_jump(uint8_t *at, const void *target) {
    return emit_distance(emit_8(at, 0xe9), target, 0);
}

/* These three leave the displacement, which they keep within 32 aligned bytes, to be linked. */
static inline uint8_t *emit_padding(uint8_t *at, int opcode_length) {
    while ((uintptr_t)(at + opcode_length) % 32 > 28)
        at = emit_8(at, 0x3e);
    return at;
}

static inline uint8_t *emit_open_jump(uint8_t *at) {
    return emit_8(emit_padding(at, 1), 0xe9) + 4;
}

static inline uint8_t *emit_open_call(uint8_t *at) {
    return emit_8(emit_padding(at, 1), 0xe8) + 4;
}

static inline uint8_t *emit_open_branch(uint8_t *at, unsigned condition) {
    return emit_8(emit_8(emit_padding(at, 2), 0x0f), 0x80 | condition) + 4;
}

static inline uint8_t *emit_branch(uint8_t *at, unsigned condition, const void *target) {
    return emit_distance(emit_8(emit_8(at, 0x0f), 0x80 | condition), target, 0);
}

static inline uint8_t *emit_short_jump(uint8_t *at, int8_t distance) {
    return emit_8(emit_8(at, 0xeb), distance);
}

/* For 0, jrcxz passes over the jump. For 1, `loop` leads into a long nop whose last five bytes are
 * the jump, so that the usual case takes no branch; but only AMD's `loop` is fast. */
static inline uint8_t *emit_jump_unless_rcx_is(uint8_t *at, bool value, const void *target) {
    at = value ? EMIT(at, "\xe2\x03") : EMIT(at, "\xe3\x08");
    return emit_jump(value ? EMIT(at, "\x0f\x1f\x84") : EMIT(at, "\x3e\x3e\x3e"), target);
}

static inline uint8_t *emit_ret(uint8_t *at) {
    return emit_8(at, 0xc3);
}

static inline uint8_t *emit_ud2(uint8_t *at) {
    return EMIT(at, "\x0f\x0b");
}

static inline uint8_t *emit_nop_like_jump(uint8_t *at) {
    return EMIT(at, "\x0f\x1f\x44\x00\x00");
}

/* mov %reg, %gs:slot, and back */
static inline uint8_t *emit_spill(uint8_t *at, enum reg reg, int slot) {
    return emit_32(emit_8(emit_8(EMIT(at, "\x65\x48\x89"), reg << 3 | 4), 0x25), slot);
}

static inline uint8_t *emit_unspill(uint8_t *at, enum reg reg, int slot) {
    return emit_32(emit_8(emit_8(EMIT(at, "\x65\x48\x8b"), reg << 3 | 4), 0x25), slot);
}

static inline uint8_t *emit_spill_number(uint8_t *at, int slot, uint32_t number) {
    return emit_32(emit_32(EMIT(at, "\x65\xc7\x04\x25"), slot), number);
}

/* jmp *%gs:field */
static inline uint8_t *emit_jump_by_thread(uint8_t *at, int field) {
    return emit_32(EMIT(at, "\x65\xff\x24\x25"), field);
}

static inline uint8_t *emit_set(uint8_t *at, enum reg reg, uint64_t value) {
    return emit_64(emit_8(emit_8(at, 0x48), 0xb8 | reg), value);
}

static inline uint8_t *emit_push_number(uint8_t *at, int32_t value) {
    return emit_32(emit_8(at, 0x68), value);
}

static inline uint8_t *emit_push_from(uint8_t *at, const uint64_t *literal) {
    return emit_distance(EMIT(at, "\xff\x35"), literal, 0);
}

static inline uint8_t *emit_pop_rdx(uint8_t *at) {
    return emit_8(at, 0x5a);
}

static inline uint8_t *emit_peek_rdx(uint8_t *at) {
    return EMIT(at, "\x48\x8b\x14\x24");
}

static inline uint8_t *emit_drop_word(uint8_t *at) {
    return EMIT(at, "\x48\x8d\x64\x24\x08");
}

static inline uint8_t *emit_drop(uint8_t *at, uint32_t size) {
    return emit_32(EMIT(at, "\x48\x8d\xa4\x24"), size);
}

static inline uint8_t *emit_rcx_plus_rdx(uint8_t *at) {
    return EMIT(at, "\x48\x8d\x0c\x11");
}

static inline uint8_t *emit_rcx_as_rdx_plus(uint8_t *at, int32_t value) {
    return emit_32(EMIT(at, "\x48\x8d\x8a"), value);
}

/* RCX becomes the place of RDX in a table: an index if that is wide, and otherwise an offset. */
static inline uint8_t *emit_table_index(uint8_t *at, bool is_wide) {
    return is_wide ? EMIT(at, "\x0f\xb7\xca") : EMIT(at, "\x8d\x0c\xd5\0\0\0\0\x0f\xb7\xc9");
}

static inline uint8_t *emit_table_operand(uint8_t *at, unsigned reg, void *table, bool is_wide) {
    at = is_wide ? emit_8(emit_8(at, reg << 3 | 4), 0xcd) : emit_8(at, 0x80 | reg << 3 | RCX);
    return emit_32(at, (uintptr_t)table);
}

static inline uint8_t *emit_table_jump(uint8_t *at, void *table, bool is_wide) {
    return emit_table_operand(emit_8(at, 0xff), 4, table, is_wide);
}

static inline uint8_t *emit_table_call(uint8_t *at, void *table, bool is_wide) {
    return emit_table_operand(emit_8(at, 0xff), 2, table, is_wide);
}

/* RSP points into the table, and RCX holds what RSP was. */
static inline uint8_t *emit_table_as_stack(uint8_t *at, void *table, bool is_wide) {
    return EMIT(emit_table_operand(emit_8(at, 0x8d), RCX, table, is_wide), "\x48\x87\xcc");
}

static inline uint8_t *emit_stack_from_rcx(uint8_t *at) {
    return EMIT(at, "\x48\x89\xcc");
}

/* The flags go to AX and back, as lahf and seto put them. */
static inline uint8_t *emit_lahf(uint8_t *at) {
    return emit_8(at, 0x9f);
}

static inline uint8_t *emit_seto_al(uint8_t *at) {
    return EMIT(at, "\x0f\x90\xc0");
}

static inline uint8_t *emit_flags_from_ax(uint8_t *at) {
    return EMIT(at, "\x3c\x81\x9e"); /* cmp $-127, %al overflows if AL is 1; then sahf */
}

/* These two set the flags. */
static inline uint8_t *emit_compare_byte(uint8_t *at, const uint8_t *byte, uint8_t value) {
    return emit_8(emit_32(EMIT(at, "\x80\x3c\x25"), (uintptr_t)byte), value);
}

static inline uint8_t *emit_compare_at_rcx(uint8_t *at, int8_t offset, uint32_t value, int size) {
    at = size == 1   ? EMIT(at, "\x80\x79")
         : size == 2 ? EMIT(at, "\x66\x81\x79")
                     : EMIT(at, "\x81\x79");
    return emit_32(emit_8(at, offset), value) - 4 + size;
}
