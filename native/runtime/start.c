/* From the kernel's exec of the runtime to the guest's first instruction. */
#include <linux/prctl.h>

#include "broker.h"
#include "elf_image.h"
#include "exec.h"
#include "handlers.h"
#include "mailbox.h"
#include "network.h"
#include "policy.h"
#include "signals.h"

extern const Elf64_Dyn _DYNAMIC[] __attribute__((visibility("hidden")));

/* Nobody else is there to relocate the runtime's pointers. */
static void relocate(void) {
    const Elf64_Rela *relocations = NULL;
    size_t size = 0;
    for (const Elf64_Dyn *entry = _DYNAMIC; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == DT_RELA)
            relocations = (const Elf64_Rela *)(__ehdr_start + entry->d_un.d_ptr);
        if (entry->d_tag == DT_RELASZ)
            size = entry->d_un.d_val;
    }
    for (size_t i = 0; i < size / sizeof *relocations; i++)
        *(const char **)(__ehdr_start + relocations[i].r_offset) =
            __ehdr_start + relocations[i].r_addend;
}

static char name[PATH_MAX + 32];

static void read_handover(char *variable, uint64_t numbers[HANDOVER_COUNT]) {
    const char *text = variable ? after(variable, HANDOVER_VARIABLE) : NULL;
    if (!text)
        die("this program is part of the sandbox; use `chimera run`");
    struct process *process = this_thread()->process;
    for (enum own which = 0; which < OWN_COUNT; which++, text++)
        process->own[which] = take_number(&text, 16);
    for (enum handover which = 0; which < HANDOVER_COUNT; which++, text++)
        numbers[which] = take_number(&text, 16);
    size_t length = numbers[HANDOVER_NAME_LENGTH], whole = strlen(text);
    if (length > whole || length >= sizeof name || whole - length >= PATH_MAX)
        die("the runtime was handed a path that is too long");
    memcpy(name, text, length);
    put_text(process->executable, text + length);
    descriptors_update_lowest();
}

static _Noreturn void start_first_program(char **argv, char **envp, uint64_t mask, int report) {
    sys(fcntl, report, F_SETFD, FD_CLOEXEC);
    long result = on_chdir((long)name);
    bool in_chdir = result < 0;
    if (!in_chdir)
        result = exec_search(argv, envp, mask);
    uint8_t failure[] = {-result, in_chdir};
    sys(write, report, failure, sizeof failure);
    for (;;)
        sys(exit_group, 127);
}

static void announce_loader(int fd, const struct elf *elf, uintptr_t bias) {
    for (int i = 0; i < elf->header.e_phnum; i++) {
        const Elf64_Phdr *segment = &elf->segments[i];
        uintptr_t start = bias + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && segment->p_flags == (PF_R | PF_X)) {
            loader_mapped(fd, (void *)(start & -(uintptr_t)PAGE), start % PAGE + segment->p_filesz);
            return;
        }
    }
}

static struct image load(int fd, bool is_interpreter) {
    struct elf elf;
    struct image image;
    if (elf_read(fd, &elf) < 0 || elf_map(fd, &elf, &image) < 0)
        die("cannot map the program; is its file system mounted noexec, or is memory short?");
    if (is_interpreter)
        announce_loader(fd, &elf, image.bias);
    sys(close, fd);
    return image;
}

/* Also closes the gap that the handover's variable has left in front of the vector. */
static void describe(char **gap, const struct image *program, uintptr_t interpreter_bias) {
    const Elf64_auxv_t *from = (Elf64_auxv_t *)(gap + 2);
    Elf64_auxv_t *to = (Elf64_auxv_t *)(gap + 1), entry;
    do {
        entry = *from++;
        uint64_t *value = &entry.a_un.a_val;
        if (entry.a_type == AT_PHDR)
            *value = program->segments;
        else if (entry.a_type == AT_PHNUM)
            *value = program->segment_count;
        else if (entry.a_type == AT_ENTRY)
            *value = program->entry;
        else if (entry.a_type == AT_BASE)
            *value = interpreter_bias;
        else if (entry.a_type == AT_EXECFN)
            *value = (uintptr_t)name;
        *to++ = entry;
    } while (entry.a_type != AT_NULL);
}

static const char *last_part(const char *path) {
    const char *part = path + strlen(path);
    while (part > path && part[-1] != '/')
        part--;
    return part;
}

_Noreturn void runtime_start(long *stack) {
    relocate();
    threads_start();
    interceptor_prepare();
    guest_stack_top = (uintptr_t)stack;
    char **argv = (char **)stack + 1, **envp = argv + stack[0] + 1, **last = envp;
    while (last[0] && last[1])
        last++;
    uint64_t handed[HANDOVER_COUNT];
    read_handover(*last, handed);
    *last = NULL;
    config = map_own(sizeof *config, PROT_READ, MAP_SHARED, own(OWN_CONFIG), 0);
    shared = map_own(sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, own(OWN_SHARED), 0);
    if (!config || !shared)
        die("the runtime's descriptors were closed behind its back, or memory is short");
    uint64_t mask = handed[HANDOVER_MASK];
    if (!handed[HANDOVER_PROGRAM])
        start_first_program(argv, envp, mask, handed[HANDOVER_INTERPRETER]);

    struct image program = load(handed[HANDOVER_PROGRAM] - 1, false), first = program;
    if (handed[HANDOVER_INTERPRETER])
        first = load(handed[HANDOVER_INTERPRETER] - 1, true);
    describe(last, &program, handed[HANDOVER_INTERPRETER] ? first.bias : 0);
    if (program.executable_stack)
        on_mprotect((uintptr_t)stack & -(uintptr_t)PAGE, PAGE,
                    PROT_READ | PROT_WRITE | PROT_EXEC | PROT_GROWSDOWN);
    sys(prctl, PR_SET_NAME, last_part(name));
    policy_start_process();
    network_start_process();
    mailbox_start_process();
    interceptor_run(first.entry, stack, (Elf64_auxv_t *)(last + 1), mask);
}
