/* The ways from guest code into the runtime. `dispatch_unwind` knows what each stretch between two
 * labels here has done to the registers, since a signal can arrive at any of them. */
#include "../assembly.h"
#include "dispatch.h"

.macro set_mask new, old
    mov $NR_rt_sigprocmask, %eax
    mov $2, %edi /* SIG_SETMASK */
    mov \new, %rsi
    mov \old, %rdx
    mov $8, %r10d
    syscall
.endm

    .text

/* The handler of SIGSYS. Everything is blocked. */
LABEL(trap_entry)
    cmpl $CODE_USER_DISPATCH, 8(%rsi)
    jne signal_entry
    mov %gs:THREAD_STACK, %rsp
    mov %rdx, %rdi
    call dispatch_trap

/* From a patch's stub, with the return address in RCX. `syscall` itself destroys RCX and R11. */
LABEL(patched_entry)
    cmp $CALL_COUNT, %rax
    jae handled_entry
    lea call_kinds(%rip), %r11
    cmpb $KIND_FORWARD, (%r11, %rax)
    je 1f
    cmpb $KIND_DESCRIPTOR, (%r11, %rax)
    jne handled_entry
    mov %gs:THREAD_PROCESS, %r11
    cmp (%r11), %edi
    jae handled_entry
1:  mov %rcx, %gs:SAVED_RETURN
    mov %rax, %gs:SAVED_NUMBER

/* A forwarded call is made with the guest's own registers, stack and mask. So it waits, is
 * interrupted and restarts exactly as it would at home. */
LABEL(forward_call)
    syscall
LABEL(forward_return)
    jmp *%gs:SAVED_RETURN

LABEL(handled_entry)
    mov %rcx, %gs:SAVED_RETURN
    lea -SYSCALL_LENGTH(%rcx), %r11
    mov %r11, %gs:SAVED_RIP
    mov %rax, %gs:SAVED_RAX
    mov %rdi, %gs:SAVED_RDI
    mov %rsi, %gs:SAVED_RSI
    mov %rdx, %gs:SAVED_RDX
    mov %r10, %gs:SAVED_R10
LABEL(handled_saved)
    lea everything(%rip), %r11
    mov %gs:THREAD_SELF, %rcx
    add $SAVED_MASK, %rcx
    set_mask %r11, %rcx
    mov %rsp, %gs:SAVED_RSP
    mov %gs:THREAD_STACK, %rsp
    push %r8
    push %r9
    mov %r8, %rdi
    mov %r9, %rsi
    call dispatch_patched
    pop %r9
    pop %r8
    mov %gs:SAVED_RSP, %rsp
    mov %gs:THREAD_SELF, %rcx
    add $SAVED_MASK, %rcx
    set_mask %rcx, $0
    mov %gs:SAVED_RAX, %rax
    mov %gs:SAVED_RDI, %rdi
    mov %gs:SAVED_RSI, %rsi
    mov %gs:SAVED_RDX, %rdx
    mov %gs:SAVED_R10, %r10
    jmp *%gs:SAVED_RIP
LABEL(handled_end)

    .section .rodata
    .balign 8
everything:
    .quad -1

    .section .note.GNU-stack, "", @progbits
