/* The decoder stays within its reach, and its verdict rests on the instruction's own bytes. */
#include "decode.h"

/* Opcodes differ by table and not by branch, so tell libFuzzer of each. */
__attribute__((section("__libfuzzer_extra_counters"))) static uint8_t seen[1 << 15];

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint8_t code[DECODE_REACH];
    memset(code, 0x11, sizeof code);
    memcpy(code, data, size < sizeof code ? size : sizeof code);
    struct instruction found, again;
    decode(code, &found);
    bool is_refused = found.flow == FLOW_REFUSED;
    CHECK(found.length > found.opcode && found.length < DECODE_REACH);
    if (!is_refused) {
        CHECK(found.length <= MAX_INSTRUCTION && found.modrm < found.length);
        CHECK(!found.is_relative || (found.modrm && found.modrm + 5 <= found.length));
        unsigned end = found.modrm ?: found.opcode + 1, form = end - found.opcode;
        seen[((form * 4 + found.encoding) * 256 + code[end - 1]) % sizeof seen] = 1;
    }
    /* A refusal may rest on one byte more. */
    for (size_t i = found.length + is_refused; i < sizeof code; i++)
        code[i] = ~code[i];
    decode(code, &again);
    CHECK(!memcmp(&found, &again, sizeof found));
    return 0;
}
