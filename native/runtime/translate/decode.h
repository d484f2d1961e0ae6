/* Finds the length of an x86-64 instruction, and what the translator must know of it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum flow {
    FLOW_ON,     /* to the next instruction, or a fault */
    FLOW_PAUSE,  /* likewise, but what follows may be no code, or new code */
    FLOW_BRANCH, /* jcc */
    FLOW_LOOP,   /* loop, loope, loopne and jrcxz, which have no long form */
    FLOW_JUMP,
    FLOW_CALL,
    FLOW_RETURN,
    FLOW_JUMP_INDIRECT,
    FLOW_CALL_INDIRECT,
    FLOW_SYSCALL,
    FLOW_FOREIGN_CALL, /* int 0x80 */
    FLOW_XRSTOR,       /* which can load the protection keys' register */
    FLOW_XBEGIN,
    FLOW_REFUSED, /* unknown, or a way out of translation */
};

enum encoding { LEGACY, VEX2, VEX3, EVEX };

enum prefix {
    PREFIX_OPERAND = 1,
    PREFIX_ADDRESS = 2,
    PREFIX_FS = 4,
    PREFIX_GS = 8,
    PREFIX_REP = 16,
    PREFIX_REPNE = 32,
    PREFIX_LOCK = 64,
    PREFIX_FLAT = 128, /* a segment that means nothing in 64-bit code */
};

enum { REX_B = 1, REX_X = 2, REX_R = 4, REX_W = 8, MAX_INSTRUCTION = 15, DECODE_REACH = 32 };

struct instruction {
    uint8_t length; /* if it is refused, how much was looked at */
    uint8_t flow, encoding, prefixes;
    uint8_t rex;      /* of the legacy encoding, or 0 */
    uint8_t opcode;   /* where that, or the VEX or EVEX prefix, starts */
    uint8_t modrm;    /* where that is, or 0 */
    bool is_relative; /* it has a RIP-relative operand, whose displacement follows `modrm` */
};

/* Reads at most DECODE_REACH bytes. */
void decode(const uint8_t *code, struct instruction *found);
