/* Goes through machine code with the decoder, for a test that cannot look at all of it. */
#include <stddef.h>
#include <string.h>

#include "decode.h"

enum { SLOTS = 1 << 21 };

/* Of everything up to the displacement and the immediate, or of the first byte of those. */
static uint64_t form_of(const uint8_t *code, const struct instruction *found) {
    unsigned size = found->modrm ? found->modrm + 1 + ((code[found->modrm] & 7) == 4)
                                 : found->opcode + (found->encoding == LEGACY ? 2 : 5);
    uint64_t hash = 0xcbf29ce484222325;
    for (unsigned i = 0; i < size && i < found->length; i++)
        hash = (hash ^ code[i]) * 0x100000001b3;
    return hash;
}

/* Notes where each form of instruction first occurs. Returns how many there are. */
size_t sweep(const uint8_t *code, size_t size, uint32_t *offsets, size_t room) {
    static uint64_t seen[SLOTS];
    memset(seen, 0, sizeof seen);
    struct instruction found;
    size_t count = 0;
    for (size_t at = 0; at + DECODE_REACH <= size && count < room && count < SLOTS / 2;) {
        decode(code + at, &found);
        uint64_t form = form_of(code + at, &found), slot = form % SLOTS;
        while (seen[slot] && seen[slot] != form)
            slot = (slot + 1) % SLOTS;
        if (!seen[slot])
            offsets[count++] = at;
        seen[slot] = form;
        at += found.flow == FLOW_REFUSED ? 1 : found.length;
    }
    return count;
}
