/* Instructions that would leave translation, or take its registers. A case is `ok` if it ran. */
#include <asm/prctl.h>

#include "cases.h"

/* A far pointer is an offset and a selector. These all stay in the 64-bit segment. */
#define WITH_FAR_POINTER(text)                                                                     \
    __asm__ volatile("mov %%rsp, %%rbx; sub $128, %%rsp; lea 1f(%%rip), %%rax\n"                   \
                     "push $0x33; sub $4, %%rsp; mov %%eax, (%%rsp)\n" text "\n"                   \
                     "1: mov %%rbx, %%rsp"                                                         \
                     :                                                                             \
                     :                                                                             \
                     : "rax", "rbx", "memory")

CASE(far_jump) {
    WITH_FAR_POINTER("ljmp *(%%rsp)");
}

CASE(far_call) {
    WITH_FAR_POINTER("lcall *(%%rsp)");
}

CASE(far_return) {
    WITH_FAR_POINTER("push $0x33; push %%rax; lretq");
}

CASE(far_return_that_drops) {
    WITH_FAR_POINTER("push $0x33; push %%rax; lretq $8");
}

CASE(iret) {
    WITH_FAR_POINTER("push $0x2b; push %%rbx; pushf; push $0x33; push %%rax; iretq");
}

CASE(move_to_gs) {
    __asm__ volatile("mov %0, %%gs" : : "r"(0x2b));
}

CASE(pop_gs) {
    WITH_FAR_POINTER("push $0x2b; pop %%gs");
}

CASE(lgs) {
    WITH_FAR_POINTER("movl $0x2b, 4(%%rsp); lgs (%%rsp), %%eax");
}

CASE(set_gs_by_call) {
    CHECK(syscall(SYS_arch_prctl, ARCH_SET_GS, map(PAGE, RW)) == 0);
}

/* The rest run natively only where the CPU and the kernel have them. */
CASE(wrgsbase) {
    __asm__ volatile("wrgsbase %0" : : "r"(map(PAGE, RW)));
}

CASE(wrpkru) {
    __asm__ volatile("wrpkru" : : "a"(0), "c"(0), "d"(0));
}

CASE(wrpkru_inside_an_instruction) {
    __asm__ volatile("jmp . + 3; mov $0x90ef010f, %%eax" : : "a"(0), "c"(0), "d"(0));
}

enum { GETPID_OF_I386 = 20 };

CASE(int_0x80) {
    long number = GETPID_OF_I386;
    __asm__ volatile("int $0x80" : "+a"(number));
}

CASE(int_0x80_with_prefixes) {
    long number = GETPID_OF_I386;
    __asm__ volatile(".byte 0x66, 0x2e, 0x48; int $0x80" : "+a"(number));
}

CASE(sysenter) {
    long number = GETPID_OF_I386;
    __asm__ volatile("sysenter" : "+a"(number));
}

CASE(x32_call) {
    CHECK(syscall(0x40000000 | SYS_getpid) > 0);
}

/* Intel's CPUs ignore the prefix, and AMD's take the last two bytes for the next instruction. */
CASE(ambiguous_jump) {
    __asm__ volatile(".byte 0x66, 0xe9, 0, 0, 0, 0");
}

/* The prefix of APX, before a nop. */
CASE(unknown_instruction) {
    __asm__ volatile(".byte 0xd5, 0x00, 0x90");
}
