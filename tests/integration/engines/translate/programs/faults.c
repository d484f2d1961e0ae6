/* A fault's handler sees what it would on the bare CPU, and can change it. */
#include "machine.h"

static siginfo_t seen;
static gregset_t seen_registers;
static const uint8_t *resume_at;
static sigjmp_buf way_back;
static char signal_stack[1 << 16];

static void use_signal_stack(void) {
    CHECK(sigaltstack(&(stack_t){signal_stack, 0, sizeof signal_stack}, NULL) == 0);
}

static void invert_and_resume(int number, siginfo_t *info, void *context) {
    greg_t *registers = registers_in(context);
    seen = *info;
    memcpy(seen_registers, registers, sizeof seen_registers);
    for (int i = 0; i < GENERAL; i++)
        registers[i] ^= i == REG_RBX ? 0 : -1;
    registers[REG_EFL] ^= STATUS_FLAGS;
    registers[REG_RIP] = (greg_t)resume_at;
    ((ucontext_t *)context)->uc_mcontext.fpregs->_xmm[3].element[0] ^= 0xff;
    __asm__ volatile("vzeroall");
}

enum address { NOWHERE, INSTRUCTION, NEXT, CLOSED_PAGE, BELOW_STACK, STACK };

static void check_fault(const uint8_t *labels[3], int number, int code, enum address address) {
    use_signal_stack();
    on(number, invert_and_resume, SA_ONSTACK);
    EACH_PLACE(place) {
        uint8_t *copy = copy_to(place), *closed = IN(copy, snippet_data) + PAGE;
        uint8_t *at = IN(copy, labels[1]), *next = IN(copy, labels[2]);
        uint8_t *addresses[] = {NULL, at, next, closed, closed + 56, closed + 64};
        for (int round = 0; round < 3; round++) {
            shuffle_machine();
            before.general[REG_RBX] = (greg_t)closed + (address >= BELOW_STACK ? 64 : 0);
            resume_at = next;
            seen.si_signo = 0;
            exercise(IN(copy, labels[0]));
            CHECK(seen.si_signo == number && seen.si_code == code);
            CHECK(seen.si_addr == addresses[address]);
            CHECK(seen_registers[REG_RIP] == (greg_t)(number == SIGTRAP ? next : at));
            CHECK(!((seen_registers[REG_EFL] ^ before.flags) & STATUS_FLAGS));
            if (address >= BELOW_STACK)
                seen_registers[REG_RBX] = seen_registers[REG_RSP];
            CHECK(!memcmp(seen_registers, before.general, sizeof before.general));
            for (int i = 0; i < GENERAL; i++)
                before.general[i] ^= i == REG_RBX ? 0 : -1;
            before.flags ^= STATUS_FLAGS;
            before.vectors[3][0] ^= 0xff;
            check_machine(&before);
        }
    }
}

#define FAULT(name, ...)                                                                           \
    CASE(at_##name) {                                                                              \
        extern const uint8_t name[], name##_at[], name##_next[];                                   \
        check_fault((const uint8_t *[]){name, name##_at, name##_next}, __VA_ARGS__);               \
    }

FAULT(undefined, SIGILL, ILL_ILLOPN, INSTRUCTION)
FAULT(invalid, SIGILL, ILL_ILLOPN, INSTRUCTION)
FAULT(breakpoint, SIGTRAP, SI_KERNEL, NOWHERE)
FAULT(privileged, SIGSEGV, SI_KERNEL, NOWHERE)
FAULT(interrupt, SIGSEGV, SI_KERNEL, NOWHERE)
FAULT(division, SIGFPE, FPE_INTDIV, INSTRUCTION)
FAULT(load, SIGSEGV, SEGV_ACCERR, CLOSED_PAGE)
FAULT(relative_load, SIGSEGV, SEGV_ACCERR, CLOSED_PAGE)
FAULT(relative_load_of_rsi, SIGSEGV, SEGV_ACCERR, CLOSED_PAGE)
FAULT(relative_load_of_both, SIGSEGV, SEGV_ACCERR, CLOSED_PAGE)
FAULT(relative_store, SIGSEGV, SEGV_ACCERR, CLOSED_PAGE)
FAULT(jump_through, SIGSEGV, SEGV_ACCERR, CLOSED_PAGE)
FAULT(call_through, SIGSEGV, SEGV_ACCERR, CLOSED_PAGE)
FAULT(relative_jump_through, SIGSEGV, SEGV_ACCERR, CLOSED_PAGE)
FAULT(relative_call_through, SIGSEGV, SEGV_ACCERR, CLOSED_PAGE)
FAULT(stackless_call, SIGSEGV, SEGV_ACCERR, BELOW_STACK)
FAULT(stackless_indirect_call, SIGSEGV, SEGV_ACCERR, BELOW_STACK)
FAULT(stackless_return, SIGSEGV, SEGV_ACCERR, STACK)
FAULT(stackless_dropping_return, SIGSEGV, SEGV_ACCERR, STACK)

static void note_and_leave(int number, siginfo_t *info, void *context) {
    seen = *info;
    memcpy(seen_registers, registers_in(context), sizeof seen_registers);
    siglongjmp(way_back, 1);
}

static void check_fetch(const uint8_t *entry, int number, int code, const uint8_t *instruction,
                        const uint8_t *address) {
    on(SIGSEGV, note_and_leave, 0);
    on(SIGBUS, note_and_leave, 0);
    for (volatile int round = 0; round < 2; round++) {
        if (!sigsetjmp(way_back, 1))
            CHECK(call(entry) && !"a fault");
        NOTE("signal %d, code %d, at %p", seen.si_signo, seen.si_code, seen.si_addr);
        CHECK(seen.si_signo == number && seen.si_code == code && seen.si_addr == address);
        CHECK(seen_registers[REG_RIP] == (greg_t)instruction);
    }
}

CASE(running_data) {
    uint8_t *code = map(PAGE, RW) + 5;
    write_function(code, 1);
    check_fetch(code, SIGSEGV, SEGV_ACCERR, code, code);
}

CASE(running_null) {
    check_fetch(NULL, SIGSEGV, SEGV_MAPERR, NULL, NULL);
}

CASE(running_the_kernel) {
    uint8_t *code = (uint8_t *)0xffff800000001000;
    check_fetch(code, SIGSEGV, SEGV_MAPERR, code, code);
}

CASE(running_what_was_code) {
    uint8_t *code = map(PAGE, RWX);
    write_function(code, 1);
    CHECK(call(code) == 1 && call(code) == 1 && mprotect(code, PAGE, RW) == 0);
    check_fetch(code, SIGSEGV, SEGV_ACCERR, code, code);
    CHECK(mprotect(code, PAGE, RX) == 0 && call(code) == 1 && munmap(code, PAGE) == 0);
    check_fetch(code, SIGSEGV, SEGV_MAPERR, code, code);
}

CASE(running_a_file_that_was_unmapped) {
    uint8_t *copy = copy_to(&PLACES[0]), *code = IN(copy, hop);
    call(code);
    call(code);
    CHECK(munmap(copy, PAGE) == 0);
    check_fetch(code, SIGSEGV, SEGV_MAPERR, code, code);
}

CASE(running_off_the_end) {
    uint8_t *end = map(2 * PAGE, RWX) + PAGE;
    memset(end - 8, 0x90, 8);
    CHECK(mprotect(end, PAGE, RW) == 0);
    check_fetch(end - 8, SIGSEGV, SEGV_ACCERR, end, end);
}

CASE(running_half_an_instruction) {
    uint8_t *end = map(2 * PAGE, RWX) + PAGE;
    memset(end - 8, 0x90, 8);
    write_function(end - 2, 1);
    CHECK(call(end - 8) == 1 && call(end - 8) == 1 && mprotect(end, PAGE, RW) == 0);
    check_fetch(end - 8, SIGSEGV, SEGV_ACCERR, end - 2, end);
    CHECK(munmap(end, PAGE) == 0);
    check_fetch(end - 8, SIGSEGV, SEGV_MAPERR, end - 2, end);
}

CASE(running_up_to_the_end) {
    uint8_t *end = map(2 * PAGE, RWX) + PAGE;
    write_function(end - 6, 7);
    CHECK(munmap(end, PAGE) == 0 && call(end - 6) == 7);
}

CASE(running_beyond_the_end_of_a_file) {
    int fd = memfd_create("short", 0);
    CHECK(ftruncate(fd, PAGE) == 0);
    uint8_t *code = (uint8_t *)mmap(NULL, 2 * PAGE, RX, MAP_PRIVATE, fd, 0) + PAGE;
    check_fetch(code, SIGBUS, BUS_ADRERR, code, code);
}

static void open_the_page(int number, siginfo_t *info, void *context) {
    seen = *info;
    CHECK(mprotect((void *)((uintptr_t)info->si_addr & -PAGE), PAGE, RWX) == 0);
}

CASE(a_handler_makes_the_page_executable) {
    uint8_t *code = map(PAGE, RW);
    write_function(code, 9);
    on(SIGSEGV, open_the_page, 0);
    CHECK(call(code) == 9 && seen.si_addr == code);
}

static int recurse(volatile int *depth) {
    volatile int deeper = *depth + 1;
    return deeper ? recurse(&deeper) + deeper : 0;
}

static void leave_the_signal_stack(int number, siginfo_t *info, void *context) {
    stack_t stack;
    CHECK((size_t)((char *)&stack - signal_stack) < sizeof signal_stack);
    CHECK(sigaltstack(NULL, &stack) == 0 && stack.ss_flags == SS_ONSTACK);
    CHECK(sigaltstack(&stack, NULL) < 0 && errno == EPERM);
    note_and_leave(number, info, context);
}

static void *overflow(void *unused) {
    use_signal_stack();
    on(SIGSEGV, leave_the_signal_stack, SA_ONSTACK);
    for (volatile int round = 0; round < 2; round++) {
        if (!sigsetjmp(way_back, 1))
            CHECK(recurse(&(int){0}) && !"a fault");
        CHECK(labs((greg_t)seen.si_addr - seen_registers[REG_RSP]) < 256);
    }
    return NULL;
}

static void limit_stack(void) {
    CHECK(setrlimit(RLIMIT_STACK, &(struct rlimit){1 << 20, 1 << 20}) == 0);
}

CASE(stack_overflow) {
    limit_stack();
    overflow(NULL);
}

CASE(stack_overflow_in_a_thread) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, overflow, NULL) && !pthread_join(thread, NULL));
}

CASE(stack_overflow_without_a_signal_stack) {
    int status;
    if (fork() == 0) {
        limit_stack();
        on(SIGSEGV, note_and_leave, 0);
        _exit(sigsetjmp(way_back, 1) ?: recurse(&(int){0}));
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}
