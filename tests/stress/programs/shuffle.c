// shuffle SEED MOVES: processes race to move the files and directories below the working directory.
// No move replaces anything, so every file is still there once, wherever this is stopped.

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RACERS = 3, DEEPEST = 5, ROOM = 1024 };

// Goes down at random from the working directory. Returns whether it ended at a directory.
static int pick(char *path, int only_directories) {
    strcpy(path, ".");
    for (int depth = 0; depth < DEEPEST; depth++) {
        DIR *directory = opendir(path);
        if (!directory)
            return 1;
        char name[256] = "";
        int seen = 0, is_directory = 1;
        for (struct dirent *entry; (entry = readdir(directory));) {
            int fits = entry->d_name[0] != '.' && (!only_directories || entry->d_type == DT_DIR);
            if (fits && rand() % ++seen == 0) {
                strcpy(name, entry->d_name);
                is_directory = entry->d_type == DT_DIR;
            }
        }
        closedir(directory);
        if (!seen)
            return 1;
        strcat(strcat(path, "/"), name);
        if (!is_directory || rand() % 4 == 0)
            return is_directory;
    }
    return 1;
}

static int race(int moves) {
    while (moves--) {
        char old[ROOM], new[ROOM];
        int exchanges = rand() % 6 == 0;
        pick(old, 0);
        pick(new, !exchanges);
        if (!exchanges)
            sprintf(strchr(rand() % 4 ? new : strcpy(new, "."), 0), "/n%d", rand() % 8);
        if (!strcmp(old, ".") || !strcmp(new, "."))
            continue;
        int flag = exchanges ? RENAME_EXCHANGE : RENAME_NOREPLACE;
        if (renameat2(AT_FDCWD, old, AT_FDCWD, new, flag) == 0)
            continue;
        if (errno != ENOENT && errno != EEXIST && errno != EINVAL && errno != ENOTDIR) {
            fprintf(stderr, "shuffle: %s to %s, flag %d: %m\n", old, new, flag);
            return 1;
        }
    }
    return 0;
}

int main(int count, char **words) {
    if (count != 3)
        return 2;
    for (int racer = 0; racer < RACERS; racer++) {
        srand(atoi(words[1]) * RACERS + racer);
        if (fork() == 0)
            return race(atoi(words[2]));
    }
    int status, sound = 0;
    while (wait(&status) > 0)
        sound += status == 0;
    if (sound != RACERS)
        return 1;
    puts("shuffle ok");
}
