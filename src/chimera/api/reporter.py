"""`Reporter`: where work on a workspace sends its warnings and its progress."""

from chimera import text
from chimera.workspace.progress import Progress


class Reporter(Progress):
    """Prints warnings on standard error, and shows no progress.

    Override `warn` to send them elsewhere, and `begin`, `tick` and `end` to show progress.
    """

    def warn(self, message: str) -> None:
        """One line, which is safe to print."""
        text.say(message)


class CapturingReporter(Reporter):
    """Keeps the warnings in a list."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        self.warnings.append(message)
