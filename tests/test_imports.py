import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import probdr

ROOT = Path(probdr.__file__).parent
LAYERS = ["_core", "_linalg", "_data", "losses", "_models", "_inference", "_io", "metrics", "plot", "sklearn"]
LAYERS += ["linalg", "symmetries", "testing"]


def import_graph():
    graph = {}
    for path in ROOT.rglob("*.py"):
        name = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
        graph[name] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0
                for alias in node.names:
                    target = ROOT.parent.joinpath(*node.module.split("."), alias.name)
                    is_module = target.with_suffix(".py").exists() or (target.is_dir() and alias.name.islower())
                    graph[name].add(f"{node.module}.{alias.name}" if is_module else node.module)
    return {name: {target for target in targets if target.split(".")[0] == "probdr"} for name, targets in graph.items()}


def test_each_layer_imports_only_from_those_before_it():
    graph = import_graph()
    assert "probdr._core.pytree" in graph["probdr._models.framework.model"]
    for name, targets in graph.items():
        for target in targets if name != "probdr" else []:
            assert LAYERS.index(target.split(".")[1]) <= LAYERS.index(name.split(".")[1]), f"{name} imports {target}"


def test_there_are_no_cycles():
    graph = import_graph()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_the_engines_and_the_framework_know_no_concrete_model():
    for name, targets in import_graph().items():
        if name.startswith(("probdr._inference", "probdr._models.framework")):
            assert {target.split(".")[2] for target in targets if target.startswith("probdr._models.")} <= {"framework"}


def test_factorisations_live_in_the_linear_algebra_core():
    users = {path.parent.name for path in ROOT.rglob("*.py") if "p.linalg" in path.read_text(encoding="utf-8")}
    assert users == {"_linalg"}


def test_every_lapack_call_goes_through_the_module_that_never_batches_it():
    call = re.compile(
        r"(jnp|lax|jax\.scipy)\.linalg\.(?!norm)|jax\.scipy\.linalg import (?!block_diag$|eigh_tridiagonal$)", re.M
    )
    assert {path.name for path in ROOT.rglob("*.py") if call.search(path.read_text(encoding="utf-8"))} == {"lapack.py"}


def test_importing_loads_no_extra_and_changes_no_setting():
    script = (
        "import sys, jax; before = dict(jax.config.values); import probdr;"
        "assert before.items() <= jax.config.values.items();"
        "print(*sorted({'arviz', 'matplotlib', 'numpyro', 'optax', 'pandas', 'sklearn'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT.parent, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == ""
