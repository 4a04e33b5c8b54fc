"""Released programs must keep working, so the released lines of interface.txt stay for good, and each must still hold.

`python tests/frozen/test_interface.py` rewrites only the lines after those: new names, and released ones that have
gained an optional argument or a field. To release them, raise `N_RELEASED` and renew `DIGEST`.
"""

import ast
import dataclasses
import enum
import hashlib
import inspect
import re
from pathlib import Path

import pytest

import probdr

LIST = Path(__file__).with_name("interface.txt")
N_RELEASED, DIGEST = 522, "7ce81ede6a7d4490ba3344c64c5ac4305c1cc5302d19e7726cf6205f9227e98d"
MODULES = (
    probdr,
    probdr.linalg,
    probdr.losses,
    probdr.metrics,
    probdr.plot,
    probdr.sklearn,
    probdr.symmetries,
    probdr.testing,
)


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
    return cls.__name__ in containers + probdr.symmetries.__all__ or hasattr(cls, "fit")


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


def listed():
    lines = LIST.read_text(encoding="utf-8").splitlines()
    return lines[:N_RELEASED], lines[N_RELEASED:]


def parse(line):
    """A line's name, its positional and its keyword arguments as (name, default), and its fields."""
    name, call, parts = re.fullmatch(r"([\w.]+)(\(.*\))?(?:: (.*))?", line).groups()
    own = ast.parse(f"def f{call or '()'}: pass").body[0].args
    defaults = [None] * (len(own.args) - len(own.defaults)) + own.defaults

    def pairs(arguments, defaults):
        return [(a.arg, default and ast.unparse(default)) for a, default in zip(arguments, defaults, strict=True)]

    rest = [(f"*{a.arg}", "") for a in (own.vararg, own.kwarg) if a]
    return name, pairs(own.args, defaults), pairs(own.kwonlyargs, own.kw_defaults) + rest, (parts or "").split(", ")


def honours(now, released):
    """Whether every use of the released line still works."""
    (name, positional, named, parts), (old_name, old_positional, old_named, old_parts) = parse(now), parse(released)
    added = set(positional + named) - set(old_positional + old_named)
    return (
        name == old_name
        and positional[: len(old_positional)] == old_positional
        and set(old_named) <= set(positional + named)
        and all(default is not None for _, default in added)
        and set(old_parts) - {""} <= set(parts)
    )


def test_no_released_line_was_changed_or_deleted():
    assert hashlib.sha256("\n".join(listed()[0]).encode()).hexdigest() == DIGEST


def test_every_released_line_still_holds():
    today = {parse(line)[0]: line for _, line in public()}
    assert [line for line in listed()[0] if not honours(today.get(parse(line)[0], "gone"), line)] == []


def test_every_other_public_name_and_signature_is_listed():
    released, added = listed()
    assert [line for _, line in public() if line not in released] == added


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        ("m.f(x, y=None, *, key=0, progress=True): a, b, c", True),
        ("m.g(x, y=None, *, key=0): a, b", False),
        ("m.f(y=None, *, key=0): a, b", False),
        ("m.f(x, z=1, y=None, *, key=0): a, b", False),
        ("m.f(x, y=None, *, key=1): a, b", False),
        ("m.f(x, y=None, *, key=0, size): a, b", False),
        ("m.f(x, y=None, *, key=0): a", False),
    ],
)
def test_only_an_optional_argument_or_a_field_may_be_added(now, holds):
    assert honours(now, "m.f(x, y=None, *, key=0): a, b") == holds


def test_each_has_a_docstring():
    assert [line for own, line in public() if not inspect.getdoc(own)] == []


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_nothing_else_is_public(module):
    assert {name for name in vars(module) if not name.startswith("_")} - {"sklearn"} == set(module.__all__)


if __name__ == "__main__":
    kept = listed()[0]
    lines = kept + [line for _, line in public() if line not in kept]
    LIST.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
