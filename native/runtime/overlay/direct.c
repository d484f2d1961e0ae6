/* Most paths hold no symlink and no dots, and the kernel can walk those whole: once a layer, or in
 * one layer alone if the other is known to lack the directory.
 *
 * That is believed of a layer only while the other has the directory. Any guest can make one that
 * neither has, and a name that is missing must be missing now. */
#include <linux/openat2.h>

#include "names.h"

/* Newer than most headers, and kernels: opens nothing but a regular file. */
static const uint64_t ONLY_REGULAR = 1ul << 32;

static bool lacks_openat2, lacks_only_regular;

/* Fails with ELOOP if a symlink lies on the way. */
static long open_plainly(struct real real, uint64_t flags) {
    struct open_how how = {flags, 0, RESOLVE_NO_SYMLINKS};
    long fd = lacks_openat2 ? -ENOSYS : sys(openat2, real.directory, real.path, &how, sizeof how);
    if (fd == -ENOSYS)
        lacks_openat2 = true;
    if (fd == -EINVAL && flags & ONLY_REGULAR)
        lacks_only_regular = true;
    return fd;
}

static long probe(struct real real, struct stat *status) {
    long fd = open_plainly(real, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return fd;
    long result = sys(fstat, fd, status);
    sys(close, fd);
    return result;
}

static enum presence presence_of(long result, const struct stat *status) {
    if (result == 0 && S_ISDIR(status->st_mode))
        return HAS_IT;
    return result == -ENOENT ? LACKS_IT : UNASKED;
}

/* What a layer has at the first `length` bytes of the path. */
static enum presence probe_directory(struct place *place, size_t length, enum layer layer) {
    struct stat status;
    char kept = place->path[length];
    place->path[length] = 0;
    long result = probe(layer == UPPER ? place_upper(place) : lower_real(place->path), &status);
    place->path[length] = kept;
    return presence_of(result, &status);
}

static enum presence probe_parent(struct place *place, enum layer layer) {
    return probe_directory(place, parent_length(place), layer);
}

/* The tree lacks the directory that `place` is in. A directory higher up speaks for its neighbours
 * too.
 */
static void note_top_of_gap(struct place *place) {
    enum { MAX_STEPS = 4 };
    size_t top = parent_length(place);
    for (int steps = 0; steps < MAX_STEPS; steps++) {
        size_t length = top;
        while (place->path[--length] != '/') {
        }
        if (!length || probe_directory(place, length, UPPER) != LACKS_IT)
            break;
        top = length;
    }
    recall_directory(place->path, top)->tree = LACKS_IT;
}

static struct real place_on_host(const struct place *place) {
    return place->shortcut.path ? place->shortcut : lower_real(place->path);
}

static long probe_host(struct place *place, const struct known_directory *above) {
    struct real real = place_on_host(place);
    bool is_one_name = place->shortcut.path && !real.path[name_length(real.path)];
    return (is_one_name || above->host == HAS_IT ? look : probe)(real, &place->host_status);
}

static long probe_upper(struct place *place, const struct known_directory *above) {
    if (!tree_may_have(place->path))
        return -ENOENT;
    /* Only the supervisor could have put a symlink on the way to a directory of the host's. */
    bool has_no_link = above->tree == HAS_IT ||
                       (above->tree == LACKS_IT && above->host == HAS_IT && lacks_openat2);
    long result = (has_no_link ? look : probe)(place_upper(place), &place->status);
    return result == 0 && has_no_link && above->tree != HAS_IT ? -EAGAIN : result;
}

static void note_directory(const struct place *place, enum presence tree, enum presence host) {
    struct known_directory *found = recall_directory(place->path, place->length);
    found->tree = tree;
    found->host = host;
}

/* Only where opening is harmless whatever is there: a host's FIFO or device must stay shut. */
static long open_directly(struct place *place, struct known_directory *above) {
    bool is_directory = place->open_flags & O_DIRECTORY;
    uint64_t flags = place->open_flags | (is_directory ? 0 : ONLY_REGULAR);
    if (!is_directory && (lacks_only_regular || place->ends_in_slash))
        return GO_ON;
    bool asks_tree =
        tree_may_have(place->path) && !(above->tree == LACKS_IT && above->host != LACKS_IT);
    long fd = asks_tree ? open_plainly(place_upper(place), flags) : -ENOENT;
    enum layer layer = fd == -ENOENT ? HOST : UPPER;
    if (layer == HOST)
        fd = open_plainly(place_on_host(place), flags);
    if (fd == -ENOENT && !asks_tree && tree_may_have(place->path))
        fd = probe_upper(place, above) == -ENOENT ? -ENOENT : -EAGAIN;
    if (fd < 0)
        return fd == -ENOENT || fd == -ELOOP ? fd : GO_ON;
    *(layer == HOST ? &above->host : &above->tree) = HAS_IT;
    if (is_directory && layer == HOST)
        note_directory(place, LACKS_IT, HAS_IT);
    place->layer = layer;
    place->status.st_mode = is_directory ? S_IFDIR : S_IFREG;
    place->opened = fd;
    return 0;
}

/* Sets `layer` and what goes with it. */
static long probe_layers(struct place *place, struct known_directory *above, enum lookup flags) {
    long upper = -ENOENT, host = GO_ON;
    if (above->tree == LACKS_IT && above->host != LACKS_IT)
        host = probe_host(place, above);
    if (host < 0 && host != -ENOENT)
        return GO_ON;
    if (host != 0 && (upper = probe_upper(place, above)) < 0 && upper != -ENOENT)
        return GO_ON;
    above->tree = upper == 0 ? HAS_IT : above->tree;

    bool needs_both = flags & FOR_NAME || (upper == 0 && S_ISDIR(place->status.st_mode));
    if (host == GO_ON && (upper < 0 || needs_both)) {
        if (above->visits > 1 && above->tree == HAS_IT && above->host == UNASKED)
            above->host = probe_parent(place, HOST);
        bool is_trees_alone = above->tree == HAS_IT && above->host == LACKS_IT;
        host = is_trees_alone && needs_both ? -ENOENT : probe_host(place, above);
        if (host < 0 && host != -ENOENT)
            return GO_ON;
    }
    above->host = host == 0 ? HAS_IT : above->host;

    place->on_host = host == 0;
    place->layer = upper == 0 ? UPPER : host == 0 ? HOST : NOWHERE;
    if (place->layer == NOWHERE && flags & FOR_NAME && above->tree != HAS_IT)
        above->tree = probe_parent(place, UPPER);
    place->parent_upper = above->tree == HAS_IT;
    if (place->layer == HOST)
        place->status = place->host_status;
    if (place->layer != NOWHERE && S_ISDIR(place->status.st_mode))
        note_directory(place, presence_of(upper, &place->status),
                       presence_of(host, &place->host_status));
    return 0;
}

long find_directly(struct place *place, int directory, const char *path, enum lookup flags) {
    size_t start = place->length;
    for (size_t length; *path; path += length + (path[length] == '/')) {
        length = name_length(path);
        int dots = length ? count_dots(path, length) : 1;
        const char *next = path + length;
        while (*next == '/')
            next++;
        if (dots == 2 || (dots && length && !*next) || (!dots && append(place, path, length) < 0))
            return GO_ON;
        place->ends_in_slash = path[length] == '/';
    }
    place->zone = zone_of(place->path, place->length);
    if (place->zone != ZONE_COW && place->zone != ZONE_READ_ONLY)
        return GO_ON;
    if (directory != NO_DIRECTORY && trusts_descriptors() && start < place->length &&
        !is_pinned(place->path, start) && !is_pinned(place->path, place->length))
        place->shortcut = (struct real){directory, place->path + start + (start > 1)};

    struct known_directory *above = recall_directory(place->path, parent_length(place));
    if (++above->visits == 2 && above->tree == UNASKED &&
        (above->tree = probe_parent(place, UPPER)) == LACKS_IT)
        note_top_of_gap(place);
    long result = flags & OPEN_IF_PLAIN ? open_directly(place, above) : GO_ON;
    if (result != GO_ON)
        return result == -ELOOP ? GO_ON : result;
    if (probe_layers(place, above, flags) == GO_ON)
        return GO_ON;
    if (place->layer == NOWHERE)
        return !(flags & FOR_NAME) ? -ENOENT : place->parent_upper ? 0 : GO_ON;
    bool is_link = S_ISLNK(place->status.st_mode);
    if (is_link && (flags & FOLLOW || (place->layer == UPPER && is_marked_deleted(place))))
        return GO_ON;
    return place->ends_in_slash && !S_ISDIR(place->status.st_mode) ? GO_ON : 0;
}
