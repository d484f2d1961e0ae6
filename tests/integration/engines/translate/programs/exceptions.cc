// The unwinder finds the program's own return addresses on the stack.
#include <stdexcept>

#include "cases.h"

void descend(int depth, int &destroyed, void (*at_bottom)());

template <typename Thrown> static void check_caught(void (*at_bottom)()) {
    for (int depth = 0; depth < 40; depth++) {
        int destroyed = 0;
        try {
            descend(depth, destroyed, at_bottom);
            CHECK(!"an exception");
        } catch (const Thrown &) {
            CHECK(destroyed == depth + 1);
        }
    }
}

CASE(out_of_a_library) {
    check_caught<std::logic_error>(nullptr);
}

CASE(through_a_library) {
    check_caught<int>([] { throw 1; });
}

CASE(thrown_again) {
    check_caught<std::out_of_range>([] {
        int destroyed = 0;
        try {
            descend(3, destroyed, nullptr);
        } catch (...) {
            throw;
        }
    });
}

CASE(out_of_a_fault_handler) {
    static int *volatile nowhere;
    on(SIGSEGV, [](int, siginfo_t *, void *) { throw 1.0; }, SA_NODEFER);
    check_caught<double>([] { *nowhere = 1; });
}
