"""How long work tells whoever is watching that it moves."""


class Progress:
    """Hears how long work advances, and ignores it. The command line has a subclass that draws."""

    def begin(self, doing: str, total: int = 0) -> None:
        """A new stretch of work, of `total` steps if that is known."""

    def tick(self) -> None:
        """One step is done."""

    def end(self) -> None:
        """Something else is about to be printed."""


SILENT = Progress()
