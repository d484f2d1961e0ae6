/* Prints a library's number, after making it 7 in a way that the translator does not see. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static char copy[4096];
    void *number = dlsym(dlopen(argv[1], RTLD_NOW), "number");
    void *page = (void *)((uintptr_t)number & -sizeof copy);
    memcpy(copy, page, sizeof copy);
    if (argc > 2 && !strcmp(argv[2], "mprotect")) {
        mprotect(page, 1ul << 29, PROT_READ | PROT_WRITE); /* fails at the first hole */
    } else if (argc > 2) {
        madvise(page, sizeof copy, MADV_DONTFORK);
        if (fork())
            return wait(NULL) < 0;
        mmap(page, sizeof copy, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    if (argc > 2) {
        memcpy(page, copy, sizeof copy);
        memcpy(number, "\xb8\7\0\0\0\xc3", 6);
    }
    printf("%d\n", ((int (*)(void))number)());
}
