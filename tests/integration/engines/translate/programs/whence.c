/* Linked into a program, says on stderr whether its translations came from the shelf. */
#include <stdio.h>
#include <string.h>

__attribute__((constructor)) static void say_whence(void) {
    const char *whence = "anew\n";
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[512]; fgets(line, sizeof line, maps);)
        if (strstr(line, " rwxp ") && strstr(line, "/memfd:chimera"))
            whence = "shelved\n";
    fclose(maps);
    fputs(whence, stderr);
}
