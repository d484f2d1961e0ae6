/* One end of a channel to the supervisor. See wire.h for what travels on it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "wire.h"

/* A request as received. */
struct received_request {
    struct request request;
    struct program *program; /* mapped, with its pointers in place */
    size_t size;
    int passed; /* how many descriptors lie at request.base */
    int error;  /* an errno if the request could not be taken whole */
};

/* Waits for a request. False when the supervisor has gone. */
bool channel_receive(int channel, struct received_request *received);

/* Unmaps the program and closes the descriptors that came with it. */
void channel_release(struct received_request *received);

/* Sends a report, with descriptor `fd` unless that is negative. 0, or -1 with errno. */
int channel_report(int channel, struct report report, int fd);
