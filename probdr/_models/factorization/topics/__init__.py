"""Latent Dirichlet allocation."""

from probdr._models.factorization.topics.model import LatentDirichletAllocation, LatentDirichletAllocationFit

__all__ = ["LatentDirichletAllocation", "LatentDirichletAllocationFit"]
