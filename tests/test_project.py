"""The docs' snippets run, their tables match the results, and imports go one way."""

import ast
import re
from pathlib import Path

import pytest

from benchmarks.report import with_tables

ROOT = Path(__file__).parent.parent
LAYERS = ["coding", "codecs", "store", "buffer", "remote", "cli", "__main__"]


def layer(module):
    return LAYERS.index(module if module in LAYERS else "buffer")


PAGES = [page.stem for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")]


@pytest.mark.parametrize("page", PAGES)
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
        parts = source.relative_to(ROOT / "compressed_replay").with_suffix("").parts
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                target = [*parts[: len(parts) - node.level], node.module or node.names[0].name][0].split(".")[0]
                assert layer(target) <= layer(parts[0]), source
            elif isinstance(node, ast.Import | ast.ImportFrom):
                name = (getattr(node, "module", None) or node.names[0].name).split(".")[0]
                assert name not in ("agents", "probes", "benchmarks", "compressed_replay"), source
                assert layer(parts[0]) >= layer("buffer") or name not in ("stable_baselines3", "gymnasium"), source
