"""Released programs must keep working, so interface.txt may gain lines and optional arguments, but never lose any.

`python tests/frozen/test_interface.py` rewrites it.
"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import pytest

import probdr

LIST = Path(__file__).with_name("interface.txt")
MODULES = probdr, probdr.losses, probdr.metrics, probdr.plot, probdr.sklearn


def arguments(function):
    kept = [own.replace(annotation=own.empty) for own in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([own for own in kept if own.name != "self" and not own.name.startswith("_")]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def members(cls):
    """What probdr's own classes give it, apart from its fields."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("probdr")]
    names = {name for base in ours for name in vars(base) if not re.match("_|set_.*(output|request)$", name)}
    return {name: getattr(cls, name) for name in sorted(names - set(fields(cls)))}


def fields(cls):
    names = (
        [own.name for own in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else getattr(cls, "_fields", [])
    )
    return [name for name in names if not name.startswith("_")]


def is_built_by_users(cls):
    containers = ["Counts", "Distances", "Embedding", "Labels", "Masked", "Pairs", "Prediction", "Ratings"]
    return cls.__name__ in containers or (hasattr(cls, "fit") and not inspect.isabstract(cls))


def public():
    """Each public name, its object, and its line of the list."""
    for module, name in [(own, name) for own in MODULES for name in sorted(own.__all__)]:
        export, name = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isfunction(export):
            yield export, name + arguments(export)
        elif inspect.ismodule(export) or issubclass(export, Warning):
            yield export, name
        elif issubclass(export, enum.Enum):
            yield export, f"{name}: {', '.join(f'{own.name} = {own.value}' for own in export)}"
        else:
            call = arguments(export) if is_built_by_users(export) else ""
            yield export, name + call + f": {', '.join(sorted(fields(export)))}" * bool(fields(export))
            for member, own in members(export).items():
                yield own, f"{name}.{member}{arguments(own) if callable(own) else ''}"


def test_the_public_names_and_signatures_are_those_listed():
    assert [line for _, line in public()] == LIST.read_text(encoding="utf-8").splitlines()


def test_each_has_a_docstring():
    assert [line for own, line in public() if not inspect.getdoc(own)] == []


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_nothing_else_is_public(module):
    assert {name for name in vars(module) if not name.startswith("_")} - {"sklearn"} == set(module.__all__)


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for _, line in public()), encoding="utf-8")
