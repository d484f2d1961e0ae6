/* The ways from the runtime into guest code, and the one call that lets signals through. */
#include "../assembly.h"

    .text

/* jump_to_guest(entry, stack) */
LABEL(jump_to_guest)
    mov %rdi, %r11
    mov %rsi, %rsp
    xor %eax, %eax
    xor %edx, %edx /* no function to register with atexit */
    xor %ebp, %ebp
    jmp *%r11

/* The kernel has built the guest's signal frame, on the guest's stack, and blocked everything. */
LABEL(signal_entry)
    push %rdi
    push %rsi
    push %rdx
    call signal_arrived
    pop %rdx
    pop %rsi
    pop %rdi
    test %rax, %rax
    jz 1f
    mov %rax, %r11
    xor %eax, %eax
    jmp *%r11
1:  mov %rdx, %rdi
/* context_resume(context) */
LABEL(context_resume)
    mov %rdi, %rsp
    mov $NR_rt_sigreturn, %eax
    syscall

/* interruptible_call(number, args). A signal between the check and the call is not lost, since
 * its handler sees where it came and moves on to `interruptible_restart`. */
LABEL(interruptible_call)
    mov %rdi, %rax
    mov 40(%rsi), %r9
    mov 32(%rsi), %r8
    mov 24(%rsi), %r10
    mov 16(%rsi), %rdx
    mov (%rsi), %rdi
    mov 8(%rsi), %rsi
LABEL(interruptible_check)
    cmpq $0, %gs:THREAD_INTERRUPTED
    jne interruptible_restart
LABEL(interruptible_syscall)
    syscall
    ret
LABEL(interruptible_restart)
    mov $RESTART, %rax
    ret

/* clone_onto(flags, stack, parent_tid, child_tid, tls) */
LABEL(clone_onto)
    mov %rcx, %r10
    mov $NR_clone, %eax
    syscall
    test %rax, %rax
    jz 1f
    ret
1:  pop %rdi
    pop %rsi
    call thread_begin

/* unmap_and_exit(start, size, status): needs no stack. */
LABEL(unmap_and_exit)
    mov $NR_munmap, %eax
    syscall
    mov %rdx, %rdi
    mov $NR_exit, %eax
    syscall

    .section .note.GNU-stack, "", @progbits
