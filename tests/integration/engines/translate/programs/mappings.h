/* Finds the runtime's mappings, for a program that is linked statically. */
#pragma once

#include "cases.h"

static struct mapping {
    uint8_t *start, *end;
    char modes[5], name[256];
    int key;
} mappings[128];
static int mapping_count;

static inline void read_mappings(void) {
    FILE *file = fopen("/proc/self/smaps", "r");
    CHECK(file);
    mapping_count = 0;
    for (char line[512]; fgets(line, sizeof line, file);) {
        struct mapping found = {0};
        if (sscanf(line, "%p-%p %4s %*s %*s %*s %255[^\n]", &found.start, &found.end, found.modes,
                   found.name) >= 3)
            mappings[mapping_count++] = found;
        else
            sscanf(line, "ProtectionKey: %d", &mappings[mapping_count - 1].key);
        CHECK(mapping_count < COUNT(mappings));
    }
    fclose(file);
}

static inline bool is_runtimes(const struct mapping *mapping) {
    return mapping->key || strstr(mapping->name, "/chimera-translate") ||
           strstr(mapping->name, "/memfd:chimera") || !strcmp(mapping->modes, "rwxp");
}

/* Tries something on the last page of each, or of each that has this mode. */
static inline void each_of_the_runtimes(char mode, void (*attempt)(uint8_t *page)) {
    int tried = 0;
    read_mappings();
    for (struct mapping *each = mappings; each < mappings + mapping_count; each++) {
        if (!is_runtimes(each) || !strchr(each->modes, mode))
            continue;
        NOTE("%p %s %.200s", each->start, each->modes, each->name);
        attempt(each->end - PAGE);
        tried++;
    }
    CHECK(tried >= 2);
}

static sigjmp_buf way_back;
static siginfo_t fault;

static inline void leave_fault(int number, siginfo_t *info, void *context) {
    fault = *info;
    siglongjmp(way_back, 1);
}
