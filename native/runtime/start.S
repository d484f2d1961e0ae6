/* Where a process begins. */
#include "assembly.h"

    .text

/* The kernel's initial stack is the guest's too, once `runtime_start` has edited it. */
    .globl _start
_start:
    mov %rsp, %rdi
    call runtime_start

    .section .note.GNU-stack, "", @progbits
