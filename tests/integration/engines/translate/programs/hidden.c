/* Each case makes a directory of its own name, by a `syscall` that no disassembler would list. */
#include "cases.h"

static void make_directory(const void *code, const char *name) {
    long result = SYS_mkdir;
    __asm__ volatile("sub $128, %%rsp; call *%1; add $128, %%rsp"
                     : "+a"(result)
                     : "r"(code), "D"(name), "S"(0755)
                     : "rcx", "r11", "memory");
    CHECK(result == 0);
}

/* Its bytes are syscall, ret and nop. */
static __attribute__((noipa)) int constant(void) {
    return 0x90c3050f;
}

CASE(in_a_constant) {
    CHECK(constant());
    make_directory(memmem(constant, 16, "\x0f\x05", 2), __func__);
}

CASE(behind_prefixes) {
    make_directory(memcpy(map(PAGE, RWX), "\x66\xf3\x2e\x48\x0f\x05\xc3", 7), __func__);
}

CASE(across_pages) {
    make_directory(memcpy(map(2 * PAGE, RWX) + PAGE - 1, "\x0f\x05\xc3", 3), __func__);
}

CASE(written_later) {
    uint8_t *code = memcpy(map(PAGE, RWX), "\x90\x90\xc3", 3);
    call(code);
    make_directory(memcpy(code, "\x0f\x05", 2), __func__);
}

static void divert(int number, siginfo_t *info, void *context) {
    registers_in(context)[REG_RIP] = (greg_t)memmem(constant, 16, "\x0f\x05", 2);
}

CASE(after_a_signal) {
    on(SIGILL, divert, 0);
    make_directory(memcpy(map(PAGE, RWX), "\x0f\x0b", 2), __func__);
}
