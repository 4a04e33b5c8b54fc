"""Factor analysis of columns of any kind."""

from probdr._models.linear_latent.generalized.fit import GeneralizedFactorAnalysisFit
from probdr._models.linear_latent.generalized.model import GeneralizedFactorAnalysis

__all__ = ["GeneralizedFactorAnalysis", "GeneralizedFactorAnalysisFit"]
