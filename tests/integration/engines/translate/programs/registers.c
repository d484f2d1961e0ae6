/* Code does to the registers what it says and no more, wherever it lies. */
#include "machine.h"

extern const uint8_t branches[], calls[], through_registers[], system_calls[], overlapping[],
    bare_system_call[], bare_system_call_end[], with_loop[], with_loope[], with_loopne[],
    with_short_loop[], with_jrcxz[], with_jecxz[];
extern const uint32_t pairs[], pairs_end[];

/* The first round translates, and later ones take the links. */
static void changes_nothing(const uint8_t *snippet) {
    EACH_PLACE(place) {
        uint8_t *copy = copy_to(place);
        for (int round = 0; round < 50; round++) {
            shuffle_machine();
            exercise(IN(copy, snippet));
            check_machine(&before);
        }
    }
}

CASE(conditional_and_indirect_jumps) {
    changes_nothing(branches);
}

CASE(calls_and_returns) {
    changes_nothing(calls);
}

CASE(targets_in_every_register) {
    changes_nothing(through_registers);
}

CASE(forwarded_and_unknown_system_calls) {
    changes_nothing(system_calls);
}

CASE(jumps_into_an_instruction) {
    changes_nothing(overlapping);
}

CASE(what_a_system_call_leaves) {
    EACH_PLACE(place) {
        uint8_t *copy = copy_to(place);
        shuffle_machine();
        before.general[REG_RAX] = SYS_access;
        before.general[REG_RDI] = (greg_t) "/";
        before.general[REG_RSI] = F_OK;
        exercise(IN(copy, bare_system_call));
        before.general[REG_RAX] = 0;
        before.general[REG_RCX] = (greg_t)IN(copy, bare_system_call_end);
        before.general[REG_R11] = after.flags;
        check_machine(&before);
    }
}

CASE(loops_on_rcx) {
    enum { ZERO = 0x40 };
    const struct {
        const uint8_t *snippet;
        greg_t rcx, flags, rax_after, rcx_after;
    } runs[] = {
        {with_loop, 300, 0, 300, 0},
        {with_loope, 5, ZERO, 5, 0},
        {with_loope, 5, 0, 1, 4},
        {with_loopne, 5, 0, 5, 0},
        {with_loopne, 5, ZERO, 1, 4},
        {with_short_loop, 1l << 32 | 3, 0, 3, 0},
        {with_jrcxz, 0, 0, 1, 0},
        {with_jrcxz, 1l << 32, 0, 0, 1l << 32},
        {with_jecxz, 1l << 32, 0, 1, 1l << 32},
        {with_jecxz, 1, 0, 0, 1},
    };
    EACH_PLACE(place) {
        uint8_t *copy = copy_to(place);
        for (int i = 0; i < COUNT(runs); i++) {
            NOTE("%s, run %d", place->name, i);
            shuffle_machine();
            before.flags = (before.flags & ~ZERO) | runs[i].flags;
            before.general[REG_RAX] = 0;
            before.general[REG_RCX] = runs[i].rcx;
            exercise(IN(copy, runs[i].snippet));
            before.general[REG_RAX] = runs[i].rax_after;
            before.general[REG_RCX] = runs[i].rcx_after;
            check_machine(&before);
        }
    }
}

CASE(relative_operands) {
    EACH_PLACE(place) {
        uint8_t *copy = copy_to(place), *data = IN(copy, snippet_data);
        for (const uint32_t *pair = pairs; pair < pairs_end; pair += 2) {
            NOTE("%s, snippets + %#x", place->name, pair[0]);
            uint64_t first[DATA_SIZE / 8], result[DATA_SIZE / 8];
            shuffle_machine();
            scramble(first, sizeof first);
            before.general[REG_R15] = (greg_t)memcpy(data, first, sizeof first);
            exercise(copy + pair[1]);
            struct machine expected = after;
            memcpy(result, data, sizeof result);
            memcpy(data, first, sizeof first);
            exercise(copy + pair[0]);
            check_machine(&expected);
            CHECK(!memcmp(data, result, sizeof result));
        }
    }
}

/* movabs, a call of what follows the next ret, and lea 1(%rax), %eax, over every boundary. */
CASE(instructions_that_straddle_pages) {
    static const uint8_t CODE[] = {0x48, 0xb8, 41, 0, 0, 0,    0,    0,    0, 0,
                                   0xe8, 1,    0,  0, 0, 0xc3, 0x8d, 0x40, 1, 0xc3};
    for (int kinds = 0; kinds < 4; kinds++) {
        for (int split = 1; split < sizeof CODE; split++) {
            NOTE("kinds %d, split %d", kinds, split);
            uint8_t *pages = map(2 * PAGE, RWX), *code = pages + PAGE - split;
            memcpy(code, CODE, sizeof CODE);
            int fd = memfd_create("pages", 0);
            CHECK(write(fd, pages, 2 * PAGE) == 2 * PAGE);
            for (int i = 0; i < 2; i++)
                CHECK(!(kinds >> i & 1) || mmap(pages + i * PAGE, PAGE, RX, MAP_PRIVATE | MAP_FIXED,
                                                fd, i * PAGE) != MAP_FAILED);
            CHECK(call(code) == 42 && call(code) == 42 && close(fd) == 0);
        }
    }
}

CASE(long_runs_without_a_branch) {
    enum { STEPS = 5000 };
    uint8_t *code = map(4 * PAGE, RWX), *at = mempcpy(code, "\x31\xc0", 2);
    for (int i = 0; i < STEPS; i++)
        at = mempcpy(at, "\x83\xc0\x01", 3);
    *at = 0xc3;
    CHECK(call(code) == STEPS);
}

/* They share their low bits, and so a place in any table. */
CASE(targets_that_collide) {
    enum { STRIDE = 1 << 16, TARGETS = 40 };
    uint8_t *code = map(TARGETS * STRIDE, RWX);
    for (int i = 0; i < TARGETS; i++)
        write_function(code + i * STRIDE, i);
    for (int i = 0; i < 5 * TARGETS; i++)
        CHECK(call(code + i * 7 % TARGETS * STRIDE) == i * 7 % TARGETS);
}

static __thread int (*volatile thread_local_function)(void) = getpid;

CASE(segment_prefixes) {
    long value = 42, loaded;
    __asm__ volatile("mov %%gs:(%1), %0" : "=r"(loaded) : "r"(&value), "m"(value));
    CHECK(loaded == 42);
    CHECK(thread_local_function() == getpid());
}

static void *read_rounding(void *result) {
    *(unsigned *)result = __builtin_ia32_stmxcsr();
    return NULL;
}

CASE(a_thread_inherits_the_rounding_mode) {
    unsigned upward = 0x5f80, inherited;
    pthread_t thread;
    __builtin_ia32_ldmxcsr(upward);
    CHECK(!pthread_create(&thread, NULL, read_rounding, &inherited) && !pthread_join(thread, NULL));
    CHECK(inherited == upward);
}
