"""What the fuzzer is aimed at. `fuzz.python.driver` says what a target is."""

import errno
import os


def is_refused(error):
    """Checks the message of an error that was due. Always False, which is `take`'s answer then."""
    said = str(error)
    assert said and said.isprintable(), f"not one plain line: {said!r}"
    assert os.strerror(errno.EROFS) not in said, f"it wrote outside the state directory: {said}"
    return False
