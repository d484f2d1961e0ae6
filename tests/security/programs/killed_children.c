/* Children that share their parent's memory die of a timer, wherever in the runtime they are. */
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    for (int round = 1; round <= 100; round++) {
        pid_t child = vfork();
        if (child == 0) {
            setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 7 * round}}, NULL);
            for (;;)
                munmap((void *)0x10000, 4096);
        }
        int status;
        if (waitpid(child, &status, 0) != child || WTERMSIG(status) != SIGALRM)
            return 1;
    }
    puts("ok");
}
