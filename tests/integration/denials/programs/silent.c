/* Makes no system call but its exit. */
#include <unistd.h>

void _start(void) {
    _exit(7);
}
