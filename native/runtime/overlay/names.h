/* What the two ways of looking a path up share: lookup.c walks it, and direct.c tries not to. */
#pragma once

#include "place.h"

enum { GO_ON = 1 };

static inline void cut(struct place *place, size_t length) {
    place->length = length;
    place->path[length] = 0;
}

static inline long append(struct place *place, const char *name, size_t length) {
    if (length > NAME_MAX || place->length + length + 1 >= PATH_MAX - PREFIX_LENGTH)
        return -ENAMETOOLONG;
    if (place->length > 1)
        place->path[place->length++] = '/';
    memcpy(place->path + place->length, name, length);
    cut(place, place->length + length);
    return 0;
}

static inline size_t name_length(const char *text) {
    size_t length = 0;
    while (text[length] && text[length] != '/')
        length++;
    return length;
}

static inline int count_dots(const char *name, size_t length) {
    return length <= 2 && name[0] == '.' && name[length - 1] == '.' ? length : 0;
}

static inline bool is_marked_deleted(struct place *place) {
    struct real upper = place_upper(place);
    return S_ISLNK(place->status.st_mode) &&
           (size_t)place->status.st_size == strlen(terms->whiteout) &&
           is_whiteout(upper.directory, upper.path);
}

static inline long look(struct real real, struct stat *status) {
    return sys(newfstatat, real.directory, real.path, status, AT_SYMLINK_NOFOLLOW);
}

/* Looks up `path` below the directory at `place`, or returns GO_ON. `folder` is open on that, on
 * the host, unless it is NO_DIRECTORY. */
enum { NO_DIRECTORY = -1 };
long find_directly(struct place *place, int directory, const char *path, enum lookup flags);
