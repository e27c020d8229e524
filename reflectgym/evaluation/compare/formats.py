"""Names and notes as they must be written for a terminal, a spreadsheet and LaTeX, so that they stay text."""

import io
import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_LATEX = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "<": "$<$", ">": "$>$", "|": "$|$"}
_LATEX |= {'"': r"\texttt{\char34}", "`": r"\`{}", "\n": " ", "\r": " "}
_FORMULA_STARTS = ("=", "+", "-", "@")


def aligned(rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """The lines of a table whose first row is the header. Cells are folded to fit the width."""
    table = Table(*rows[0], box=box.SIMPLE_HEAD, padding=0)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows[1:]:
        table.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False, markup=False, emoji=False).print(
        table
    )
    return [line.rstrip() for line in text.getvalue().splitlines()]


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from taking the text for a formula."""
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def latex_text(text: str) -> str:
    """Escape what LaTeX would take for a command, or set as another character."""
    escaped = re.sub(r'[\\~^<>|&%$#_{}"`\n\r]', lambda found: _LATEX.get(found[0], "\\" + found[0]), text)
    # The end of the row before would take a leading [ or * for its own, and two hyphens would be a dash.
    return re.sub(r"^(?=\s*[\[*])|(?<=-)(?=-)", "{}", escaped)
