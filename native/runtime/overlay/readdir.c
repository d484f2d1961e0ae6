/* Directory listings, merged from both layers.
 *
 * A listing is read whole when the guest starts on it. The descriptor's own offset counts the
 * entries that were handed out, so lseek, dup and fork need no emulation. A listing that does not
 * fit one call is kept until its end is reached; if it has been lost, it is read again. */
#include <dirent.h>

#include "../handlers.h"
#include "overlay.h"

enum { AT_END = 0x7fffffff, CACHED_LISTINGS = 32, CHUNK = 32768 };

static struct listing {
    struct arena entries;
    int fd;
    ino_t inode;
    uint64_t age;
    size_t index, position; /* where the last call stopped */
} listings[CACHED_LISTINGS];
static uint64_t clock_hand;
static int listings_lock;

void listings_after_fork(void) {
    if (listings_lock)
        memset(listings, 0, sizeof listings);
    listings_lock = 0;
}

void listings_after_child(const struct thread *child) {
    if (lock_inherit(&listings_lock, child))
        listings_after_fork();
}

static struct dirent64 *entry_at(const struct arena *arena, size_t position) {
    return (struct dirent64 *)(arena->start + position);
}

#define EACH_ENTRY(entry, arena, from, to)                                                         \
    for (struct dirent64 *entry = entry_at(arena, from); entry < entry_at(arena, to);              \
         entry = (struct dirent64 *)((char *)entry + entry->d_reclen))

/* An entry that is not to be shown keeps its place, with inode 0. */
static long read_entries(struct arena *arena, int fd, bool is_upper) {
    size_t start = arena->used;
    long size = 1;
    while (size > 0) {
        void *chunk = arena_extend(arena, CHUNK);
        size = chunk ? sys(getdents64, fd, chunk, CHUNK) : -ENOMEM;
        arena->used -= chunk ? CHUNK - (size > 0 ? size : 0) : 0;
    }
    EACH_ENTRY(entry, arena, start, is_upper ? arena->used : start) {
        struct stat status = {.st_dev = config->tree_device, .st_ino = entry->d_ino, .st_nlink = 1};
        identity_restore(&status);
        bool may_be_link = entry->d_type == DT_LNK || entry->d_type == DT_UNKNOWN;
        entry->d_ino = may_be_link && is_whiteout(fd, entry->d_name) ? 0 : status.st_ino;
    }
    return size;
}

static long read_layer(struct arena *arena, struct real_path real, bool is_upper) {
    long fd = sys(openat, real.dirfd, real.path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd == -EACCES &&
        real.dirfd == AT_FDCWD) /* above a hidden path, where Landlock grants nothing */
        fd = broker_ask((struct request){ASK_OPEN, real.path, .numbers = {O_DIRECTORY}});
    if (fd < 0)
        return fd;
    long result = read_entries(arena, fd, is_upper);
    sys(close, fd);
    return result;
}

static uint32_t *slot_for(uint32_t *table, size_t slots, const struct arena *arena,
                          const char *name) {
    uint32_t hash = 2166136261u;
    for (const char *byte = name; *byte; byte++)
        hash = (hash ^ *byte) * 16777619u;
    while (table[hash % slots] && strcmp(entry_at(arena, table[hash % slots] - 1)->d_name, name))
        hash++;
    return &table[hash % slots];
}

/* The upper entries end at `middle`. Hides the host's of the same name. */
static long shadow(struct arena *arena, size_t middle) {
    size_t end = arena->used, slots = middle / 8 + 1;
    uint32_t *table = arena_extend(arena, slots * sizeof *table);
    if (!table)
        return -ENOMEM;
    memset(table, 0, slots * sizeof *table);
    EACH_ENTRY(entry, arena, 0, middle)
    *slot_for(table, slots, arena, entry->d_name) = (char *)entry - arena->start + 1;
    EACH_ENTRY(entry, arena, middle, end) {
        uint32_t found = *slot_for(table, slots, arena, entry->d_name);
        struct dirent64 *upper = found ? entry_at(arena, found - 1) : NULL;
        bool shows_both = upper && upper->d_ino && entry->d_ino;
        if (shows_both && upper->d_type == DT_DIR && entry->d_type == DT_DIR)
            upper->d_ino = entry->d_ino;
        entry->d_ino = upper ? 0 : entry->d_ino;
    }
    arena->used = end;
    return 0;
}

static void apply_rules(struct arena *arena, size_t middle, const struct dentry *dentry) {
    char path[PATH_MAX + NAME_MAX + 2];
    char *name = put_text(put_text(path, dentry->length > 1 ? dentry->path : ""), "/");
    EACH_ENTRY(entry, arena, 0, arena->used) {
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
            continue;
        enum zone zone = zone_of(path, put_text(name, entry->d_name) - path);
        bool is_hosts = (char *)entry >= arena->start + middle;
        if (zone == ZONE_ABSENT || (is_hosts && is_masked(zone)))
            entry->d_ino = 0;
        else if (zone == ZONE_CLOSED_FILE)
            entry->d_type = DT_SOCK;
    }
}

static long read_listing(struct arena *arena, struct dentry *dentry) {
    arena->used = 0;
    long result = dentry->layer == UPPER ? read_layer(arena, dentry_upper(dentry), true) : 0;
    size_t middle = arena->used;
    if (result == 0 && dentry->on_host && S_ISDIR(dentry->host_status.st_mode))
        result = read_layer(arena, lower_real(dentry->path), false);
    if (result < 0)
        return result;
    if (zone_varies_in(dentry->path, dentry->length))
        apply_rules(arena, middle, dentry);
    return middle && middle < arena->used ? shadow(arena, middle) : 0;
}

/* The old call has the type in the last byte, and the name one byte earlier. */
static void narrow(struct dirent64 *entry) {
    char type = entry->d_type;
    put_text(entry->d_name - 1, entry->d_name);
    ((char *)entry)[entry->d_reclen - 1] = type;
}

/* Hands out entries from `listing->position` on, and moves that along. */
static long copy_entries(struct listing *listing, size_t skip, long out, unsigned capacity,
                         bool wide) {
    _Alignas(8) char buffer[CHUNK];
    size_t size = 0;
    capacity = capacity < sizeof buffer ? capacity : sizeof buffer;
    EACH_ENTRY(entry, &listing->entries, listing->position, listing->entries.used) {
        if (listing->index >= skip && entry->d_ino) {
            if (size + entry->d_reclen > capacity)
                return size ? guest_write(out, buffer, size) ?: (long)size : -EINVAL;
            struct dirent64 *copy = memcpy(buffer + size, entry, entry->d_reclen);
            copy->d_off = listing->index + 1;
            size += entry->d_reclen;
            if (!wide)
                narrow(copy);
        }
        listing->index++;
        listing->position += entry->d_reclen;
    }
    return guest_write(out, buffer, size) ?: (long)size;
}

/* Takes the listing of `wanted`'s descriptor out of the cache, if it is there. */
static void take_cached(struct listing *wanted) {
    lock(&listings_lock);
    for (struct listing *each = listings; each < listings + CACHED_LISTINGS; each++) {
        if (each->entries.start && each->fd == wanted->fd && each->inode == wanted->inode) {
            *wanted = *each;
            *each = (struct listing){0};
            break;
        }
    }
    unlock(&listings_lock);
}

static void cache_listing(struct listing *listing) {
    lock(&listings_lock);
    struct listing *oldest = listings;
    for (struct listing *each = listings; each < listings + CACHED_LISTINGS; each++)
        oldest = each->age < oldest->age ? each : oldest;
    struct listing dropped = *oldest;
    listing->age = ++clock_hand;
    *oldest = *listing;
    unlock(&listings_lock);
    arena_release(&dropped.entries);
}

/* Whether a descriptor's own directory holds all that is to be listed. */
static bool is_only_layer(const char *path, bool in_workspace) {
    size_t length = strlen(path);
    const struct cached_directory *known = dcache_directory(path, length);
    return !in_workspace && trusts_descriptors() && known->tree == DIR_ABSENT &&
           known->host == DIR_PRESENT && !zone_varies_in(path, length);
}

static long list_layers(int fd, ino_t inode, const char *path, bool in_workspace, long out,
                        unsigned capacity, bool wide) {
    long offset = sys(lseek, fd, 0, SEEK_CUR), result = 0;
    if (offset < 0 || offset == AT_END)
        return offset < 0 ? offset : 0;
    struct arena *spare = &this_thread()->arena;
    struct listing listing = {.fd = fd, .inode = inode};
    take_cached(&listing);
    if (offset == 0 || !listing.entries.start) {
        arena_release(&listing.entries);
        listing.entries = *spare;
        *spare = (struct arena){0};
        listing.index = listing.position = listing.entries.used = 0;
        struct dentry dentry;
        if (offset == 0 && is_only_layer(path, in_workspace))
            result = read_entries(&listing.entries, fd, false);
        else if ((result = path_lookup(&dentry, AT_FDCWD, path, 0)) == 0)
            result = read_listing(&listing.entries, &dentry);
    } else if (listing.index > (size_t)offset) {
        listing.index = listing.position = 0;
    }
    if (result == 0)
        result = copy_entries(&listing, offset, out, capacity, wide);
    bool more = result >= 0 && listing.position < listing.entries.used;
    sys(lseek, fd, result < 0 ? offset : more ? (long)listing.index : AT_END, SEEK_SET);
    if (more) {
        cache_listing(&listing);
    } else {
        arena_release(spare);
        *spare = listing.entries;
    }
    return result;
}

static long list_descriptors(int fd, long out, unsigned capacity) {
    _Alignas(8) char buffer[CHUNK];
    for (;;) {
        long size = sys(getdents64, fd, buffer, capacity < CHUNK ? capacity : CHUNK), shown = 0;
        for (long position = 0; position < size;) {
            struct dirent64 *entry = (struct dirent64 *)(buffer + position);
            const char *name = entry->d_name;
            unsigned short length = entry->d_reclen;
            if (*name == '.' || !is_own(take_number(&name, 10))) {
                memmove(buffer + shown, entry, length);
                shown += length;
            }
            position += length;
        }
        if (size <= 0 || shown)
            return size <= 0 ? size : guest_write(out, buffer, shown) ?: shown;
    }
}

long on_getdents(int fd, long out, unsigned capacity, bool wide) {
    char path[PATH_MAX];
    bool in_workspace;
    struct stat status;
    if (is_own(fd))
        return -EBADF;
    if (sys(fstat, fd, &status) < 0 || !S_ISDIR(status.st_mode) ||
        dirfd_path(fd, path, &in_workspace) < 0)
        return FORWARD;
    size_t length = strlen(path);
    if (is_layered(zone_of(path, length)))
        return list_layers(fd, status.st_ino, path, in_workspace, out, capacity, wide);
    bool of_descriptors = after(path, "/proc/") && !strcmp(path + length - 3, "/fd");
    return of_descriptors && wide ? list_descriptors(fd, out, capacity) : FORWARD;
}
