"""Bring the docs' tables and plots in line with the results."""

import re
from pathlib import Path

from probes.report import markdown

from . import results
from .plots import draw_results
from .tables import TABLES


def with_tables(page: str) -> str:
    """The page with each table rewritten that follows a line such as ``<!-- table: memory -->``."""

    def table(match: re.Match[str]) -> str:
        lines, name = TABLES[match[2]]
        return f"{match[1]}{markdown(lines(results.load(name)))}\n"

    return re.sub(r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*", table, page)


def report() -> None:
    """Rewrite the tables and plots in docs/ from docs/results."""
    for page in Path("docs").glob("*.md"):
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
    draw_results()
