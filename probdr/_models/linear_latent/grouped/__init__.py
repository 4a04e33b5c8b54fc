"""Factor analysis of several views, each of which may use only some of the factors."""

from probdr._models.linear_latent.grouped.fit import GroupFactorAnalysisFit
from probdr._models.linear_latent.grouped.model import GroupFactorAnalysis

__all__ = ["GroupFactorAnalysis", "GroupFactorAnalysisFit"]
