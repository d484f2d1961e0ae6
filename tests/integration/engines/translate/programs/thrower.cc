// A library that exceptions start in, and pass through.
#include <stdexcept>

struct Counted {
    int &count;
    ~Counted() {
        count++;
    }
};

void descend(int depth, int &destroyed, void (*at_bottom)()) {
    Counted counted{destroyed};
    if (depth)
        descend(depth - 1, destroyed, at_bottom);
    else if (at_bottom)
        at_bottom();
    else
        throw std::out_of_range("the bottom");
}
