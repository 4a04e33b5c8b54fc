"""Latent Dirichlet allocation."""

from probdr._models.factorization.topics.fit import LatentDirichletAllocationFit
from probdr._models.factorization.topics.model import LatentDirichletAllocation

__all__ = ["LatentDirichletAllocation", "LatentDirichletAllocationFit"]
