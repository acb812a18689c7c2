"""What programs and saved files may rely on, one fact a line. `files/interface.txt` has those of all releases so far.

Running this file adds the present ones to it, unless one that it has is no longer true.
"""

import ast
import inspect
import re
import sys
from enum import Enum
from importlib import import_module
from inspect import Parameter, Signature
from pathlib import Path
from typing import Protocol

import ferrule as fr
from ferrule.graph.operations import HOMES, OPERATIONS

ROOT = Path(__file__).parent.parent
RECORD = ROOT / "tests" / "files" / "interface.txt"
REFERENCE = "".join(page.read_text(encoding="utf-8") for page in sorted((ROOT / "docs/reference").glob("*.md")))
MODULES = re.findall(r"^::: (\S+)", REFERENCE, re.MULTILINE)
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
MACHINERY = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__del__")
MADE_BY_FERRULE = (
    *(fr.Tensor, fr.Parameter, fr.Parameters, fr.Array, fr.QuantizedArray, fr.History, fr.Progress),
    *(
        fr.OptimizerDeviceData,
        fr.distributed.Communicator,
        fr.lang.Tracer,
        fr.lang.Value,
        fr.lang.Variable,
        fr.lang.View,
    ),
)
"""Their constructors may change, as docs/reference.md says."""


def _is_ours(kind):
    return str(kind.__module__).startswith("ferrule.")


def _plain(value):
    """A default in a form that is the same in every process."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str | None) else ...


def signature_of(function, skipped=0):
    """Without annotations, and without the first `skipped` parameters."""
    parameters = (
        x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else _plain(x.default))
        for x in list(inspect.signature(function).parameters.values())[skipped:]
    )
    return str(Signature(list(parameters))).replace("=Ellipsis", "=...")


def _is_special(name, member):
    """Whether it is a method such as `__len__`. Those that Python generates differ between its versions."""
    is_written = inspect.isfunction(member) and Path(fr.__file__).parent in Path(member.__code__.co_filename).parents
    return is_written and name.startswith("__") and name not in MACHINERY and "annotate" not in name


def _members(kind):
    """For each public member: the class that defines it, its name, and its signature or what it is."""
    bases = list(filter(_is_ours, kind.__mro__))
    owners = {name: base for base in reversed(bases) for name in (*inspect.get_annotations(base), *vars(base))}
    for name, owner in owners.items():
        member = vars(owner).get(name)
        if name.startswith("_") and not _is_special(name, member):
            continue
        if isinstance(member, staticmethod | classmethod) or inspect.isfunction(member):
            yield owner, name, signature_of(getattr(kind, name), inspect.isfunction(member))
        else:
            yield owner, name, ""
        if isinstance(member, property) and member.fset:
            yield owner, f"{name} can be set", ""


def _facts_of_class(path, kind, public):
    for base in kind.__mro__[1:]:
        if base in public or (base.__module__ == "builtins" and base is not object):
            follows = any(base in other.__mro__[1:] for other in kind.__mro__[1:] if other in public)
            yield f"{path} is a {base.__name__}", "", follows
    if issubclass(kind, Enum):
        yield path, "", False
        yield from ((f"{path}.{name} = {x.value!r}", "", False) for name, x in kind.__members__.items())
    else:
        is_called = not (issubclass(kind, Exception) or Protocol in kind.__bases__ or kind in MADE_BY_FERRULE)
        yield path, signature_of(kind) if is_called else "", False
    for owner, name, signature in _members(kind):
        if name not in getattr(kind, "__members__", ()):
            inherited = any(issubclass(base, owner) for base in kind.__mro__[1:] if base in public)
            yield f"{path}.{name}", signature, inherited


def _facts():
    """Each fact, its signature if it has one, and whether it follows from those of a public base class."""
    modules = list(map(import_module, MODULES))
    things = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    public = set(filter(inspect.isclass, things.values()))
    for path, thing in things.items():
        if inspect.isclass(thing):
            yield from _facts_of_class(path, thing, public)
        else:
            yield path, signature_of(thing) if callable(thing) else "", False
    for home in HOMES.values():
        import_module(home)
    for name, lower in OPERATIONS.items():
        if _is_ours(lower):
            kinds = [x.kind for x in inspect.signature(lower).parameters.values()]
            yield f"operation {name}", signature_of(lower, sum(kind < Parameter.KEYWORD_ONLY for kind in kinds)), False


def _parse(signature):
    given = ast.parse(f"def f{signature}: pass").body[0].args
    positional = [(x, POSITIONAL[0]) for x in given.posonlyargs] + [(x, POSITIONAL[1]) for x in given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    rows = [
        *((x, kind, default) for (x, kind), default in zip(positional, defaults, strict=True)),
        (given.vararg, Parameter.VAR_POSITIONAL, None),
        *((x, Parameter.KEYWORD_ONLY, default) for x, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)),
        (given.kwarg, Parameter.VAR_KEYWORD, None),
    ]
    return [
        Parameter(x.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for x, kind, default in rows
        if x
    ]


def takes_every_call(old, new):
    """Whether each call that fits the signature `old` fits `new`, and means the same there."""
    old, new = _parse(old), _parse(new)
    heirs = set()
    for place, x in enumerate(old):
        if x.kind in POSITIONAL:
            fits = [y for y in new[place : place + 1] if y.kind in POSITIONAL]
            fits = [y for y in fits if x.kind is x.POSITIONAL_ONLY or (y.name, y.kind) == (x.name, x.kind)]
        elif x.kind is x.KEYWORD_ONLY:
            fits = [y for y in new if y.name == x.name and y.kind in (y.KEYWORD_ONLY, y.POSITIONAL_OR_KEYWORD)]
        else:
            fits = [y for y in (new[place : place + 1] if x.kind is x.VAR_POSITIONAL else new) if y.kind is x.kind]
        if not fits or x.default not in (x.empty, fits[0].default):
            return False
        heirs.add(fits[0].name)
    return all(y.name in heirs or y.kind in VARIADIC or y.default is not y.empty for y in new)


def present():
    return sorted(fact + signature for fact, signature, follows in _facts() if not follows)


def recorded():
    return RECORD.read_text(encoding="utf-8").splitlines()


def broken(lines):
    """Those that are no longer true."""
    signatures = {fact: signature for fact, signature, _ in _facts()}

    def holds(line):
        fact, bracket, rest = line.partition("(")
        new = signatures.get(fact)
        return bool(new) and takes_every_call(bracket + rest, new) if bracket else new is not None

    return [line for line in lines if not holds(line)]


if __name__ == "__main__":
    if lost := broken(recorded()):
        sys.exit("Programs or saved files rely on these:\n" + "\n".join(lost))
    RECORD.write_text("\n".join(present()) + "\n", encoding="utf-8")
