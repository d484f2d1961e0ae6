/* The ways between the cache and the runtime. A signal can arrive at any instruction here, and
 * signals.c knows what each stretch between two labels has done to the registers. */
#include "../assembly.h"

#define SAVED(index) %gs:INTERCEPTOR_REGISTERS + 8 * index
#define SAVED_RDX SAVED(12)
#define SAVED_RAX SAVED(13)
#define SAVED_RCX SAVED(14)
#define SAVED_RSP SAVED(15)
#define SAVED_FLAGS SAVED(17)

#define ODD_FLAGS 0x44500 /* alignment check, nested task, direction and trap */

/* In the order of a signal frame. */
.macro each_plain_register action
    .set index, 0
    .irp name, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx
    \action %\name, (8 * index)
    .set index, index + 1
    .endr
.endm

.macro save register, offset
    mov \register, %gs:INTERCEPTOR_REGISTERS + \offset
.endm

.macro load register, offset
    mov %gs:INTERCEPTOR_REGISTERS + \offset, \register
.endm

.macro load_from_rax register, offset
    mov \offset(%rax), \register
.endm

/* Destroys RAX, RCX and RDX, but no flag. */
.macro set_keys value
    mov %gs:INTERCEPTOR_KEYS, %ecx
    jrcxz .Lno_keys\@
    mov \value, %eax
    mov $0, %ecx
    mov $0, %edx
    wrpkru
.Lno_keys\@:
.endm

    .text

/* Every exit in the cache jumps here. */
LABEL(exit_begin)
    mov %rax, %gs:SPILL_EXIT_RAX
    mov %rcx, %gs:SPILL_EXIT_RCX
    mov %rdx, %gs:SPILL_EXIT_RDX
LABEL(exit_spilled)
    set_keys $0
    mov %rsp, SAVED_RSP
    mov %gs:THREAD_STACK, %rsp
LABEL(exit_switched)
    movl $PHASE_RUNTIME, %gs:INTERCEPTOR_PHASE
LABEL(exit_end)
    each_plain_register save
    pushf
    pop %rax
    mov %rax, SAVED_FLAGS
    test $ODD_FLAGS, %eax
    jz 1f
    push $0
    popf
1:  call run_after_exit
    mov %rax, %rdi

/* run_from(host) */
LABEL(run_from)
    mov %rdi, %gs:INTERCEPTOR_HOST
    mov %gs:THREAD_STACK, %rsp
    mov %rsp, %gs:INTERCEPTOR_FREE_STACK
    movl $PHASE_GUEST, %gs:INTERCEPTOR_PHASE
LABEL(enter_begin)
    cmpq $0, %gs:THREAD_INTERRUPTED
    jne signal_came_first
    push SAVED_FLAGS
    popf
    mov SAVED_RSP, %rsp
    set_keys %ecx
    each_plain_register load
    mov SAVED_RAX, %rax
    mov SAVED_RCX, %rcx
    mov SAVED_RDX, %rdx
    jmp *%gs:INTERCEPTOR_HOST
/* Stands for guest code that cannot be fetched, so that the kernel raises SIGSEGV as it would. */
LABEL(fetch_fault)
    hlt
LABEL(enter_end)

signal_came_first:
    movl $PHASE_RUNTIME, %gs:INTERCEPTOR_PHASE
    call run_resume
    mov %rax, %rdi
    jmp run_from

/* waiting_call(number, args, keys). It has no stack meanwhile: with the keys closed, an older kernel
 * could not build a signal frame on the runtime's. */
LABEL(waiting_call)
    .irp name, rbx, rbp, r12, r13, r14, r15, rax
    push %\name
    .endr
    mov %rdi, %rbx
    mov %edx, %r12d
    mov 40(%rsi), %r9
    mov 32(%rsi), %r8
    mov 24(%rsi), %r10
    mov 16(%rsi), %rbp
    mov (%rsi), %rdi
    mov 8(%rsi), %rsi
    mov %rsp, %gs:INTERCEPTOR_FREE_STACK
    movl $PHASE_WAITING, %gs:INTERCEPTOR_PHASE
    cmpq $0, %gs:THREAD_INTERRUPTED
    jne 2f
    xor %esp, %esp
    set_keys %r12d
    mov %rbx, %rax
    mov %rbp, %rdx
LABEL(waiting_syscall)
    syscall
LABEL(waiting_returned)
    mov %rax, %rbx
    set_keys $0
1:  mov %gs:INTERCEPTOR_FREE_STACK, %rsp
    movl $PHASE_RUNTIME, %gs:INTERCEPTOR_PHASE
    .irp name, rax, r15, r14, r13, r12, rbp
    pop %\name
    .endr
    mov %rbx, %rax
    pop %rbx
    ret
2:  mov $RESTART, %rdi
/* waiting_abandon(result), with every signal blocked. */
LABEL(waiting_abandon)
    mov %rdi, %rbx
    jmp 1b

/* The kernel has blocked everything, and closed every key but the common one. */
LABEL(signal_entry_with_keys)
    mov %rdx, %r8
    xor %eax, %eax
    xor %ecx, %ecx
    xor %edx, %edx
    wrpkru
    mov %r8, %rdx
LABEL(signal_entry)
    cmp %gs:INTERCEPTOR_FREE_STACK, %rsp
    jb 1f
    cmpl $PHASE_RUNTIME, %gs:INTERCEPTOR_PHASE
    cmovne %gs:INTERCEPTOR_FREE_STACK, %rsp
1:  and $-16, %rsp
    push $0
    popf
    call signal_arrived

/* resume_runtime(registers). Unlike rt_sigreturn, it leaves the mask and the vector state alone. */
LABEL(resume_runtime)
    mov %rdi, %rax
    mov %ss, %ecx
    push %rcx
    push 8 * 15(%rax)
    push 8 * 17(%rax)
    mov %cs, %ecx
    push %rcx
    push 8 * 16(%rax)
    each_plain_register load_from_rax
    mov 8 * 12(%rax), %rdx
    mov 8 * 14(%rax), %rcx
    mov 8 * 13(%rax), %rax
    iretq

/* clone_with_keys(flags, stack, parent_tid, child_tid, tls). The keys are closed, since the kernel
 * writes wherever the guest has asked it to. The child calls `thread_begin`. */
LABEL(clone_with_keys)
    mov %rcx, %r10
    mov %rdx, %r9
    set_keys %ecx
    mov %r9, %rdx
    mov $NR_clone, %eax
    syscall
    mov %rax, %r9
    set_keys $0
    mov %r9, %rax
    test %rax, %rax
    jz 1f
    ret
1:  pop %rdi
    pop %rsi
    call thread_begin

/* exit_with_keys(status, start, size): unmaps the stack, unless `size` is 0. */
LABEL(exit_with_keys)
    mov %rdi, %rbp
    mov %rsi, %rdi
    mov %rdx, %rsi
    set_keys %ecx
    mov $NR_munmap, %eax
    syscall
    mov %rbp, %rdi
    mov $NR_exit, %eax
    syscall

    .section .note.GNU-stack, "", @progbits
