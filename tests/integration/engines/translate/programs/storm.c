/* A signal can come at any instruction, and leaves no trace. */
#include <link.h>
#include <sys/time.h>

#include "machine.h"

enum { SIGNALS = 1500, MICROSECONDS = 60 };

extern const uint8_t branches[], calls[], calls_end[], through_registers[], system_calls[];

static struct {
    uintptr_t start, size;
} code[32];
static int code_count;
static uint8_t *copy;
static volatile int caught, caught_in_calls;

static int note_code(struct dl_phdr_info *object, size_t size, void *unused) {
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X) {
            code[code_count].start = object->dlpi_addr + segment->p_vaddr;
            code[code_count++].size = segment->p_memsz;
        }
    }
    return 0;
}

static void set_timer(long microseconds) {
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    CHECK(setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

static void inspect(int number, siginfo_t *info, void *context) {
    greg_t *registers = registers_in(context);
    uint8_t *at = (uint8_t *)registers[REG_RIP];
    bool is_guests = at >= copy && at < IN(copy, snippet_data);
    for (int i = 0; i < code_count; i++)
        is_guests |= (uintptr_t)at - code[i].start < code[i].size;
    CHECK(is_guests);
    if (at >= IN(copy, calls) && at < IN(copy, calls_end)) {
        CHECK(!memcmp(registers, before.general, sizeof before.general));
        CHECK(!((registers[REG_EFL] ^ before.flags) & STATUS_FLAGS));
        caught_in_calls++;
    }
    __asm__ volatile("vzeroall");
    if (++caught >= SIGNALS) /* The handler stops it, in case nothing else gets to run. */
        set_timer(0);
}

static void weather(const struct place *place, void (*between)(void)) {
    const uint8_t *all[] = {branches, calls, calls, calls, calls, through_registers};
    copy = copy_to(place);
    caught_in_calls = 0;
    while (!caught_in_calls) {
        caught = 0;
        set_timer(MICROSECONDS);
        for (unsigned round = 0; caught < SIGNALS; round++) {
            shuffle_machine();
            for (int i = 0; i < 4 * COUNT(all); i++) {
                exercise(IN(copy, all[i % COUNT(all)]));
                check_machine(&before);
            }
            exercise(IN(copy, system_calls));
            check_machine(&before);
            if (between)
                between();
        }
    }
}

static void prepare(void) {
    dl_iterate_phdr(note_code, NULL);
    on(SIGALRM, inspect, SA_RESTART);
}

CASE(in_every_place) {
    prepare();
    EACH_PLACE(place) {
        weather(place, NULL);
    }
}

/* Now and then all code has to be translated again, so signals come in the midst of that too. */
static void replace_a_file(void) {
    static int last;
    if (caught - last < 50 && caught >= last)
        return;
    uint8_t *other = copy_to(&PLACES[0]);
    code[code_count].start = (uintptr_t)other;
    code[code_count].size = PAGE;
    __atomic_add_fetch(&code_count, 1, __ATOMIC_SEQ_CST);
    call(IN(other, hop));
    __atomic_sub_fetch(&code_count, 1, __ATOMIC_SEQ_CST);
    CHECK(munmap(other, snippet_data - snippets + 2 * PAGE) == 0);
    last = caught;
}

CASE(while_code_comes_and_goes) {
    prepare();
    weather(&PLACES[0], replace_a_file);
    weather(&PLACES[1], replace_a_file);
}
