"""Results as Markdown tables."""

from collections.abc import Sequence
from typing import Any

Results = dict[str, Any]
Lines = list[list[str]]


def markdown(lines: Sequence[Sequence[str]]) -> str:
    """A table under its first line, padded to read well in a terminal too."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = [[cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines]
    padded.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
