import json
from collections import Counter
from pathlib import Path

import pytest

from probes import summary

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "results" / "probes.md").read_text()


@pytest.mark.parametrize(
    ("results", "table"),
    [
        ("table4", "published"),
        ("games", "games"),
        ("baselines", "changes"),
    ],
)
def test_the_pages_tables_are_those_of_the_published_results(results, table, capsys):
    summary.main(summary.Options(DOCS / "results" / f"probes_{results}.json", table))
    printed = capsys.readouterr().out
    assert "| Pong" in printed
    assert printed in PAGE


def test_the_page_counts_the_published_verdicts():
    rows = json.loads((DOCS / "results" / "probes_addresses.json").read_text())
    for verdict, count in Counter(row["verdict"] for row in rows).items():
        assert f"| {verdict} | {count} |" in PAGE


def test_a_summary_of_another_file_is_refused():
    with pytest.raises(ValueError, match=r"is not a probes\.json"):
        summary.main(summary.Options(DOCS / "results" / "probes_addresses.json"))
