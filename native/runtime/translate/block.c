/* Translates one block. Most instructions are copied as they are.
 *
 * A block runs on past conditional branches and calls, until it meets code that is translated
 * already. Nothing here touches a flag, a vector register or the red zone.
 *
 * The guest's stack holds the guest's own return addresses. A call is also a real call, and a
 * return a real return, so that the CPU predicts them; but where that returns to is read from a
 * table that the guest cannot write. Each entry of a table is a *landing*, which checks that it is
 * the one that was meant. */
#include "cache.h"
#include "decode.h"
#include "emit.h"
#include "regions.h"
#include "shared_cache.h"

/* The block that is being translated. */
static struct {
    uintptr_t start;
    size_t size; /* what can be translated of `source` */
    bool is_checked;
    uint8_t *out;
    /* A copy, since another thread could change the original between a look and its use. */
    uint8_t source[BLOCK_BYTES + DECODE_REACH];
    /* Where each instruction went, counted from `cache.code_end`, plus one. */
    uint16_t offsets[BLOCK_BYTES];
} block;

static struct mark *mark(uintptr_t pc, enum state state) {
    struct mark *made = &cache.marks[cache.mark_count];
    *made = (struct mark){block.out - cache.code, pc, state};
    __atomic_store_n(&cache.mark_count, cache.mark_count + 1, __ATOMIC_RELEASE);
    return made;
}

static int32_t read_32(const uint8_t *at) {
    int32_t value;
    __builtin_memcpy(&value, at, sizeof value);
    return value;
}

/* What is beyond the instruction gets written over. */
static void copy(const uint8_t *code, size_t length) {
    __builtin_memcpy(block.out, code, 8);
    __builtin_memcpy(block.out + 8, code + 8, 8);
    block.out += length;
}

/* A refusal may rest on the byte after it, which only a block's first instruction is sure of. */
static bool is_whole(const struct instruction *found, size_t offset) {
    return found->flow == FLOW_REFUSED ? !offset : offset + found->length <= block.size;
}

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

/* Copies an instruction that has a RIP-relative operand, or goes by GS, so that the operand points
 * where it did at any distance from the cache. */
static void relocate_operand(const uint8_t *original, const struct instruction *found,
                             uintptr_t pc) {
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

/* For code that can change: shortens the block, and begins it with a comparison to its original. */
static void add_code_check(void) {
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

/* For the displacement that has just been written. */
static struct exit *add_exit(enum exit_kind kind, uintptr_t pc, enum state state) {
    struct exit *exit = cache_add_exit(kind, pc, state);
    exit->site = block.out - 4 - cache.code;
    cache_link(exit->site, exit);
    return exit;
}

static void leave(enum exit_kind kind, uintptr_t pc) {
    block.out = emit_open_jump(block.out);
    add_exit(kind, pc, 0);
}

static void go_to(uintptr_t pc) {
    mark(pc, 0);
    leave(EXIT_BRANCH, pc);
}

static void start_lookup(void) {
    block.out = emit_spill(emit_spill(block.out, RCX, SPILL_RCX), RDX, SPILL_RDX);
}

/* Turns `jmp *operand` or `call *operand` into `mov operand, %rdx`. */
static void load_target(const uint8_t *code, const struct instruction *found, uintptr_t pc) {
    enum { MOV = 0x8b, AT_RDX = RDX << 3 | RDX };
    const uint8_t *modrm = code + found->modrm;
    uintptr_t target = pc + found->length + read_32(modrm + 1);
    bool is_far = found->is_relative && !is_near(target, (uintptr_t)cache.code);
    start_lookup();
    if (is_far) {
        mark(pc, RDX_SPILLED);
        block.out = emit_set(block.out, RDX, target);
    }
    uint8_t *out = block.out;
    out = found->prefixes & PREFIX_FS ? emit_8(out, 0x64) : out;
    out = found->prefixes & PREFIX_ADDRESS ? emit_8(out, 0x67) : out;
    out = emit_8(emit_8(out, 0x40 | REX_W | (is_far ? 0 : found->rex & (REX_X | REX_B))), MOV);
    block.out = emit_8(out, is_far ? AT_RDX : (*modrm & 0xc7) | RDX << 3);
    if (!found->is_relative)
        copy(modrm + 1, found->length - found->modrm - 1);
    else if (!is_far)
        block.out = emit_distance(block.out, (void *)target, 0);
}

static void push_return_address(uintptr_t address) {
    if (address < 1ul << 31) {
        block.out = emit_push_number(block.out, address);
    } else {
        cache.literals[cache.literal_count] = address;
        block.out = emit_push_from(block.out, &cache.literals[cache.literal_count++]);
    }
}

/* RDX holds the target until the last instruction. */
static struct mark *add_landing(uintptr_t pc, enum entry_kind entry_kind) {
    struct mark *landing = mark(pc, landing_state(entry_kind));
    landing->entry_kind = entry_kind;
    if (entry_kind == BY_RETURN_TABLE) {
        block.out = emit_stack_from_rcx(block.out);
        mark(pc, LOOKING_UP);
    }
    uintptr_t addend = cache.has_fast_loop - pc;
    uint8_t *out = has_short_landing(pc) ? emit_rcx_as_rdx_plus(block.out, addend)
                                         : emit_rcx_plus_rdx(emit_set(block.out, RCX, addend));
    block.out = emit_jump_unless_rcx_is(out, cache.has_fast_loop, cache_miss(entry_kind, true));
    if (entry_kind == BY_CALL_TABLE) {
        block.out = emit_drop_word(block.out);
        mark(pc, LOOKING_UP);
    }
    block.out = emit_unspill(emit_unspill(block.out, RCX, SPILL_RCX), RDX, SPILL_RDX);
    cache_add_entry(landing);
    return landing;
}

static void translate_return(const uint8_t *code, const struct instruction *found, uintptr_t pc) {
    start_lookup();
    if (found->length == found->opcode + 1) {
        block.out = emit_pop_rdx(block.out);
    } else {
        block.out = emit_peek_rdx(block.out);
        mark(pc, RDX_SPILLED);
        block.out = emit_drop(block.out, 8 + (read_32(code + found->opcode + 1) & 0xffff));
    }
    mark(0, LOOKING_UP);
    block.out = emit_table_index(block.out, cache.is_wide);
    block.out = emit_table_as_stack(block.out, cache_table(BY_RETURN_TABLE), cache.is_wide);
    mark(0, LOOKING_UP | RSP_IN_RCX);
    block.out = emit_ret(block.out);
}

static uintptr_t branch_target(const uint8_t *code, const struct instruction *found,
                               uintptr_t next) {
    bool is_short = found->length == found->opcode + 2;
    return next + (is_short ? (int8_t)code[found->length - 1] : read_32(code + found->length - 4));
}

static void translate_call(const uint8_t *code, const struct instruction *found, uintptr_t pc) {
    uintptr_t next = pc + found->length;
    if (found->flow == FLOW_CALL) {
        uintptr_t target = branch_target(code, found, next);
        push_return_address(next);
        mark(target, 0);
        block.out = emit_open_call(block.out);
        add_exit(EXIT_BRANCH, target, CALL_PUSHED)->entry_kind = BY_CALL;
    } else {
        load_target(code, found, pc);
        mark(pc, RDX_SPILLED);
        push_return_address(next);
        mark(0, LOOKING_UP);
        block.out = emit_table_index(block.out, cache.is_wide);
        block.out = emit_table_call(block.out, cache_table(BY_CALL_TABLE), cache.is_wide);
    }
    add_landing(next, BY_RETURN_TABLE);
}

static void translate_loop(const uint8_t *code, const struct instruction *found, uintptr_t next) {
    if (found->prefixes & PREFIX_ADDRESS)
        block.out = emit_8(block.out, 0x67);
    block.out = emit_8(emit_8(block.out, code[found->opcode]), 2);
    mark(next, 0);
    uint8_t *skip = block.out;
    block.out += 2;
    go_to(branch_target(code, found, next));
    emit_short_jump(skip, block.out - (skip + 2));
}

/* Any instruction but FLOW_ON. Returns whether the code goes on to the next. */
static bool translate_flow(const uint8_t *code, const struct instruction *found, uintptr_t pc) {
    uintptr_t next = pc + found->length;
    switch (found->flow) {
    case FLOW_BRANCH:
        block.out =
            emit_open_branch(block.out, code[found->opcode + (code[found->opcode] == 0x0f)] & 15);
        add_exit(EXIT_BRANCH, branch_target(code, found, next), 0);
        return true;
    case FLOW_LOOP:
        translate_loop(code, found, next);
        return true;
    case FLOW_XBEGIN: /* Every transaction is aborted at once, which a CPU may always do. */
        block.out = emit_set(block.out, RAX, 0);
        go_to(branch_target(code, found, next));
        return false;
    case FLOW_JUMP:
        leave(EXIT_BRANCH, branch_target(code, found, next));
        return false;
    case FLOW_CALL:
    case FLOW_CALL_INDIRECT:
        translate_call(code, found, pc);
        return true;
    case FLOW_RETURN:
        mark(pc, 0);
        translate_return(code, found, pc);
        return false;
    case FLOW_JUMP_INDIRECT:
        mark(pc, 0);
        load_target(code, found, pc);
        mark(0, LOOKING_UP);
        block.out = emit_table_index(block.out, cache.is_wide);
        block.out = emit_table_jump(block.out, cache_table(BY_JUMP_TABLE), cache.is_wide);
        return false;
    case FLOW_SYSCALL:
        leave(EXIT_SYSCALL, next - SYSCALL_LENGTH);
        return true;
    case FLOW_FOREIGN_CALL:
        leave(EXIT_FOREIGN_CALL, pc);
        return false;
    case FLOW_XRSTOR:
        relocate_operand(code, found, pc);
        leave(EXIT_RESUME, next);
        return true;
    case FLOW_PAUSE:
        copy(code, found->length);
        leave(EXIT_BRANCH, next);
        return false;
    default:
        block.out = emit_ud2(block.out);
        return false;
    }
}

/* A call is translated only once: a return is predicted only if its landing follows that call. */
static bool begins_entry(const struct instruction *found) {
    return found->flow == FLOW_CALL || found->flow == FLOW_CALL_INDIRECT;
}

/* Returns how many of the guest's bytes it took. */
static size_t translate_run(enum entry_kind entry_kind) {
    struct instruction found;
    bool follows_flow = true;
    for (size_t offset = 0;; offset += found.length) {
        const uint8_t *code = block.source + offset;
        uintptr_t pc = block.start + offset;
        decode(code, &found);
        bool is_known = false;
        if (follows_flow || begins_entry(&found)) {
            struct mark *made = mark(pc, begins_entry(&found) ? 0 : ADVANCES);
            bool may_repeat = !offset && (entry_kind == BY_BRANCH || !begins_entry(&found));
            if (!block.is_checked && is_whole(&found, offset))
                is_known = !cache_add_entry(made) && !may_repeat;
        }
        if (is_known || !is_whole(&found, offset)) {
            leave(EXIT_BRANCH, pc);
            return offset;
        }
        block.offsets[offset] = block.out - cache.code_end + 1;
        follows_flow = found.flow != FLOW_ON;
        if (follows_flow && !translate_flow(code, &found, pc))
            return offset + found.length;
        if (!follows_flow && (found.is_relative || found.prefixes & PREFIX_GS))
            relocate_operand(code, &found, pc);
        else if (!follows_flow)
            copy(code, found.length);
    }
}

/* Reads no further than one instruction into the next page, which may lie beyond a file's end. */
static bool fetch(uintptr_t pc) {
    struct region *region = regions_at(pc);
    if (!region)
        return false;
    size_t in_page = PAGE - pc % PAGE;
    block.start = pc;
    block.is_checked = region->kind == CHANGING_CODE;
    block.size = in_page < BLOCK_BYTES ? in_page : BLOCK_BYTES;
    region->is_translated = true;
    memcpy(block.source, (void *)pc, block.size);
    if (in_page >= DECODE_REACH)
        return true;
    struct instruction first;
    decode(block.source, &first);
    if (first.length < in_page || (first.length == in_page && first.flow != FLOW_REFUSED))
        return true;
    if (!(region = regions_at(pc + in_page)))
        return false;
    region->is_translated = true;
    block.is_checked |= region->kind == CHANGING_CODE;
    memcpy(block.source + in_page, (void *)(pc + in_page), DECODE_REACH);
    block.size += DECODE_REACH;
    return true;
}

/* What is translated already needs no trip through the runtime. */
static void finish(uint32_t first_exit, size_t taken) {
    for (struct exit *exit = cache.exits + first_exit; exit < cache.exits + cache.exit_count;
         exit++) {
        size_t offset = exit->pc - block.start;
        struct mark *known;
        if (exit->kind != EXIT_BRANCH)
            continue;
        if (exit->entry_kind == BY_BRANCH && !block.is_checked && offset < taken &&
            block.offsets[offset])
            cache_link(exit->site, cache.code_end + block.offsets[offset] - 1);
        else if ((known = cache_find(exit->pc, exit->entry_kind)))
            cache_link(exit->site, cache_host(known));
    }
    for (size_t i = 0; i < taken; i += 4)
        emit_64((uint8_t *)&block.offsets[i], 0);
    if (!block.is_checked && shared_cache_is_stable(block.start))
        cache.stable_size += block.out - cache.code_end;
    cache.code_end = block.out;
    __atomic_store_n(&cache.ready_exits, cache.exit_count, __ATOMIC_RELEASE);
}

static struct mark *translate_fetched(enum entry_kind entry_kind) {
    uint32_t first_exit = cache.exit_count;
    struct mark *entry = &cache.marks[cache.mark_count];
    size_t taken = 0;
    block.out = (uint8_t *)round_up((uintptr_t)cache.code_end, entry_kind == BY_BRANCH ? 1 : 16);
    if (entry_kind == BY_CALL) {
        mark(block.start, CALL_PUSHED)->entry_kind = entry_kind;
        block.out = emit_drop_word(block.out);
    } else if (entry_kind != BY_BRANCH) {
        add_landing(block.start, entry_kind);
    }
    if (block.is_checked && entry_kind != BY_BRANCH) {
        go_to(block.start); /* There is one check for each place, so that one can be renewed. */
    } else {
        if (block.is_checked)
            add_code_check();
        taken = translate_run(entry_kind);
    }
    cache_add_entry(entry);
    finish(first_exit, taken);
    return entry;
}

struct mark *block_translate(uintptr_t pc, enum entry_kind entry_kind) {
    this_interceptor()->is_fetching = true;
    bool is_code = fetch(pc);
    this_interceptor()->is_fetching = false;
    return is_code ? translate_fetched(entry_kind) : NULL;
}

bool block_renew(struct mark *entry) {
    struct mark *newer = block_translate(entry->pc, BY_BRANCH);
    if (!newer)
        return false;
    uint8_t jump[8], *host = cache_host(entry);
    __builtin_memcpy(jump, host, sizeof jump);
    emit_32(emit_jump(jump, jump) - 4, cache_host(newer) - (host + JUMP_LENGTH));
    __atomic_store_n((uint64_t *)host, *(uint64_t *)jump, __ATOMIC_RELEASE);
    return true;
}

void block_abandon(void) {
    memset(block.offsets, 0, sizeof block.offsets);
}
