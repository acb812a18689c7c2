"""Hooks for mkdocs, which make the README the site's first page and its table of pages the navigation."""

import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).parent
README = (DOCS.parent / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
ROW = re.compile(r"^\| \[(.+?)\]\((\S+\.md)\) \|", re.MULTILINE)


def on_config(config):
    config.nav = [{"Ferrule": "index.md"}, *({title: _with_subpages(page)} for title, page in ROW.findall(README))]


def on_files(files, config):
    files.append(File.generated(config, "index.md", content=README))


def _with_subpages(page):
    """A page that has a folder of its name lists the pages in there in a table of its own."""
    if not (DOCS / page).with_suffix("").is_dir():
        return page
    return [page, *(subpage for _, subpage in ROW.findall((DOCS / page).read_text(encoding="utf-8")))]
