"""Gibbs against NUTS for FactorAnalysis and PCCA with gaps: `python benchmarks/agreement.py`.

It takes minutes. The tests do the same with no gaps. It fails if a mean or a variance differs by 4 standard errors.
"""

import runpy
import sys
from pathlib import Path

import numpy as np

import probdr

TESTS = Path(__file__).parents[1] / "tests"

if __name__ == "__main__":
    sys.path.append(str(TESTS))
    check = runpy.run_path(str(TESTS / "inference" / "test_latent_family.py"))
    for model in (probdr.FactorAnalysis, probdr.PCCA):
        check["test_gibbs_and_nuts_agree_within_monte_carlo_error"](np.random.default_rng(0), model, 0.1)
        print(f"They agree for {model.__name__}.", flush=True)
