/* What no compiler or JIT does, but the CPU allows. */
#include "cases.h"

static volatile int steps;

static void count_step(int number, siginfo_t *info, void *context) {
    CHECK(++steps < 100);
}

CASE(the_trap_flag) {
    on(SIGTRAP, count_step, 0);
    __asm__ volatile("sub $128, %rsp; pushf; orl $0x100, (%rsp); popf\n"
                     "nop; jmp 1f\n"
                     "1: pushf; andl $~0x100, (%rsp); popf; add $128, %rsp");
    CHECK(steps >= 1); /* Natively 5. Under translation, a handler's return clears the flag. */
}

CASE(the_alignment_flag) {
    uint8_t *code = map(PAGE, RWX) + 1;
    write_function(code, 1);
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | 0x40000);
    int result = call(code);
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() & ~0x40000);
    CHECK(result == 1);
}
