/* Names every system call and carries out none: a filter refuses all that bear a mark. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { MARK = 0x5eed, URETPROBE = 335, UPROBE = 336, END = 512 };

int main(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[5])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MARK, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EDOM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}))
        return 1;
    for (long number = 0; number < END; number++) {
        if (number == URETPROBE || number == UPROBE) /* These two pass every filter. */
            continue;
        if (syscall(number, 0L, 0L, 0L, 0L, 0L, (long)MARK) != -1 || errno != EDOM)
            return 2;
    }
    return 0;
}
