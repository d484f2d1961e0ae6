/* Prints the number of each library that is named. One after a "-" is unloaded again. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        int unloads = argv[i][0] == '-';
        void *library = dlopen(argv[i] + unloads, RTLD_NOW);
        printf("%d", ((int (*)(void))dlsym(library, "number"))());
        if (unloads)
            dlclose(library);
    }
    puts("");
}
