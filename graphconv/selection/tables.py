"""Results that show as tables, in a terminal and in a notebook, and are still a str or a list."""

import html
from collections.abc import Sequence
from typing import Self, TypeAlias

from graphconv.selection.solution import Solution

Rows: TypeAlias = Sequence[Sequence[str]]
"""The first is the header."""


def text_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def html_table(rows: Rows, caption: str = "") -> str:
    """The last entry of a short row spans the columns that are left."""

    def row_html(row: Sequence[str], tag: str) -> str:
        spans = [1] * (len(row) - 1) + [len(rows[0]) - len(row) + 1]
        entries = (
            f'<{tag} colspan="{span}" style="text-align: left">{html.escape(text)}</{tag}>'
            for text, span in zip(row, spans, strict=True)
        )
        return f"<tr>{''.join(entries)}</tr>"

    title = caption and f"<caption>{html.escape(caption)}</caption>"
    body = "".join(row_html(row, "td") for row in rows[1:])
    return f"<table>{title}<thead>{row_html(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


SOLUTION_COLUMNS = ("solver", "time", "workspace", "config")


def solution_row(solution: Solution) -> tuple[str, ...]:
    time = f"{'measured' if solution.measured else 'about'} {solution.time_ms:.4f} ms"
    return solution.solver, time, f"{solution.workspace_bytes} bytes", solution.config


class Solutions(list[Solution]):
    """A list, best first."""

    def __repr__(self) -> str:
        return text_table(self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows())

    def _rows(self) -> Rows:
        ranked = [(f"{rank}.", *solution_row(each)) for rank, each in enumerate(self, 1)]
        return [("", *SOLUTION_COLUMNS), *ranked]


class Explanation(str):
    """The text of `explain`."""

    _title: str
    _rows: Rows

    @classmethod
    def _of(cls, title: str, ranked: Rows, unused: Sequence[tuple[str, str]]) -> Self:
        """`ranked` has the solutions' rows, and `unused` the other solvers and their reasons."""
        numbered = [(f"{rank}.", *row) for rank, row in enumerate(ranked, 1)]
        others = [("-", name, f"not used: {reason}") for name, reason in unused]
        details = text_table(
            [(row[1], f"workspace {row[2]}", row[3]) for row in ranked]
        ).splitlines()
        rows = [(*row[:2], text) for row, text in zip(numbered, details, strict=True)] + others
        lines = text_table([(mark.rjust(4), *rest) for mark, *rest in rows])
        explanation = cls(f"{title}:\n{lines}")
        explanation._title, explanation._rows = title, [("", *SOLUTION_COLUMNS), *numbered, *others]
        return explanation

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return html_table(self._rows, self._title)
