"""Where a sparse file has data, so that nothing need read its holes."""

import errno
import os
from collections.abc import Iterator


def extents(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and length of each stretch of a file that is no hole."""
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        yield start, end - start


def bridged(stretches: list[tuple[int, int]], limit: int) -> list[tuple[int, int]]:
    """At most `limit` stretches that cover these, with the smallest holes between them filled."""
    if len(stretches) <= limit:
        return stretches
    ends = [start + length for start, length in stretches]
    by_hole_before = sorted(range(1, len(ends)), key=lambda n: ends[n - 1] - stretches[n][0])
    firsts = [0, *sorted(by_hole_before[: limit - 1])]
    return [
        (stretches[first][0], ends[following - 1] - stretches[first][0])
        for first, following in zip(firsts, [*firsts[1:], len(ends)], strict=True)
    ]
