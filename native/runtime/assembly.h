/* For the .S files. */
#pragma once

#include "call.h"
#include "numbers.h"

/* clang-format off */
#define LABEL(name) .globl name; .hidden name; name:
