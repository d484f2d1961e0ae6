/* The prologue of a block of code that can change. */
#include "block.h"
#include "regions.h"

enum { CHECKED_BYTES = 112 }; /* so that a byte reaches each of them */

/* A checked block ends at its first branch, or after an instruction that may write into it. */
static size_t checked_size(void) {
    struct instruction found;
    size_t size = 0;
    do {
        decode(block.source + size, &found);
        if (!is_whole(&found, size))
            break;
        size += found.length + (found.flow == FLOW_REFUSED);
    } while (found.flow == FLOW_ON && size < CHECKED_BYTES - DECODE_REACH &&
             !(found.is_relative && (uint32_t)read_32(block.source + size - found.length +
                                                      found.modrm + 1) < CHECKED_BYTES));
    return size;
}

void checks_add(void) {
    uintptr_t pc = block.start;
    enum state saved = RAX_SPILLED | RCX_SPILLED;
    block.size = checked_size();
    block.out = (uint8_t *)round_up((uintptr_t)block.out, 8);
    mark(pc, 0)->is_checked = true;
    struct exit *stale = cache_add_exit(EXIT_STALE, pc, saved | FLAGS_IN_AX);
    block.out = emit_nop_like_jump(block.out);
    block.out = emit_spill(emit_spill(block.out, RAX, SPILL_RAX), RCX, SPILL_RCX);
    mark(pc, saved);
    block.out = emit_seto_al(emit_lahf(emit_set(block.out, RCX, pc)));
    mark(pc, saved | FLAGS_IN_AX);
    uint8_t *out = block.out;
    for (uintptr_t page = pc & -(uintptr_t)PAGE; page < pc + block.size; page += PAGE) {
        *regions_permit(page) = 1;
        out = emit_branch(emit_compare_byte(out, regions_permit(page), 1), NOT_EQUAL, stale);
    }
    /* Each read is aligned, since the guest may have set the alignment check. Java does. */
    for (size_t done = 0, size; done < block.size; done += size) {
        for (size = 4; (pc + done) % size || done + size > block.size;)
            size /= 2;
        out = emit_compare_at_rcx(out, done, read_32(block.source + done), size);
        out = emit_branch(out, NOT_EQUAL, stale);
    }
    block.out = emit_flags_from_ax(out);
    mark(pc, saved);
    block.out = emit_unspill(emit_unspill(block.out, RCX, SPILL_RCX), RAX, SPILL_RAX);
}
