import re
import runpy
import sys
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def as_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        yield
    pyplot.close("all")


def test_the_quickstart_prints_every_gap_and_writes_the_map(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["quickstart.py"])
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    assert len(re.findall(r"\d to -?\d", capsys.readouterr().out)) == 35
    assert pyplot.imread("penguins.png").std() > 0


@pytest.mark.slow
def test_the_code_in_the_manual_runs():
    """The pages' blocks run in order, and may use what the README's made."""
    namespace = {}
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            exec(compile(block, page.name, "exec"), namespace)
    assert namespace["points"].cov.shape == (344, 2, 2)
