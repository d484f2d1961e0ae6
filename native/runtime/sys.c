#include "sys.h"

#include "thread.h"

void *memcpy(void *to, const void *from, size_t size) {
    enum { SHORT = 160 }; /* `rep` is slow to start */
    if (size >= 8 && size <= SHORT) {
        uint64_t last = *(const uint64_t *)((const char *)from + size - 8);
        for (size_t i = 0; i < size - 8; i += 8) {
            uint64_t word = *(const uint64_t *)((const char *)from + i);
            __asm__("" : "+r"(word)); /* or the compiler makes this loop a call of memcpy */
            *(uint64_t *)((char *)to + i) = word;
        }
        *(uint64_t *)((char *)to + size - 8) = last;
        return to;
    }
    void *start = to;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
    return start;
}

void *memmove(void *to, const void *from, size_t size) {
    if ((uintptr_t)to - (uintptr_t)from >= size)
        return memcpy(to, from, size);
    while (size--)
        ((char *)to)[size] = ((const char *)from)[size];
    return to;
}

void *memset(void *to, int byte, size_t size) {
    void *start = to;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(size) : "a"(byte) : "memory");
    return start;
}

int memcmp(const void *left, const void *right, size_t size) {
    const unsigned char *a = left, *b = right;
    for (; size >= 8 && *(const uint64_t *)a == *(const uint64_t *)b; size -= 8)
        a += 8, b += 8;
    for (; size; size--, a++, b++)
        if (*a != *b)
            return *a - *b;
    return 0;
}

size_t strlen(const char *text) {
    const char *end = text;
    while (*end)
        end++;
    return end - text;
}

int strcmp(const char *left, const char *right) {
    while (*left && *left == *right)
        left++, right++;
    return (unsigned char)*left - (unsigned char)*right;
}

const char *after(const char *text, const char *prefix) {
    for (; *prefix; text++, prefix++)
        if (*text != *prefix)
            return NULL;
    return text;
}

char *put_text(char *out, const char *text) {
    while ((*out = *text++))
        out++;
    return out;
}

char *put_number(char *out, uint64_t value, unsigned base) {
    if (value >= base)
        out = put_number(out, value / base, base);
    *out++ = "0123456789abcdef"[value % base];
    *out = 0;
    return out;
}

uint64_t take_number(const char **text, unsigned base) {
    for (uint64_t value = 0;; ++*text) {
        unsigned char next = **text;
        unsigned digit = next >= 'a' ? next - 'a' + 10u : next <= '9' ? next - (unsigned)'0' : base;
        if (digit >= base)
            return value;
        value = value * base + digit;
    }
}

static int name_of(const struct thread *thread) {
    return (uintptr_t)thread / PAGE << 1 | 1;
}

static bool exchange(int *word, int expected) {
    return __atomic_compare_exchange_n(word, &expected, name_of(this_thread()), false,
                                       __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

void lock(int *word) {
    while (!exchange(word, 0))
        sys(sched_yield);
}

bool lock_inherit(int *word, const struct thread *thread) {
    return exchange(word, name_of(thread));
}

void unlock(int *word) {
    __atomic_store_n(word, 0, __ATOMIC_RELEASE);
}

_Noreturn void die(const char *why) {
    char line[256];
    char *end = put_text(put_text(put_text(line, "chimera: "), why), "\n");
    sys(write, STDERR_FILENO, line, end - line);
    for (;;)
        sys(exit_group, 125);
}
