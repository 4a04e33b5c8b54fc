"""Peers that need more than an import."""

import functools
import json
import os
import subprocess

import numpy as np

_WORKER = """
import json, sys
import metric_learn, numpy
for line in sys.stdin:
    name, x, y = json.loads(line)
    fit = getattr(metric_learn, name)(random_state=0).fit(numpy.array(x), numpy.array(y))
    print(json.dumps(fit.components_.tolist()), flush=True)
"""


@functools.cache
def _worker():
    """metric-learn 0.7.0 needs scikit-learn 1.5.2, so it runs in an environment of its own."""
    if "METRIC_LEARN_PYTHON" not in os.environ:
        raise FileNotFoundError("set METRIC_LEARN_PYTHON to a Python that has metric-learn")
    command = [os.environ["METRIC_LEARN_PYTHON"], "-c", _WORKER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def by_metric_learn(name, x, y):
    """The components that this class learns at its defaults."""
    print(json.dumps([name, x.tolist(), y.tolist()]), file=_worker().stdin, flush=True)
    return np.array(json.loads(_worker().stdout.readline()))


@functools.cache
def _r_worker():
    loop = 'input <- file("stdin", "r"); repeat {cat(eval(str2expression(scan(input, "", 1, quiet = TRUE))), "\\n")}'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(["Rscript", "-e", f"options(digits = 12); {loop}"], text=True, **pipes)


def by_r(code):
    """The numbers that this code ends with. One R process runs all of it, and keeps its variables."""
    print(f"'{code}'", file=_r_worker().stdin, flush=True)
    if not (line := _r_worker().stdout.readline()):
        raise FileNotFoundError(f"R could not run {code.split(';')[0]}")
    return np.array(line.split(), float)


def by_picard(x):
    """The unmixing matrix, for sources of unit variance. The tolerance is probdr's, as float32 never meets Picard's."""
    from picard import picard

    whitening, unmixing, sources = picard(x.T, ortho=False, extended=True, tol=1e-4, random_state=0)
    return unmixing @ whitening / sources.std(axis=1)[:, None]
