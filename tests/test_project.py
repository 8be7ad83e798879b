"""The docs' snippets run, their tables match the results, and imports go one way."""

import ast
import re
from pathlib import Path

import pytest

from benchmarks.report import with_tables

ROOT = Path(__file__).parent.parent
LAYERS = ["coding", "codecs", "store"]


@pytest.mark.parametrize("page", ["usage", "lossy", "budgets"])
def test_snippets_run(page, tmp_path, monkeypatch):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text("utf-8"), re.DOTALL)
    assert snippets
    monkeypatch.chdir(tmp_path)
    exec("\n".join(snippets), {})


def test_the_readme_shows_the_example_that_ci_runs():
    example = (ROOT / "examples" / "quick_start.py").read_text().split('"""\n\n')[1]
    assert example in (ROOT / "README.md").read_text("utf-8")


def test_tables_come_from_the_results(monkeypatch):
    monkeypatch.chdir(ROOT)
    for page in Path("docs").glob("*.md"):
        assert with_tables(page.read_text("utf-8")) == page.read_text("utf-8")


def test_imports_go_one_way():
    for source in (ROOT / "compressed_replay").rglob("*.py"):
        package = source.relative_to(ROOT / "compressed_replay").parts[:-1]
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level and package:
                target = [*package[: len(package) + 1 - node.level], node.module or ""][0].split(".")[0]
                assert target in LAYERS[: LAYERS.index(package[0]) + 1], source
            elif isinstance(node, ast.Import | ast.ImportFrom):
                name = (getattr(node, "module", None) or node.names[0].name).split(".")[0]
                assert name not in ("probes", "benchmarks"), source
                assert not package or name not in ("stable_baselines3", "gymnasium", "compressed_replay"), source
