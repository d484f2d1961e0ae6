/* What the supervisor and the launcher say to each other.
 *
 * The launcher holds no policy. It is sent programs, which are lists of system calls with their
 * arguments, and carries them out at moments when Python cannot run. The other side of this file is
 * chimera/engines/launcher/wire.py; a test keeps the two equal. */
#pragma once

#include <stdint.h>

/* Descriptors that the launcher starts with: one SOCK_SEQPACKET channel for each process. */
enum { KEEPER_CHANNEL = 3, INIT_CHANNEL = 4 };

enum { MAX_PASSED = 64, MAX_COMMANDS = 1024 };

/* The signal by which an init that is not pid 1 learns that the keeper has died. */
enum { KEEPER_GONE = 63 };

enum request_kind {
    REQUEST_RUN = 1,   /* carry out the program in this process */
    REQUEST_FORK = 2,  /* keeper only: carry it out, then start init */
    REQUEST_SPAWN = 3, /* init only: carry it out in a child, in a process group of its own */
};

enum spawn_flag {
    SPAWN_RELAY = 1,    /* pass on the terminal's signals that reach the caller's process group */
    SPAWN_SENTINEL = 2, /* report the terminal's signals that reach the command's process group */
    SPAWN_SESSION = 4,  /* the command leads a session of its own, with no terminal */
    SPAWN_TERMINAL = 8, /* it runs in a new session, whose terminal is the descriptor at `base` */
};

/* Comes with a memfd that holds the program, then the descriptors that the program works on. The
 * program finds those at base, base + 1 and so on. */
struct request {
    uint32_t kind, id, flags, base;
};

enum op {
    OP_CALL = 0,       /* the system call `number` */
    OP_USERNS = 1,     /* make a user namespace with the maps args[0] and args[1]; a descriptor */
    OP_SEND = 2,       /* send descriptor args[0] to the supervisor */
    OP_FOREGROUND = 3, /* put this process group in the foreground of terminal args[0] */
    OP_EXEC = 4,       /* argv, the environment, and the program's descriptor or 0 to search PATH */
    OP_PAIR = 5,       /* socketpair: one end is the result, the other gets the number args[3] */
};

enum { TOLERATE_ANY = -1 };

struct step {
    int64_t op, number;
    int64_t into;     /* unless negative, the result is a descriptor: move it to this number */
    int64_t tolerate; /* an errno that is no failure, or TOLERATE_ANY, or 0 */
    uint64_t args[6];
};

/* A program starts with this. All positions are byte offsets from its start. Each relocation is the
 * position of a word that holds a position and is to become a pointer. */
struct program {
    uint64_t steps, step_count, relocations, relocation_count;
};

enum report_kind {
    REPORT_DONE = 1,       /* value: the last step's result, or its negated errno if tolerated */
    REPORT_FAILED = 2,     /* step: its index, or -1 for the request itself; value: errno */
    REPORT_DESCRIPTOR = 3, /* from OP_SEND; step: its index */
    REPORT_STARTED = 4,    /* sent by the command itself, so the credentials carry its pid */
    REPORT_STATUS = 5,     /* value: the wait status of a command that ended or stopped */
    REPORT_HEARD = 6,      /* value: a signal from the terminal, seen by the sentinel */
    REPORT_ENDED = 7,      /* from the keeper: no process of the sandbox is left */
};

struct report {
    uint32_t kind, id;
    int32_t step, value;
};
