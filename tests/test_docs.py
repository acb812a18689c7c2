"""The Python in the README and the docs runs, and the assertions in it hold."""

import re
from pathlib import Path

import pytest

from ferrule.graph.operations import OPERATIONS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FOLDERS = ("src", "tests", "examples", "benchmarks")
FILES = " ".join(f"/{path.relative_to(ROOT).as_posix()}" for name in FOLDERS for path in (ROOT / name).rglob("*.*"))


def prose_of(page: Path) -> str:
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def run(page: Path) -> dict[str, object]:
    """Run a page's blocks as one program, and return its variables. Tracebacks give the page's line numbers."""
    text, variables = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), variables)
    return variables


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if BLOCK.search(page.read_text(encoding="utf-8"))], ids=lambda page: page.name
)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "fr" in run(page), "A page's examples must import what they use."
    for name in [name for name, lower in OPERATIONS.items() if lower.__module__ == "__main__"]:
        del OPERATIONS[name]  # Other tests must not find the page's own.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        headings = re.findall(r"^#+ (.*)", prose_of(page.parent / path if path else page), re.MULTILINE)
        assert anchor in ("", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`(\w[\w/]*(?:\.py|\.ll|/))`", prose_of(page))
    assert [name for name in named if f"/{name}" not in FILES] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\(docs/(\S+)\) \|", prose_of(PAGES[0]), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_readme_program_learns():
    variables = run(PAGES[0])
    inference = variables["fr"].InferenceGraph(variables["g"])
    assert inference.execute({"x": [[1, 1], [1, -1]]})["logits"].numpy().argmax(axis=1).tolist() == [1, 0]
