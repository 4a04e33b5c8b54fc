"""Every engine of the linear models at real sizes, to see that none hangs: `python benchmarks/sweep.py [pattern]`.

The chains are short, as only their ending is in question. The pattern is a regular expression for the names of the
cases. A case that takes over `--timeout` seconds ends the run, with each thread's stack and a failing exit status.
"""

import argparse
import faulthandler
import itertools
import re
import time
import warnings

import numpy as np

import probdr

SIZES = 2, 8, 16, 17, 32, 64
WIDTHS = 100, 784
N_ROWS = 300
SHORT = {
    "gibbs": {"n_warmup": 1, "n_draws": 2},
    "nuts": {"n_warmup": 0, "n_draws": 1},
    "svi": {"n_steps": 1, "n_draws": 8},
    "bootstrap": {"n_draws": 4},
}


def table(d, k, gaps, n=N_ROWS):
    rng = np.random.default_rng(0)
    x = rng.laplace(size=(n, k)) @ rng.normal(size=(k, d)) + rng.normal(size=(n, d))
    return np.where(gaps & (rng.random(x.shape) < 0.05), np.nan, x)


def cases():
    """Each case's name, model, data and engine. A view needs k columns, and a discriminant k + 1 classes."""
    for d, k in itertools.product(WIDTHS, SIZES):
        for gaps in (False, True):
            x = table(d, k, gaps)
            jobs = [(probdr.PPCA(k, max_iter=5), [x]), (probdr.FactorAnalysis(k, max_iter=5), [x])]
            if not gaps:
                jobs += [(probdr.PCCA(k), np.hsplit(table(max(d, 2 * k + 2), k, gaps, 3 * d), 2))]
            elif d == min(WIDTHS):  # A row with scattered gaps costs PCCA the cube of the columns.
                jobs += [(probdr.PCCA(k, max_iter=5), np.hsplit(table(2 * k + 4, k, gaps, 6 * k + 40), 2))]
            for (model, data), engine in itertools.product(jobs, SHORT):
                kind = "gaps" if gaps else "complete"
                yield f"{type(model).__name__} {engine} d={d} k={k} {kind}", model, data, engine
        x, labels = table(d, k, gaps=False), np.arange(N_ROWS) % (k + 1)
        for model, data in [
            (probdr.PCA(k), [x]),
            (probdr.CCA(k, ridge=0.1), np.hsplit(table(max(d, 2 * k + 2), k, gaps=False), 2)),
            (probdr.FisherDiscriminant(k, shrinkage=0.1), [x + 3 * np.eye(k + 1, d)[labels], labels]),
            (probdr.ICA(k, max_iter=5), [x]),
        ]:
            yield f"{type(model).__name__} bootstrap d={d} k={k} complete", model, data, "bootstrap"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--timeout", type=float, default=1200)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, model, data, engine in cases():
        if re.search(options.pattern, name):
            faulthandler.dump_traceback_later(options.timeout, exit=True)
            start = time.perf_counter()
            getattr(probdr, engine)(model, *data, key=0, **SHORT[engine])
            print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
