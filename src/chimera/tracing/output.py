"""Where a trace goes."""

import os
import select
import signal


class TraceOutput:
    """Writes at once, so that a trace is whole up to a crash. A failure leaves the guest alone."""

    def __init__(self, fd: int) -> None:
        self._fd, self._is_terminal = fd, os.isatty(fd)
        self.error: OSError | None = None
        """What stopped the writing."""

    def write(self, lines: str) -> None:
        if self._is_terminal:  # The guest has the foreground, which matters under `stty tostop`.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        data = lines.encode()
        while data and not self.error:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:  # A guest that shares the stream has set O_NONBLOCK.
                waiting = select.poll()
                waiting.register(self._fd, select.POLLOUT)
                waiting.poll()
            except OSError as error:
                self.error = error
