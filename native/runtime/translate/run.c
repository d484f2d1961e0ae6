/* What happens between two visits to the cache. */
#include "../handlers.h"
#include "cache.h"
#include "regions.h"

#define CHECK_OFFSET(field, offset)                                                                \
    _Static_assert(offsetof(struct thread, interceptor.field) == offset, "")
CHECK_OFFSET(phase, INTERCEPTOR_PHASE);
CHECK_OFFSET(keys, INTERCEPTOR_KEYS);
CHECK_OFFSET(host, INTERCEPTOR_HOST);
CHECK_OFFSET(free_stack, INTERCEPTOR_FREE_STACK);
CHECK_OFFSET(exit, INTERCEPTOR_EXIT);
CHECK_OFFSET(registers, INTERCEPTOR_REGISTERS);

static struct mark *entry_for(uintptr_t pc, enum entry_kind entry_kind) {
    return cache_find(pc, entry_kind) ?: block_translate(pc, entry_kind);
}

/* Gives up the lock. */
static uintptr_t enter(struct interceptor *self) {
    struct mark *entry = entry_for(self->registers[REG_RIP], BY_BRANCH);
    uintptr_t host = entry ? (uintptr_t)cache_host(entry) : (uintptr_t)fetch_fault;
    self->epoch = cache.epoch;
    self->in_cache = true;
    unlock(&cache.lock);
    return host;
}

static void lock_cache(struct interceptor *self) {
    __atomic_store_n(&self->in_cache, false, __ATOMIC_RELEASE);
    lock(&cache.lock);
    cache_make_room();
}

uintptr_t run_resume(void) {
    struct thread *thread = this_thread();
    struct interceptor *self = &thread->interceptor;
    __atomic_store_n(&self->in_cache, false, __ATOMIC_RELEASE);
    while (__atomic_load_n(&self->holds_signals, __ATOMIC_ACQUIRE)) {
        if (thread->interrupted)
            frames_deliver();
        else
            signals_release(self->mask);
    }
    lock_cache(self);
    return enter(self);
}

/* The way back that takes no lock. */
static uintptr_t resume_after(struct interceptor *self, const struct exit *exit) {
    __atomic_exchange_n(&self->in_cache, true, __ATOMIC_SEQ_CST);
    if (self->epoch != __atomic_load_n(&cache.epoch, __ATOMIC_SEQ_CST))
        return run_resume();
    if (self->holds_signals && !this_thread()->interrupted)
        signals_release(self->mask);
    return (uintptr_t)cache.code + exit->site + 4;
}

static uintptr_t answer(struct interceptor *self, const struct exit *exit) {
    greg_t *r = self->registers;
    struct call call = {
        (int)r[REG_RAX],
        {r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10], r[REG_R8], r[REG_R9]},
        &self->mask,
    };
    this_thread()->guest_stack = r[REG_RSP];
    greg_t next = r[REG_RIP] += SYSCALL_LENGTH;
    r[REG_RCX] = next;
    r[REG_R11] = r[REG_EFL];
    long result = call_answer(&call);
    if (result == FORWARD)
        result = interceptor_forward(&call);
    if (result == RESTART) {
        r[REG_RIP] -= SYSCALL_LENGTH;
        return run_resume();
    }
    r[REG_RAX] = result;
    return r[REG_RIP] == next ? resume_after(self, exit) : run_resume();
}

/* The page may only have been closed and opened again since. */
static void renew(uintptr_t pc) {
    struct mark *entry = cache_find(pc, BY_BRANCH);
    struct region *region = regions_at(pc);
    if (region && region->kind == CHANGING_CODE && !*regions_permit(pc))
        *regions_permit(pc) = 1;
    else if (entry && entry->is_checked && !block_renew(entry))
        cache_invalidate();
}

uintptr_t run_after_exit(void) {
    struct interceptor *self = this_interceptor();
    greg_t *r = self->registers;
    r[REG_RAX] = SPILLED(EXIT_RAX);
    r[REG_RCX] = SPILLED(EXIT_RCX);
    r[REG_RDX] = SPILLED(EXIT_RDX);
    uint32_t number = SPILLED(EXIT);
    struct exit exit = cache_exit(number);
    cache_unwind(r, exit.pc, exit.state);
    __atomic_store_n(&self->in_cache, false, __ATOMIC_RELEASE);
    if (exit.kind == EXIT_SYSCALL)
        return answer(self, &exit);
    if (exit.kind == EXIT_RESUME)
        return resume_after(self, &exit);
    if (exit.kind == EXIT_FOREIGN_CALL)
        signals_die(SIGSYS);

    lock_cache(self);
    struct mark *entry = NULL;
    if (exit.kind == EXIT_STALE)
        renew(exit.pc);
    else
        entry = entry_for(r[REG_RIP], exit.entry_kind);
    if (entry && exit.kind == EXIT_MISS)
        cache_publish(entry);
    else if (entry && self->epoch == cache.epoch && cache_is_current(number))
        cache_link(exit.site, cache_host(entry));
    return enter(self);
}

void run_prepare_thread(void) {
    struct thread *thread = this_thread();
    struct thread_area *area = area_of(thread);
    /* One range, so that a signal that interrupts the runtime stays on the runtime's stack. */
    stack_t stack = {area->stack, 0, sizeof area->stack + sizeof area->scratch - SPILL_SIZE};
    if (!unprotect_range(area->scratch, sizeof area->scratch) || sys(sigaltstack, &stack, NULL) < 0)
        die("cannot give a thread its signal stack; memory is short");
    thread->interceptor.exit = exit_begin;
    thread->interceptor.keys = protect_guest_pkru();
    thread->interceptor.holds_signals = true;
}

static void add_vdso(const Elf64_auxv_t *auxv) {
    while (auxv->a_type != AT_NULL && auxv->a_type != AT_SYSINFO_EHDR)
        auxv++;
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)auxv->a_un.a_val;
    for (int i = 0; header && i < header->e_phnum; i++) {
        const Elf64_Phdr *segment = (const Elf64_Phdr *)((char *)header + header->e_phoff) + i;
        if (segment->p_type == PT_LOAD)
            regions_set((uintptr_t)header, segment->p_memsz, FIXED_CODE, (uintptr_t)header);
    }
}

_Noreturn void interceptor_run(uintptr_t entry, long *stack, const Elf64_auxv_t *auxv,
                               uint64_t mask) {
    enum { INTERRUPTS_ON = 0x202 };
    struct interceptor *self = this_interceptor();
    add_vdso(auxv);
    cache_start();
    cache.threads = this_thread();
    run_prepare_thread();
    self->registers[REG_RIP] = entry;
    self->registers[REG_RSP] = (greg_t)stack;
    self->registers[REG_EFL] = INTERRUPTS_ON;
    self->mask = mask;
    run_from(run_resume());
}
