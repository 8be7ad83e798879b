"""The docs' snippets run, their tables match the results, and imports go one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from benchmarks.report import with_tables

ROOT = Path(__file__).parent.parent
PACKAGES = ["compressed_replay", "experiments", "probes", "agents", "benchmarks"]
LAYERS = ["arrays", "checks", "kernels", "codecs", "storage", "policy", "sampling", "core"]
LAYERS += ["torchrl", "sb3", "remote", "cli"]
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
    for page in Path("docs").rglob("*.md"):
        assert with_tables(page.read_text("utf-8")) == page.read_text("utf-8")


def imports_of(source):
    """The dotted names that a file imports, relative ones resolved. A name may be of a module or of what it holds."""
    parts = source.relative_to(ROOT).with_suffix("").parts
    for node in ast.walk(ast.parse(source.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*parts[: -node.level], *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)


def rank(name):
    package, module, *_ = [*name.split("."), ""]
    layer = {"__init__": "sb3", "atari": "sb3", "datasets": "sb3", "__main__": "cli"}.get(
        module, module if module in LAYERS else "core"
    )
    return PACKAGES.index(package), LAYERS.index(layer) * (package == PACKAGES[0])


def test_imports_go_one_way():
    sources = {
        ".".join(source.relative_to(ROOT).with_suffix("").parts): source
        for package in PACKAGES
        for source in (ROOT / package).rglob("*.py")
    }
    graph = {}
    for module, source in sources.items():
        names = set(imports_of(source))
        graph[module] = {each for name in names for each in (name, name.rpartition(".")[0]) if each in sources}
        for name in names:
            package = name.split(".")[0]
            assert package not in PACKAGES or rank(name) <= rank(module), (module, name)
            assert package not in ("stable_baselines3", "gymnasium") or rank(module) >= rank("compressed_replay.sb3"), (
                module,
                name,
            )
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(sources)  # It raises on a cycle.


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], (page, anchor)
