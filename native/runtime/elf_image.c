#include "elf_image.h"

#include "interceptor.h"

static const uint64_t ADDRESS_LIMIT = 1ul << 47;

static bool is_sound(const Elf64_Phdr *segment) {
    return segment->p_filesz <= segment->p_memsz && segment->p_memsz < ADDRESS_LIMIT &&
           segment->p_vaddr < ADDRESS_LIMIT &&
           (!segment->p_filesz || (segment->p_vaddr - segment->p_offset) % PAGE == 0);
}

/* The rest of a segment's last page gets cleared, which is a SIGBUS if the file ends before it. */
static bool is_cut_short(int fd, const Elf64_Phdr *segment) {
    uint64_t end = segment->p_offset + segment->p_filesz;
    char byte;
    return segment->p_filesz && segment->p_memsz > segment->p_filesz && segment->p_flags & PF_W &&
           end % PAGE && sys(pread64, fd, &byte, 1, end - end % PAGE) != 1;
}

long elf_read(int fd, struct elf *elf) {
    const Elf64_Ehdr *header = &elf->header;
    if (sys(pread64, fd, header, sizeof *header, 0) != sizeof *header ||
        memcmp(header->e_ident, ELFMAG, SELFMAG) || header->e_ident[EI_CLASS] != ELFCLASS64 ||
        header->e_machine != EM_X86_64 || (header->e_type != ET_EXEC && header->e_type != ET_DYN) ||
        header->e_phentsize != sizeof(Elf64_Phdr) || header->e_phnum > MAX_SEGMENTS)
        return -ENOEXEC;
    long size = header->e_phnum * sizeof(Elf64_Phdr);
    if (sys(pread64, fd, elf->segments, size, header->e_phoff) != size)
        return -ENOEXEC;
    bool loads = false;
    for (int i = 0; i < header->e_phnum; i++) {
        const Elf64_Phdr *segment = &elf->segments[i];
        if (segment->p_type == PT_LOAD && (!is_sound(segment) || is_cut_short(fd, segment)))
            return -ENOEXEC;
        loads |= segment->p_type == PT_LOAD;
    }
    return loads ? 0 : -ENOEXEC;
}

long elf_interpreter(int fd, const struct elf *elf, char path[PATH_MAX]) {
    path[0] = 0;
    for (int i = 0; i < elf->header.e_phnum; i++) {
        const Elf64_Phdr *segment = &elf->segments[i];
        if (segment->p_type != PT_INTERP)
            continue;
        long size = segment->p_filesz;
        bool whole = size >= 2 && size <= PATH_MAX &&
                     sys(pread64, fd, path, size, segment->p_offset) == size && !path[size - 1];
        return whole && path[0] ? 0 : -ENOEXEC;
    }
    return 0;
}

static long map_segment(int fd, const Elf64_Phdr *segment, uintptr_t bias) {
    int protection = (segment->p_flags & PF_R ? PROT_READ : 0) |
                     (segment->p_flags & PF_W ? PROT_WRITE : 0) |
                     (segment->p_flags & PF_X ? PROT_EXEC : 0);
    uintptr_t address = bias + segment->p_vaddr, start = address & -(uintptr_t)PAGE;
    uintptr_t file_end = address + segment->p_filesz;
    uintptr_t end = round_up(address + segment->p_memsz, PAGE);
    long result = 0;
    if (segment->p_filesz) {
        result = on_mmap(start, file_end - start, protection, MAP_PRIVATE | MAP_FIXED, fd,
                         segment->p_offset - (address - start));
        start = round_up(file_end, PAGE);
        if (!failed(result) && segment->p_memsz > segment->p_filesz && protection & PROT_WRITE)
            memset((void *)file_end, 0, start - file_end);
    }
    if (!failed(result) && end > start)
        result =
            on_mmap(start, end - start, protection, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, -1, 0);
    return failed(result) ? result : 0;
}

/* Claims room for all the segments. Returns the bias. */
static long reserve(int fd, const struct elf *elf) {
    uintptr_t low = ADDRESS_LIMIT, high = 0, alignment = PAGE;
    for (int i = 0; i < elf->header.e_phnum; i++) {
        const Elf64_Phdr *segment = &elf->segments[i];
        if (segment->p_type != PT_LOAD)
            continue;
        uintptr_t end = segment->p_vaddr + segment->p_memsz, align = segment->p_align;
        low = segment->p_vaddr < low ? segment->p_vaddr : low;
        high = end > high ? end : high;
        if (align > alignment && align < ADDRESS_LIMIT && !(align & (align - 1)))
            alignment = align;
    }
    bool fixed = elf->header.e_type == ET_EXEC;
    alignment = fixed ? PAGE : alignment;
    low &= -alignment;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (fixed ? MAP_FIXED_NOREPLACE : 0);
    size_t size = high - low + alignment - PAGE;
    long start =
        sys(mmap, fixed ? low : interceptor_load_address(fd, size), size, PROT_NONE, flags, -1, 0);
    return failed(start) ? start : (long)(round_up(start, alignment) - low);
}

long elf_map(int fd, const struct elf *elf, struct image *image) {
    long bias = reserve(fd, elf);
    if (failed(bias))
        return bias;
    *image = (struct image){bias, bias + elf->header.e_entry, 0, elf->header.e_phnum, false};
    for (int i = 0; i < elf->header.e_phnum; i++) {
        const Elf64_Phdr *segment = &elf->segments[i];
        if (segment->p_type == PT_GNU_STACK)
            image->executable_stack = segment->p_flags & PF_X;
        if (segment->p_type != PT_LOAD)
            continue;
        long result = map_segment(fd, segment, bias);
        if (result < 0)
            return result;
        if (elf->header.e_phoff - segment->p_offset < segment->p_filesz)
            image->segments = bias + segment->p_vaddr + elf->header.e_phoff - segment->p_offset;
    }
    return 0;
}
