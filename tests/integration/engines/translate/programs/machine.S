/* See machine.h. */
#include <sys/syscall.h>

#define GENERAL r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx
#define SIXTEEN 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define FLAGS 120
#define RED_ZONE 128
#define VECTORS 256
#define LABEL(name) .globl name; name:

    .bss
LABEL(before) .zero 768
LABEL(after) .zero 768
target: .zero 8

    .text
LABEL(exercise)
    .irp name, rbx, rbp, r12, r13, r14, r15
    push %\name
    .endr
    mov %rdi, target(%rip)
    .irp i, SIXTEEN
    vmovdqu before + VECTORS + 32 * \i(%rip), %ymm\i
    mov before + RED_ZONE + 8 * \i(%rip), %rax
    mov %rax, 8 * \i - 128(%rsp)
    .endr
    push before + FLAGS(%rip)
    popf
    .set offset, 0
    .irp name, GENERAL
    mov before + offset(%rip), %\name
    .set offset, offset + 8
    .endr
    call *target(%rip)
    .set offset, 0
    .irp name, GENERAL
    mov %\name, after + offset(%rip)
    .set offset, offset + 8
    .endr
    pushf
    pop after + FLAGS(%rip)
    cld
    .irp i, SIXTEEN
    vmovdqu %ymm\i, after + VECTORS + 32 * \i(%rip)
    mov 8 * \i - 128(%rsp), %rax
    mov %rax, after + RED_ZONE + 8 * \i(%rip)
    .endr
    vzeroupper
    .irp name, r15, r14, r13, r12, rbp, rbx
    pop %\name
    .endr
    ret

/* A snippet that uses the stack first steps over the red zone. */
.macro descend
    lea -128(%rsp), %rsp
.endm

.macro finish
    lea 128(%rsp), %rsp
    ret
.endm

    .section .rodata
    .balign 4096
LABEL(snippets)

/* These change nothing. `snippet_data` holds the addresses of `leaf` and `hop`. */
LABEL(leaf)
    ret
LABEL(hop)
    jmp leaf
drops_two:
    ret $16
drops_much:
    ret $0x8008

LABEL(branches)
    .irp condition, o, no, b, ae, e, ne, be, a, s, ns, p, np, l, ge, le, g
    j\condition 1f
    nop
1:  {disp32} j\condition 1f
    nop
1:
    .endr
    jrcxz 1f
1:  jmp *data + 8(%rip)

LABEL(calls)
    descend
    .rept 8
    call leaf
    call *data(%rip)
    call *data + 8(%rip)
    push data(%rip)
    notrack call *(%rsp)
    push %rax
    call drops_two
    lea -0x8008(%rsp), %rsp
    call drops_much
    call 1f
1:  lea 8(%rsp), %rsp
    call 1f
    jmp 2f
1:  bnd jmp 1f
1:  rep ret
2:  mov %rsi, data + 16(%rip)
    mov data + 16(%rip), %rsi
    .endr
    finish
LABEL(calls_end)

LABEL(through_registers)
    descend
    .irp name, GENERAL
    push %\name
    lea 1f(%rip), %\name
    jmp *%\name
    ud2
1:  lea hop(%rip), %\name
    call *%\name
    lea data(%rip), %\name
    call *8(%\name)
    mov $1, %\name
    push %rax
    push data(%rip)
    push %rax
    call *(%rsp, %\name, 8)
    lea 24(%rsp), %rsp
    lea 1f(%rip), %\name
    push %\name
    ret
1:  pop %\name
    .endr
    finish

LABEL(system_calls)
    descend
    .irp number, SYS_getppid, SYS_gettid, 1000
    push %rax
    push %rcx
    push %r11
    mov $\number, %eax
    syscall
    pop %r11
    pop %rcx
    pop %rax
    .endr
    finish

/* Each of these hides in an instruction that is run as well. */
LABEL(overlapping)
    descend
    push %rax
1:  movabs $0xc3909090909090c3, %rax
    call 1b + 2
    call 1b + 4
    jmp . + 3
    .byte 0xe8
    pop %rax
    finish

/* The snippets from here on do change something. */
LABEL(bare_system_call)
    syscall
LABEL(bare_system_call_end)
    ret

/* Each counts its rounds in RAX. */
.macro counting name, instruction:vararg
LABEL(\name)
1:  lea 1(%rax), %rax
    \instruction 1b
    ret
.endm
    counting with_loop, loop
    counting with_loope, loope
    counting with_loopne, loopne
    counting with_short_loop, addr32 loop

.macro asking name, instruction
LABEL(\name)
    mov $1, %eax
    \instruction 1f
    mov $0, %eax
1:  ret
.endm
    asking with_jrcxz, jrcxz
    asking with_jecxz, jecxz

/* Each raises a signal at NAME_at, after code whose translation has another length. */
.macro faulting name, instruction:vararg
LABEL(\name)
    mov %rdi, data + 16(%rip)
    nop
LABEL(\name\()_at)
    \instruction
LABEL(\name\()_next)
    ret
.endm
    faulting undefined, ud2
    faulting invalid, .byte 0x06
    faulting breakpoint, int3
    faulting privileged, hlt
    faulting interrupt, int $0x21
    faulting division, divq data + 24(%rip)
    faulting load, mov (%rbx), %rcx
    faulting relative_load, mov data + 4096(%rip), %rcx
    faulting relative_load_of_rsi, add data + 4096(%rip), %rsi
    faulting relative_load_of_both, andn data + 4096(%rip), %rsi, %rdi
    faulting relative_store, movl $1, data + 4096(%rip)
    faulting jump_through, jmp *(%rbx)
    faulting call_through, call *(%rbx)
    faulting relative_jump_through, jmp *data + 4096(%rip)
    faulting relative_call_through, call *data + 4096(%rip)

/* These fault at the stack, which is in RBX meanwhile. */
.macro stackless name, instruction:vararg
LABEL(\name)
    xchg %rbx, %rsp
LABEL(\name\()_at)
    \instruction
LABEL(\name\()_next)
    xchg %rbx, %rsp
    ret
.endm
    stackless stackless_call, call leaf
    stackless stackless_indirect_call, call *data(%rip)
    stackless stackless_return, ret
    stackless stackless_dropping_return, ret $8

/* One instruction twice: with its operand relative to RIP, and with it at R15. */
.macro pair left, right
1:  \left data(%rip) \right
    ret
2:  \left (%r15) \right
    ret
    .pushsection .data
    .long 1b - snippets, 2b - snippets
    .popsection
.endm

    .pushsection .data
LABEL(pairs)
    .popsection
    .irp name, rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r13, r14
    pair lea, ", %\name"
    pair adc, ", %\name"
    pair "xchg %\name,"
    pair "imul $0x12345,", ", %\name"
    pair "rorx $7,", ", %\name"
    .irp other, rbp, rsi, rdi, r14
    pair andn, ", %\other, %\name"
    pair mulx, ", %\other, %\name"
    .endr
    .endr
    pair "mov %sil,"
    pair "movb $1,"
    pair "movw $0x1234,"
    pair "movq $-2,"
    pair "lock addl $0x12345678,"
    pair "testb $0x55,"
    pair notq
    pair blsr, ", %rsi"
    pair "lock cmpxchg %rsi,"
    pair "lock cmpxchg16b"
    pair ".byte 0x2e, 0x2e, 0x2e, 0x2e; movq $-2,"
    pair "pshufd $0x1b,", ", %xmm6"
    pair "pcmpistri $0,", ", %xmm14"
    pair "pextrd $1, %xmm7,"
    pair "vmovdqa %ymm6,"
    pair vpaddd, ", %ymm6, %ymm7"
    pair "{vex3} vpaddd", ", %ymm7, %ymm6"
    pair "vpblendvb %ymm5,", ", %ymm6, %ymm15"
    pair "vpermq $0x1b,", ", %ymm7"
    pair "vpinsrq $1,", ", %xmm6, %xmm7"
    pair stmxcsr
    /* A relative operand ignores the bits that extend a base or an index. */
    .irp rex, 0x49, 0x4a, 0x4b
1:  .byte \rex, 0x8b, 0x05
    .long data - . - 4
    ret
2:  mov (%r15), %rax
    ret
    .pushsection .data
    .long 1b - snippets, 2b - snippets
    .popsection
    .endr
    .pushsection .data
LABEL(pairs_end)
    .popsection

    .balign 4096
data:
LABEL(snippet_data)

    .section .note.GNU-stack, "", @progbits
