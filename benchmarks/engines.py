"""An engine for coverage studies that score the same posteriors in several ways."""

import numpy as np

import probdr


def remembering_infer():
    """`infer`, which gives the same posterior again when it meets the same table."""
    posteriors = {}

    def engine(model, x, *y, key):
        name = np.asarray(x).tobytes()
        posteriors[name] = posteriors.get(name) or probdr.infer(model, x, *y, key=key)
        return posteriors[name]

    return engine
