/* Asks the supervisor for what is rare, or what the isolation allows only to it. */
#pragma once

#include "thread.h"
#include "wire.h"

extern const struct config *config;
extern struct shared *shared;

struct request {
    enum ask ask;
    const char *path;
    const void *other;
    size_t other_length; /* or 0 if `other` is a string */
    int64_t numbers[4];
    const int *fd;
    void *reply; /* room for what follows the result */
    size_t reply_length;
};

/* Waits for the answer. A descriptor that comes with it is the result, and is close-on-exec. */
long broker_ask(struct request request);
/* Waits only while the supervisor is far behind. */
long broker_tell(struct request request);
