#include "decode.h"

#include "opcodes.h"

enum { IS_REX = 1 << 8 };

static const uint16_t PREFIXES[256] = {
    [0x66] = PREFIX_OPERAND, [0x67] = PREFIX_ADDRESS, [0x64] = PREFIX_FS,
    [0x65] = PREFIX_GS,      [0xf3] = PREFIX_REP,     [0xf2] = PREFIX_REPNE,
    [0xf0] = PREFIX_LOCK,    [0x26] = PREFIX_FLAT,    [0x2e] = PREFIX_FLAT,
    [0x36] = PREFIX_FLAT,    [0x3e] = PREFIX_FLAT,    [0x40 ... 0x4f] = IS_REX,
};

/* More shapes than the tables have. */
enum { UNKNOWN = '.', WORD = 'w', DOUBLE_WORD = 'd', MODRM_WORD = 'W' };

static inline unsigned reg_of(uint8_t modrm) {
    return modrm >> 3 & 7;
}

static inline bool is_16_bit(const struct instruction *found) {
    return found->prefixes & PREFIX_OPERAND && !(found->rex & REX_W);
}

/* Intel and AMD disagree on a branch with a 16-bit operand, and a locked one is invalid. */
static inline char branch(struct instruction *found, enum flow flow, char shape) {
    found->flow = flow;
    return is_16_bit(found) || found->prefixes & PREFIX_LOCK ? UNKNOWN : shape;
}

static inline char with_flow(struct instruction *found, enum flow flow, char shape) {
    found->flow = flow;
    return shape;
}

/* xgetbv, xend, xtest, serialize, rdpkru, rdtscp, monitorx, mwaitx, clzero and rdpru. Their
 * neighbours include wrpkru, and the ways into enclaves and hypervisors. */
static bool is_harmless_system_instruction(uint8_t modrm, uint8_t prefixes) {
    if (modrm < 0xc0 || reg_of(modrm) == 4) /* sgdt, sidt and smsw, or privileged */
        return reg_of(modrm) != 5;
    if (prefixes & (PREFIX_REP | PREFIX_REPNE)) /* Only rdtscp and clzero stay what they are. */
        return modrm == 0xf9 || modrm == 0xfc;
    return modrm == 0xd0 || modrm == 0xd5 || modrm == 0xd6 || modrm == 0xe8 || modrm == 0xee ||
           (modrm >= 0xf9 && modrm <= 0xfd);
}

static char two_bytes(const uint8_t **at, struct instruction *found) {
    uint8_t opcode = *(*at)++, next = **at;
    if (TWO_BYTES[opcode] != '*')
        return TWO_BYTES[opcode];
    switch (opcode) {
    case 0x01:
        return is_harmless_system_instruction(next, found->prefixes) ? 'm' : UNKNOWN;
    case 0x05:
        return found->prefixes & PREFIX_LOCK ? UNKNOWN : with_flow(found, FLOW_SYSCALL, '-');
    case 0x0b: /* ud2 */
    case 0xa2: /* cpuid */
        return with_flow(found, FLOW_PAUSE, '-');
    case 0x38:
        return LEGACY_38[*(*at)++];
    case 0x3a:
        return LEGACY_3A[*(*at)++];
    case 0x78: /* extrq and insertq */
        return found->prefixes & (PREFIX_OPERAND | PREFIX_REPNE) && next >= 0xc0 &&
                       !(found->prefixes & PREFIX_REP)
                   ? MODRM_WORD
                   : UNKNOWN;
    case 0xae:
        if (next >= 0xc0)
            return reg_of(next) == 3 ? UNKNOWN : 'm'; /* wrgsbase */
        return with_flow(found, reg_of(next) == 5 ? FLOW_XRSTOR : FLOW_ON, 'm');
    default:
        return branch(found, FLOW_BRANCH, DOUBLE_WORD);
    }
}

static char vector(const uint8_t **at, struct instruction *found, uint8_t first) {
    const uint8_t *payload = *at;
    found->encoding = first == 0xc5 ? VEX2 : first == 0xc4 ? VEX3 : EVEX;
    *at += found->encoding + 1;
    if (found->rex || found->prefixes & (PREFIX_OPERAND | PREFIX_REP | PREFIX_REPNE | PREFIX_LOCK))
        return UNKNOWN;
    uint8_t opcode = (*at)[-1];
    if (found->encoding == EVEX) {
        unsigned map = payload[0] & 15;
        return map < 7 && payload[1] & 4 && EVEX_MAPS[map][opcode] ? EVEX_MAPS[map][opcode]
                                                                   : UNKNOWN;
    }
    unsigned map = found->encoding == VEX2 ? 1 : payload[0] & 31;
    return map >= 1 && map <= 3 ? VEX_MAPS[map - 1][opcode] : UNKNOWN;
}

static char special(const uint8_t **at, struct instruction *found, uint8_t opcode) {
    uint8_t next = **at;
    unsigned reg = reg_of(next);
    switch (opcode) {
    case 0x0f:
        return two_bytes(at, found);
    case 0x62:
    case 0xc4:
    case 0xc5:
        return vector(at, found, opcode);
    case 0x70 ... 0x7f:
        return branch(found, FLOW_BRANCH, 'b');
    case 0x8e: /* mov to GS, or to no segment */
        return reg >= 5 ? UNKNOWN : 'm';
    case 0x8f:
        return reg ? UNKNOWN : 'm';
    case 0xc2:
        return branch(found, FLOW_RETURN, WORD);
    case 0xc3:
        return branch(found, FLOW_RETURN, '-');
    case 0xc7:
        return next == 0xf8 ? branch(found, FLOW_XBEGIN, 'Z') : reg ? UNKNOWN : 'Z';
    case 0xcc:
    case 0xf4:
        return with_flow(found, FLOW_PAUSE, '-');
    case 0xcd:
        return with_flow(found, next == 0x80 ? FLOW_FOREIGN_CALL : FLOW_PAUSE, 'b');
    case 0xe0 ... 0xe3:
        return branch(found, FLOW_LOOP, 'b');
    case 0xe8:
        return branch(found, FLOW_CALL, DOUBLE_WORD);
    case 0xe9:
        return branch(found, FLOW_JUMP, DOUBLE_WORD);
    case 0xeb:
        return branch(found, FLOW_JUMP, 'b');
    case 0xf6:
        return reg < 2 ? 'M' : 'm';
    case 0xf7:
        return reg < 2 ? 'Z' : 'm';
    default: /* 0xff */
        if (reg == 2 || reg == 4)
            return branch(found, reg == 2 ? FLOW_CALL_INDIRECT : FLOW_JUMP_INDIRECT, 'm');
        return reg < 2 || reg == 6 ? 'm' : UNKNOWN;
    }
}

/* With its SIB byte and displacement. */
static inline unsigned modrm_length(const uint8_t *at, struct instruction *found) {
    unsigned mode = at[0] >> 6, base = at[0] & 7;
    if (mode == 3)
        return 1;
    unsigned length = base == 4 ? 2 : 1;
    if (mode)
        return length + (mode == 1 ? 1 : 4);
    found->is_relative = base == 5;
    return length + (base == 5 || (base == 4 && (at[1] & 7) == 5) ? 4 : 0);
}

/* What each shape has after the opcode: a ModRM operand, and so many bytes. */
enum { HAS_MODRM = 16, OPERAND_SIZED = 32, IS_RARE = 64 };
static const uint8_t SHAPES[128] = {
    ['b'] = 1,
    [WORD] = 2,
    ['e'] = 3,
    [DOUBLE_WORD] = 4,
    ['z'] = OPERAND_SIZED | 4,
    ['m'] = HAS_MODRM,
    ['M'] = HAS_MODRM | 1,
    [MODRM_WORD] = HAS_MODRM | 2,
    ['Z'] = HAS_MODRM | OPERAND_SIZED | 4,
    ['v'] = IS_RARE,
    ['o'] = IS_RARE,
    [UNKNOWN] = IS_RARE,
};

void decode(const uint8_t *code, struct instruction *found) {
    const uint8_t *at = code;
    *found = (struct instruction){0};
    for (unsigned prefix; (prefix = PREFIXES[*at]) && at < code + MAX_INSTRUCTION; at++) {
        found->prefixes |= prefix;
        found->rex = prefix == IS_REX ? *at : 0; /* It counts only right before the opcode. */
    }
    found->opcode = at - code;
    uint8_t opcode = *at++;
    char shape = ONE_BYTE[opcode] == '*' ? special(&at, found, opcode) : ONE_BYTE[opcode];
    unsigned parts = SHAPES[(int)shape];
    if (parts & HAS_MODRM) {
        found->modrm = at - code;
        at += modrm_length(at, found);
    }
    at += parts & OPERAND_SIZED && is_16_bit(found) ? 2 : parts & 15;
    if (parts & IS_RARE) {
        if (shape == 'v')
            at += found->rex & REX_W ? 8 : is_16_bit(found) ? 2 : 4;
        else if (shape == 'o')
            at += found->prefixes & PREFIX_ADDRESS ? 4 : 8;
        else
            found->flow = FLOW_REFUSED;
    }
    found->length = at - code;
    if (found->length > MAX_INSTRUCTION || !(~found->prefixes & (PREFIX_FS | PREFIX_GS)))
        found->flow = FLOW_REFUSED;
}
