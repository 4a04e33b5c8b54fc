"""The likelihoods of a cell given its linear predictor η, each for a block of columns of one kind."""

from probdr._models.linear_latent.families.base import Family
from probdr._models.linear_latent.families.continuous import LogNormal, Normal, StudentT
from probdr._models.linear_latent.families.counts import NegativeBinomial, Poisson
from probdr._models.linear_latent.families.levels import Bernoulli, Categorical, Ordinal

FAMILIES: dict[str, type[Family]] = {
    "normal": Normal,
    "lognormal": LogNormal,
    "student_t": StudentT,
    "bernoulli": Bernoulli,
    "ordinal": Ordinal,
    "categorical": Categorical,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
}
