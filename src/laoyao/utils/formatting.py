"""Formatting of tables and numbers for the terminal."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table

REDIRECTED_OUTPUT_WIDTH = 200  # rich would otherwise wrap at 80 columns


def _create_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = [Column(name, justify="left" if index == 0 else "right") for index, name in enumerate(header)]
    table = Table(*columns, box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    return table


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table to standard output, with the first column aligned left and the others right."""
    width = None if sys.stdout.isatty() else REDIRECTED_OUTPUT_WIDTH
    Console(markup=False, highlight=False, emoji=False, width=width).print(_create_table(header, rows))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return the table that `print_table` prints, as plain text for a log or a file."""
    text = io.StringIO()
    console = Console(file=text, markup=False, emoji=False, color_system=None, width=REDIRECTED_OUTPUT_WIDTH)
    console.print(_create_table(header, rows))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit that gives a value of at least 2, such as "90 s" or "2.5 h"."""
    for unit, seconds_per_unit in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * seconds_per_unit:
            return f"{seconds / seconds_per_unit:.1f} {unit}"
    return f"{seconds:.0f} s"


def format_count(count: float) -> str:
    """Format a count with a suffix for its magnitude, such as "2.2B"."""
    for suffix, magnitude in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= magnitude:
            return f"{count / magnitude:.1f}{suffix}"
    return f"{count:.0f}"


def format_value(value: object) -> str:
    """Format a float to three significant digits, and any other value with `str`."""
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def format_bytes(size_bytes: float) -> str:
    """Format a size in KiB, MiB or GiB."""
    if size_bytes < 2**20:
        return f"{size_bytes / 2**10:.0f} KiB"
    if size_bytes < 2**30:
        return f"{size_bytes / 2**20:.0f} MiB"
    return f"{size_bytes / 2**30:.1f} GiB"
