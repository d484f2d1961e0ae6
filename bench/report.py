"""Figures as tables, for a terminal or as Markdown."""

from __future__ import annotations

from dataclasses import dataclass

from bench.timing import Figure, NoFigureError, Trial, medians


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    """What the target applies to."""
    target: float | None = None
    problem: str = ""

    @staticmethod
    def missing(error: NoFigureError) -> Cell:
        return Cell(error.word, problem=str(error))

    @staticmethod
    def timing(seconds: Figure, base: Figure | None, target: float | None) -> Cell:
        """A time, with its ratio to `base` if there is one."""
        if isinstance(seconds, NoFigureError):
            return Cell.missing(seconds)
        spelled = f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f} ms"
        if not isinstance(base, float):
            return Cell(spelled)
        return Cell(f"{seconds / base:.2f}x, {spelled}", seconds / base, target)

    @staticmethod
    def compared(trial: Trial, base: Trial, rounds: int, target: float | None) -> Cell:
        figures = medians({"trial": trial, "base": base}, rounds)
        if isinstance(figures["base"], NoFigureError):
            return Cell.missing(figures["base"])
        return Cell.timing(figures["trial"], figures["base"], target)

    def __str__(self) -> str:
        if self.value is None or self.target is None:
            return self.text
        return f"{self.text} ({'within' if self.value <= self.target else 'OVER'} {self.target:g})"


@dataclass(frozen=True)
class Row:
    label: str
    cells: dict[str, Cell]


def table(title: str, rows: list[Row], *, markdown: bool) -> str:
    """Below the rows stands why each missing figure is missing."""
    columns = dict.fromkeys(column for row in rows for column in row.cells)
    lines = [[title, *columns]]
    lines += [[row.label, *(str(row.cells.get(name, "")) for name in columns)] for row in rows]
    if markdown:
        lines.insert(1, ["---"] * len(lines[0]))
        drawn = ["| " + " | ".join(line) + " |" for line in lines]
    else:
        lines = [[text.replace("`", "") for text in line] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        drawn = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    problems = dict.fromkeys(
        f"- {column}: {cell.problem}" + ("" if cell.text == "absent" else f" ({row.label})")
        for row in rows
        for column, cell in row.cells.items()
        if cell.problem
    )
    return "\n".join([*drawn, *([""] if problems else []), *problems])
