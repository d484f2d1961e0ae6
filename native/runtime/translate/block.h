/* The block that is being translated, for block.c and the two files that write parts of it. */
#pragma once

#include "cache.h"
#include "decode.h"
#include "emit.h"

extern struct translation {
    uintptr_t start;
    size_t size; /* what can be translated of `source` */
    bool is_checked;
    uint8_t *out;
    /* A copy, since another thread could change the original between a look and its use. */
    uint8_t source[BLOCK_BYTES + DECODE_REACH];
    /* Where each instruction went, counted from `cache.code_end`, plus one. */
    uint16_t offsets[BLOCK_BYTES];
} block;

static inline struct mark *mark(uintptr_t pc, enum state state) {
    struct mark *made = &cache.marks[cache.mark_count];
    *made = (struct mark){block.out - cache.code, pc, state};
    __atomic_store_n(&cache.mark_count, cache.mark_count + 1, __ATOMIC_RELEASE);
    return made;
}

static inline int32_t read_32(const uint8_t *at) {
    int32_t value;
    __builtin_memcpy(&value, at, sizeof value);
    return value;
}

/* What is beyond the instruction gets written over. */
static inline void copy(const uint8_t *code, size_t length) {
    __builtin_memcpy(block.out, code, 8);
    __builtin_memcpy(block.out + 8, code + 8, 8);
    block.out += length;
}

/* A refusal may rest on the byte after it, which only a block's first instruction is sure of. */
static inline bool is_whole(const struct instruction *found, size_t offset) {
    return found->flow == FLOW_REFUSED ? !offset : offset + found->length <= block.size;
}

/* operands.c. Copies an instruction that has a RIP-relative operand, or goes by GS. */
void operands_relocate(const uint8_t *original, const struct instruction *found, uintptr_t pc);
/* checks.c. Shortens the block, and begins it with a comparison to its original. */
void checks_add(void);
