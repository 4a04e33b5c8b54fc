"""Models as users would write them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import probdr


def normal(name, scale, *shape):
    return numpyro.sample(name, dist.Normal(0, scale).expand(shape).to_event())


class CountFactors(probdr.LatentModel):
    width: float = 1.0
    mean_scale: float = 3.0

    symmetry = probdr.symmetries.Rotation("loadings")

    def prior(self, d):
        return {
            "mean": normal("mean", self.mean_scale, d),
            "loadings": normal("loadings", self.width, d, self.n_components),
        }

    def decode(self, parameters, z):
        return dist.Poisson(jnp.exp(parameters["mean"] + parameters["loadings"] @ z))


class GammaFactors(CountFactors):
    """Positive cells, whose shape is constrained to be positive too."""

    def prior(self, d):
        return super().prior(d) | {"shape": numpyro.sample("shape", dist.LogNormal(1.5, 0.5).expand([d]).to_event())}

    def decode(self, parameters, z):
        shape = parameters["shape"]
        return dist.Gamma(shape, shape * jnp.exp(-parameters["mean"] - parameters["loadings"] @ z))


class BinaryFactors(CountFactors):
    """The two-parameter logistic model of item response theory."""

    def decode(self, parameters, z):
        return dist.Bernoulli(logits=parameters["mean"] + parameters["loadings"] @ z)


class OwnPPCA(probdr.LatentModel):
    """`PPCA(k, prior_scale=0.8, noise_prior_scale=0.6)`, whose prior on the mean is set from the rows."""

    centre: jax.Array
    spread: float

    symmetry = probdr.symmetries.Rotation("loadings")

    @classmethod
    def like_the_built_in(cls, k, x):
        return cls(k, np.nanmean(x, axis=0), np.sqrt(np.nanvar(x, axis=0, ddof=1).sum()))

    def prior(self, d):
        return {
            "mean": numpyro.sample("mean", dist.Normal(self.centre, self.spread).to_event()),
            "loadings": normal("loadings", 0.8, d, self.n_components),
            "noise_variance": numpyro.sample("noise", dist.HalfNormal(0.6)) ** 2,
        }

    def decode(self, parameters, z):
        return dist.Normal(parameters["mean"] + parameters["loadings"] @ z, jnp.sqrt(parameters["noise_variance"]))


def planted_counts(rng, n=60, d=6, k=2, width=0.6):
    """Counts, and their true coordinates, mean and loadings."""
    z, mean, loadings = rng.normal(size=(n, k)), 1 + rng.normal(size=d), width * rng.normal(size=(d, k))
    return rng.poisson(np.exp(mean + z @ loadings.T)).astype(float), z, mean, loadings


class NormalFactors(CountFactors):
    """Factor analysis, for the contract suite."""

    def prior(self, d):
        return super().prior(d) | {"noise": numpyro.sample("noise", dist.LogNormal(0, 1).expand([d]).to_event())}

    def decode(self, parameters, z):
        return dist.Normal(parameters["mean"] + parameters["loadings"] @ z, parameters["noise"])


def with_sites(model, d, **sites):
    """A LatentFit that has these values of the sample sites."""
    return model._as_fit(probdr.Info(np.int32(0), np.int32(0), np.float32(0)), None, sites, d)
