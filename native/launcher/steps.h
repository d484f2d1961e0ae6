/* Carries out a program. The first step that fails ends it. */
#pragma once

#include "channel.h"

/* Returns the report to send: REPORT_DONE or REPORT_FAILED. */
struct report steps_run(int channel, const struct received_request *received);
