"""The Python in the README and the docs runs, and the assertions in it hold."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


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


def test_readme_program_learns():
    variables = run(PAGES[0])
    inference = variables["fr"].InferenceGraph(variables["g"])
    assert inference.execute({"x": [[1, 1], [1, -1]]})["logits"].numpy().argmax(axis=1).tolist() == [1, 0]
