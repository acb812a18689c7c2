"""Every public name is in the API reference, and has a docstring."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from enum import Enum
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from interface import MODULES, ROOT

SOURCES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py")}


@cache
def described_in(module):
    """The constants of `module` that a docstring follows, and as `Class.name` the attributes of its classes."""
    tree = ast.parse(SOURCES[Path(sys.modules[module].__file__)])
    scopes = {"": tree} | {f"{node.name}.": node for node in tree.body if isinstance(node, ast.ClassDef)}
    return {
        prefix + ast.unparse(statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0])
        for prefix, scope in scopes.items()
        for statement, following in pairwise(scope.body)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def has_docstring(thing):
    """A class cannot inherit one, and the signature that a dataclass gets in place of one does not count."""
    return bool(thing.__doc__) and not thing.__doc__.startswith(f"{thing.__name__}(")


def undocumented_members(kind):
    """A method may inherit its docstring. An attribute has its own, or is named in that of its class."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("ferrule.")]
    named = set(re.findall(r"\w+", " ".join(base.__doc__ or "" for base in bases)))
    for name in {name for base in bases for name in (*vars(base), *inspect.get_annotations(base)) if name[0] != "_"}:
        versions = [vars(base)[name] for base in bases if name in vars(base)]
        if routines := [x for x in versions if inspect.isroutine(x) or isinstance(x, property)]:
            documented = any(routine.__doc__ for routine in routines)
        else:
            described = (f"{base.__name__}.{name}" in described_in(base.__module__) for base in bases)
            documented = issubclass(kind, Enum) or name in named or any(described)
        if not documented:
            yield f"{kind.__name__}.{name}"


def undocumented(module):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.isclass(thing):
            yield from undocumented_members(thing)
        if callable(thing) or inspect.ismodule(thing):
            documented = has_docstring(thing)
        else:
            homes = [home for home, x in sys.modules.items() if home.startswith("ferrule") and name in vars(x)]
            documented = any(name in described_in(home) for home in homes)
        if not documented:
            yield name


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_has_a_docstring(module):
    assert sorted(undocumented(importlib.import_module(module))) == []


def test_the_reference_has_every_public_module():
    public = (path.relative_to(ROOT / "src") for path, text in SOURCES.items() if "\n__all__ = " in text)
    names = (re.sub(r"\.(__init__|_api)$", "", ".".join(path.with_suffix("").parts)) for path in public)
    assert sorted(names) == sorted(MODULES)


@pytest.mark.slow
def test_the_site_builds_without_warnings(tmp_path):
    pytest.importorskip("mkdocs", reason="the docs extra is not installed")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    for module in ("ferrule", "ferrule.layers", "ferrule.kernels"):
        page = (tmp_path / f"reference/{module.rpartition('.')[2]}.html").read_text(encoding="utf-8")
        public = vars(importlib.import_module(module)).items()
        shown = (name for name, thing in public if name in sys.modules[module].__all__ and not inspect.ismodule(thing))
        assert [name for name in shown if f'id="{module}.{name}"' not in page] == []
