"""Factor analysis."""

from probdr._models.linear_latent.factor_analysis.model import FactorAnalysis, FactorAnalysisFit

__all__ = ["FactorAnalysis", "FactorAnalysisFit"]
