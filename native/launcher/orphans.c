#include "orphans.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t parent_of(pid_t pid) {
    char path[64], line[512];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    line[fread(line, 1, sizeof line - 1, file)] = 0;
    fclose(file);
    const char *after_name = strrchr(line, ')'); /* then come the state and the parent */
    return after_name && strlen(after_name) > 4 ? atoi(after_name + 4) : 0;
}

/* A child's pid cannot be used again before it is reaped here, so this hits nobody else. */
static int kill_child(pid_t pid) {
    return kill(pid, SIGKILL) == 0 ? 1 : -1;
}

static int kill_children_by_search(void) {
    int killed = 0;
    DIR *processes = opendir("/proc");
    if (!processes)
        return -1;
    for (struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = atoi(entry->d_name);
        if (pid > 0 && parent_of(pid) == getpid())
            killed += kill_child(pid);
    }
    closedir(processes);
    return killed;
}

/* Not every kernel has this list. Under hidepid, only it shows a child that is not dumpable. */
static int kill_children(void) {
    FILE *list = fopen("/proc/thread-self/children", "re");
    if (!list)
        return kill_children_by_search();
    int killed = 0;
    char *word = NULL;
    for (size_t capacity = 0; getdelim(&word, &capacity, ' ', list) > 0;)
        if (atoi(word) > 0)
            killed += kill_child(atoi(word));
    free(word);
    fclose(list);
    return killed;
}

void orphans_end(void) {
    pid_t ended;
    while ((ended = waitpid(-1, NULL, WNOHANG | __WALL)) >= 0) {
        int killed = ended ? 0 : kill_children();
        if (killed < 0)
            return;
        if (killed > 0)
            waitpid(-1, NULL, __WALL);
    }
}
