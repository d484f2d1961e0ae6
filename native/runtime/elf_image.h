/* Checks and maps x86-64 ELF programs, as the kernel's own loader does. */
#pragma once

#include <elf.h>

#include "sys.h"

enum { MAX_SEGMENTS = 73 }; /* as many as fit in a page, which is the kernel's limit */

struct elf {
    Elf64_Ehdr header;
    Elf64_Phdr segments[MAX_SEGMENTS];
};

struct image {
    uintptr_t bias, entry, segments, segment_count;
    bool executable_stack;
};

/* -ENOEXEC unless `fd` is a program that can be mapped. */
long elf_read(int fd, struct elf *elf);

/* The interpreter's path, or an empty string if there is none. */
long elf_interpreter(int fd, const struct elf *elf, char path[PATH_MAX]);

long elf_map(int fd, const struct elf *elf, struct image *image);
