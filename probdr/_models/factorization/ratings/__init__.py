"""Matrix factorisation."""

from probdr._models.factorization.ratings.fit import MatrixFactorizationFit
from probdr._models.factorization.ratings.model import MatrixFactorization

__all__ = ["MatrixFactorization", "MatrixFactorizationFit"]
