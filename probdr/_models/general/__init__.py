"""The general route: everything that follows from a prior and the likelihood of a row, and `LatentModel` on it."""
