"""Bring the docs' tables and plots in line with the results."""

import re
from pathlib import Path

from agents import plots as agent_plots
from agents import tables as agent_tables
from experiments import results
from experiments.tables import markdown

from . import dataset, exact_tables, interfaces, remote_tables, tables
from .plots import IMAGES, draw_results

TABLES = exact_tables.TABLES | tables.TABLES | remote_tables.TABLES | agent_tables.TABLES
TABLES |= interfaces.TABLES | dataset.TABLES


def with_tables(page: str) -> str:
    """The page with each table rewritten that follows a line such as ``<!-- table: memory -->``."""

    def table(match: re.Match[str]) -> str:
        lines, name = TABLES[match[2]]
        return f"{match[1]}{markdown(lines(results.load(name)))}\n"

    return re.sub(r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*", table, page)


def report() -> None:
    """Rewrite the tables and plots in docs/ from docs/results."""
    for page in Path("docs").rglob("*.md"):
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
    draw_results()
    agent_plots.draw(results.load("curves"), IMAGES, agent_plots.returns_by_memory, agent_plots.learning)
    agent_plots.draw(results.load("bandwidth"), IMAGES, agent_plots.returns_by_bandwidth)
