/* The calls that only this interceptor has to look at. */
#pragma once

#include "../call.h"

/* memory.c */
long on_guest_mmap(uintptr_t start, size_t size, int protection, int flags, int fd, off_t offset);
long on_mremap(uintptr_t start, size_t size, size_t new_size, int flags, uintptr_t new_start);
/* Any call that may do harm to the range that it is given. */
long on_range(uintptr_t start, size_t size);
long on_madvise(uintptr_t start, size_t size, int advice);
long on_shmat(struct call *call, int id, uintptr_t start, int flags);
long on_limit(struct call *call, int resource, long new_limit);
long on_personality(unsigned persona);

/* clone.c */
long on_process_exit(int status);

/* frames.c */
long on_sigaltstack(long stack, long old);
