"""Planted tables with every kind of column, and their likelihood in plain SciPy."""

import dataclasses

import numpy as np
from scipy import special, stats

import probdr

KINDS = ["normal", "lognormal", "student_t", "bernoulli", "ordinal", "categorical", "poisson", "negative_binomial"]
LEVELS = {"bernoulli": [0, 1], "ordinal": [1, 2, 3, 5], "categorical": [0, 1, 2]}


@dataclasses.dataclass
class Planted:
    """Parameters under the Fit's names, for these likelihoods."""

    likelihoods: list
    mean: np.ndarray
    loadings: np.ndarray
    coefficients: np.ndarray
    noise_variance: np.ndarray
    dispersion: np.ndarray
    degrees_of_freedom: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def at_random(cls, rng, likelihoods, k=2, n_covariates=0):
        d, owners = len(likelihoods), owners_of(likelihoods)
        kinds = np.array(likelihoods)
        of_outputs = kinds[owners]
        sizes = np.where(np.isin(of_outputs, list(LEVELS)), 1.2, 0.6)[:, None]
        values = (
            rng.normal(size=(len(owners), 1 + n_covariates + k))
            * np.c_[0.5 + 0 * sizes, 0.5 * np.ones((len(owners), n_covariates)), np.tile(sizes, k)]
        )
        values[:, 0] = np.where(of_outputs == "ordinal", 0, values[:, 0] + np.isin(of_outputs, KINDS[-2:]))
        for j in np.flatnonzero(kinds == "categorical"):
            values[owners == j] -= values[owners == j].mean(axis=0)
        thresholds = (np.array([-1.5, 0, 1.5]) + 0.5 * rng.normal(size=(d, 1))) * (kinds == "ordinal")[:, None]
        return cls(
            list(likelihoods),
            values[:, 0],
            values[:, 1 + n_covariates :],
            values[:, 1 : 1 + n_covariates],
            rng.uniform(0.4, 0.8, d) ** 2 * np.isin(kinds, KINDS[:3]),
            rng.uniform(0.2, 0.8, d) * (kinds == "negative_binomial"),
            rng.uniform(3, 8, d) * (kinds == "student_t"),
            thresholds if "ordinal" in likelihoods else thresholds[:, :0],
        )

    @classmethod
    def of_fit(cls, fit):
        fields = (np.asarray(getattr(fit, own.name), float) for own in dataclasses.fields(cls)[1:])
        return cls(list(fit.likelihoods.values()), *fields)

    @property
    def levels(self):
        return {j: LEVELS[name] for j, name in enumerate(self.likelihoods) if name in LEVELS}

    def as_fit(self, like):
        """In the place of the parameters of a Fit of these likelihoods."""
        return like.replace(**{own.name: getattr(self, own.name) for own in dataclasses.fields(self)[1:]})

    def distributions(self, z, covariates=None, offset=0.0, errors=0.0):
        """For each column, a SciPy distribution of its cells at (n, k) coordinates, or the (n, levels) chances."""
        eta = self.mean + z @ self.loadings.T + (0 if covariates is None else covariates @ self.coefficients.T)
        eta, owners = eta + np.reshape(offset, (-1, 1)), owners_of(self.likelihoods)
        for j, name in enumerate(self.likelihoods):
            own, scale, size = (
                eta[:, owners == j],
                np.sqrt(self.noise_variance[j] + errors**2),
                1 / (self.dispersion[j] or 1),
            )
            one = own[:, 0]
            if name == "ordinal":
                yield -np.diff(special.expit(own - np.r_[-np.inf, self.thresholds[j], np.inf]))
            elif name in LEVELS:
                yield special.softmax(own if name == "categorical" else np.c_[0 * one, one], axis=1)
            elif name in KINDS[-2:]:
                yield (
                    stats.poisson(np.exp(one)) if name == "poisson" else stats.nbinom(size, size / (size + np.exp(one)))
                )
            elif name == "lognormal":
                yield stats.lognorm(self.noise_variance[j] ** 0.5, scale=np.exp(one))
            else:
                yield stats.norm(one, scale) if name == "normal" else stats.t(self.degrees_of_freedom[j], one, scale)

    def simulate(self, rng, n, missing=0.0, **parts):
        """A Table, and its true coordinates."""
        z, columns = rng.normal(size=(n, self.loadings.shape[1])), []
        for name, own in zip(self.likelihoods, self.distributions(z, **parts), strict=True):
            is_levels = name in LEVELS
            columns.append(
                np.array(LEVELS[name])[rng.multinomial(1, own).argmax(axis=1)]
                if is_levels
                else own.rvs(random_state=rng)
            )
        x = np.where(rng.random((n, len(columns))) < missing, np.nan, np.column_stack(columns))
        return probdr.Table(x, levels=self.levels or None, **parts), z

    def on_a_fitted_grid(self, row, **parts):
        """One row's log-likelihood, from grids that close in on its posterior, however narrow that is."""
        centre, width = 0, np.ones(self.loadings.shape[1])
        for n_points in (31, 31, 71):
            z, weights, score = self.on_a_grid(row, n_points, centre, width, **parts)
            centre = weights @ z
            width = np.maximum(1.2 * np.sqrt(weights @ (z - centre) ** 2), width / 5)
        return score

    def on_a_grid(self, row, n_points=121, centre=0, width=1, **parts):
        """The points of a fine grid, their posterior weights given one row, and its log-likelihood."""
        axis, k = np.linspace(-6, 6, n_points), self.loadings.shape[1]
        z = centre + width * np.stack(np.meshgrid(*[axis] * k), axis=-1).reshape(-1, k)
        logs = stats.norm.logpdf(z).sum(axis=1) + np.log(np.ones(k) * width * (axis[1] - axis[0])).sum()
        for name, own, cell in zip(self.likelihoods, self.distributions(z, **parts), row, strict=True):
            if cell == cell and name in LEVELS:
                logs += np.log(own[:, LEVELS[name].index(cell)] + 1e-300)
            elif cell == cell:
                logs += own.logpmf(cell) if name in KINDS[-2:] else own.logpdf(cell)
        return z, special.softmax(logs), special.logsumexp(logs)


def owners_of(likelihoods):
    """The column of each output."""
    return np.repeat(np.arange(len(likelihoods)), [3 if name == "categorical" else 1 for name in likelihoods])
