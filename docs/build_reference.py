"""Write reference.md from the docstrings: `python docs/build_reference.py`."""

import inspect
import re
from pathlib import Path

import probdr

PAGE = Path(__file__).with_name("reference.md")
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


def call(name, function):
    kept = [own.replace(annotation=own.empty) for own in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([own for own in kept if own.name != "self"]))
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", text)


def markdown(obj):
    """Sections of a docstring become lists, and its example a block of code."""
    prose, *example = re.split(r"^(?=>>>)", inspect.getdoc(obj), maxsplit=1, flags=re.MULTILINE)
    prose = re.sub(r"^(Args|Attributes|Raises):\n", r"\1:\n\n", prose, flags=re.MULTILINE)
    prose = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", prose, flags=re.MULTILINE)
    return "\n\n".join([re.sub(r"\n {4,}", "\n  ", prose).strip(), *(f"```pycon\n{own}\n```" for own in example)])


def methods(cls):
    """Those that probdr defines, but for the ones that all of a class's kind share and its base lists."""
    shared = () if cls in (probdr.Model, probdr.Fit, probdr.Posterior) else ("replace", "check")
    ours = [base for base in cls.__mro__ if base.__module__.startswith("probdr")]
    names = {name for base in ours for name in vars(base) if not re.match("_|set_.*(output|request)$", name)}
    found = {name: getattr(cls, name) for name in sorted(names) if name not in shared}
    return {name: own for name, own in found.items() if inspect.isroutine(own) or isinstance(own, property)}


def entry(name, export):
    is_called = inspect.isfunction(export) or hasattr(export, "fit") or "Args:" in export.__doc__
    yield f"### {name}"
    if is_called:
        yield f"`{call(name, export)}`"
    yield markdown(export)
    if not inspect.isclass(export) or "sklearn" in name:  # An estimator's are scikit-learn's, and in sklearn.md.
        return
    for member, own in methods(export).items():
        yield f"**`{member if isinstance(own, property) else call(member, own)}`**: {markdown(own)}"


def page():
    parts = ["# Reference", "`python docs/build_reference.py` writes this page from the docstrings."]
    for module in MODULES:
        parts += [f"## {module.__name__}", markdown(module)]
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(export := getattr(module, name)):
                parts += entry(f"{module.__name__}.{name}", export)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
