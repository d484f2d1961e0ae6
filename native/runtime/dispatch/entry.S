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
    jae 4f
    lea call_kinds(%rip), %r11
    cmpb $KIND_FORWARD, (%r11, %rax)
    je 1f
    cmpb $KIND_MEMORY, (%r11, %rax)
    ja 3f
    jne 2f
    lock incq guest_remappings(%rip)
    jmp 1f
2:  cmpb $KIND_DESCRIPTOR, (%r11, %rax)
    jne handled_entry
    mov %gs:THREAD_PROCESS, %r11
    cmp (%r11), %edi
    jae handled_entry
    lea descriptors_watched(%rip), %r11
    mov %dil, %r11b
    cmpb $0, (%r11)
    je 1f
3:  lea call_kinds(%rip), %r11
    cmpb $KIND_CONTEXT, (%r11, %rax)
    jne handled_entry
4:  lea -SYSCALL_LENGTH(%rcx), %r11 /* Let it trap after all, if the site still can. */
    cmpb $0x0f, (%r11)
    jne handled_entry
    jmp *%r11
1:  mov %rcx, %gs:SAVED_RETURN
    mov %rax, %gs:SAVED_NUMBER

/* A forwarded call is made with the guest's own registers, stack and mask. So it waits, is
 * interrupted and restarts exactly as it would natively. */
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
    /* Off the guest's signal stack, the kernel would take that for free and write over it. */
    movb $1, %gs:LETS_SIGNALS_IN
    mov %rsp, %r11
    sub %gs:SAVED_SIGNAL_STACK, %r11
    cmp %gs:SAVED_SIGNAL_STACK_SIZE, %r11
    jb 1f
    cmpb $0, signals_need_blocking(%rip)
    je 2f
1:  lea everything(%rip), %r11
    mov %gs:THREAD_SELF, %rcx
    add $SAVED_MASK, %rcx
    set_mask %r11, %rcx
    movb $0, %gs:LETS_SIGNALS_IN
2:  movb $0, %gs:HAS_DEFERRED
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
    cmpb $0, %gs:LETS_SIGNALS_IN
    jne 1f
    mov %gs:THREAD_SELF, %rcx
    add $SAVED_MASK, %rcx
    set_mask %rcx, $0
1:  mov %gs:SAVED_RAX, %rax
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
