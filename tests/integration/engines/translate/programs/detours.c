/* What leaves a function by another way than its return, or runs code from an odd place. */
#include <execinfo.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/time.h>
#include <time.h>

#include "cases.h"

static jmp_buf way_back;

static __attribute__((noipa)) int descend(int depth, void (*at_bottom)(void)) {
    volatile int kept = depth;
    if (depth)
        return descend(depth - 1, at_bottom) + kept;
    at_bottom();
    return 0;
}

static void jump_back(void) {
    longjmp(way_back, 1);
}

CASE(long_jumps) {
    for (volatile int depth = 0; depth < 200; depth++)
        if (!setjmp(way_back))
            CHECK(descend(depth, jump_back) && !"a jump");
}

static ucontext_t contexts[2];
static int current, switches;

static void switch_over(void) {
    current ^= 1;
    switches++;
    CHECK(swapcontext(&contexts[!current], &contexts[current]) == 0);
}

static void take_turns(int depth) {
    for (int i = 0; i < 100; i++)
        CHECK(descend(depth, switch_over) == depth * (depth + 1) / 2);
}

CASE(coroutines) {
    CHECK(getcontext(&contexts[1]) == 0);
    contexts[1].uc_stack = (stack_t){map(1 << 16, RW), 0, 1 << 16};
    contexts[1].uc_link = &contexts[0];
    makecontext(&contexts[1], (void (*)(void))take_turns, 1, 30);
    take_turns(7);
    switch_over();
    CHECK(switches == 201);
}

static __attribute__((noipa)) int apply(int (*function)(int), int value) {
    return function(value);
}

/* The trampolines lie on the stack, each where the one before did. */
static __attribute__((noipa)) int through_trampoline(int base, bool adds, int depth) {
    volatile char frame[PAGE] = {0};
    int add(int value) {
        return base + value;
    }
    int subtract(int value) {
        return base - value;
    }
    return frame[0] +
           (depth ? through_trampoline(base, adds, depth - 1) : apply(adds ? add : subtract, 1));
}

static void *use_trampolines(void *unused) {
    for (int i = 0; i < 100; i++)
        CHECK(through_trampoline(i, i % 2, i / 10 * 30) == (i % 2 ? i + 1 : i - 1));
    return NULL;
}

CASE(nested_functions) {
    use_trampolines(NULL);
}

CASE(nested_functions_in_a_thread) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, use_trampolines, NULL) && !pthread_join(thread, NULL));
}

static void *return_address;

static void find_the_caller(int number, siginfo_t *info, void *context) {
    void *frames[32];
    for (int i = backtrace(frames, COUNT(frames)); i--;)
        if (frames[i] == return_address)
            _exit(0);
}

static __attribute__((noipa)) void signal_self(void) {
    return_address = __builtin_return_address(0);
    raise(SIGUSR1);
    CHECK(!"the backtrace has the caller");
}

CASE(a_backtrace_through_a_signal_frame) {
    on(SIGUSR1, find_the_caller, 0);
    signal_self();
}

static void *wait_forever(void *unused) {
    for (;;)
        pause();
    return NULL;
}

CASE(cancelling_a_thread) {
    pthread_t thread;
    void *result;
    CHECK(pthread_create(&thread, NULL, wait_forever, NULL) == 0 && sched_yield() == 0);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

static long nanoseconds(clockid_t clock, bool by_system_call) {
    struct timespec now;
    CHECK(!(by_system_call ? syscall(SYS_clock_gettime, clock, &now) : clock_gettime(clock, &now)));
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* For a thread's own clock, the vDSO makes a system call itself. */
CASE(the_vdso) {
    clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, CLOCK_THREAD_CPUTIME_ID};
    CHECK(getauxval(AT_SYSINFO_EHDR));
    for (int i = 0; i < 300; i++) {
        long first = nanoseconds(clocks[i % 3], true), second = nanoseconds(clocks[i % 3], false);
        CHECK(first <= second && second <= nanoseconds(clocks[i % 3], true));
    }
    CHECK(time(NULL) > 0 && sched_getcpu() >= 0);
}
