"""Each model's `Density` is its `generative`, by the change of variables, with no sampling.

A density may leave out the directions of the model's symmetry, and may give coordinates that move nothing a normal
density of their own. So at its highest along those, it must differ by one constant from the log-joint of the sites plus
the log-volume that the position and the symmetry span among them.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from mixed_tables import Planted
from numpyro.infer.util import log_density
from own_models import GammaFactors
from scipy import stats
from scipy.spatial.distance import pdist
from support import planted, planted_ratings, planted_topics, punch, two_views

import probdr
from probdr._models.factorization.ratings.gibbs import SPARE_FREEDOM
from probdr._models.factorization.topics.coordinates import log_variates

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore::probdr.DataWarning", "ignore::probdr.ConvergenceWarning"),
]


def density_of(model, *data):
    rows = model._read(*data)
    return model._density(rows, model._solve(rows, key=jax.random.key(0)))


def joint_of(model, *data):
    return jax.jit(lambda sites: log_density(model.generative, data, {}, sites)[0])


def free_entries(sites):
    """One vector, with only the lower triangle of a covariance."""
    return ravel_pytree(
        {name: own[np.tril_indices(len(own))] if "covar" in name else own for name, own in sites.items()}
    )[0]


def orbit(sites, turning, shifting):
    """The directions in which the sites move as z turns in each plane, or as a map shifts along each axis."""
    k, still = sites[turning[0]].shape[-1] if turning else 0, {name: 0 * own for name, own in sites.items()}
    planes = [np.outer(a, b) - np.outer(b, a) for a, b in itertools.combinations(np.eye(k), 2)]
    moves = [{name: sites[name] @ plane for name in turning} for plane in planes]
    moves += [{name: still[name] + axis[None]} for name in shifting for axis in np.eye(k)]
    return [free_entries(still | move) for move in moves]


def discrepancies(density, read, log_joint, turning=(), shifting=()):
    read, slope = jax.jit(read), jax.jit(jax.value_and_grad(density.log_density))
    jacobian = jax.jit(jax.jacfwd(lambda position: free_entries(read(position))))
    positions = 0.7 * np.random.default_rng(1).normal(size=(4, density.size))
    _, sizes, axes = np.linalg.svd(jacobian(positions[0]))
    used, unused = np.split(axes, [np.count_nonzero(sizes > 1e-9 * sizes[0])])
    found = []
    for position in positions:
        if len(unused):
            pull = unused @ slope(position)[1]
            curvature = np.array([pull - unused @ slope(position + axis)[1] for axis in unused])
            position = position + np.linalg.solve(curvature, pull) @ unused
        sites = jax.device_get(read(position))
        span = np.column_stack([jacobian(position) @ used.T, *orbit(sites, turning, shifting)])
        found.append(slope(position)[0] - log_joint(sites) - np.linalg.slogdet(span)[1])
    return np.array(found)


def assert_constant(values):
    assert np.ptp(values) < 1e-5


def parameters_of(density):
    return lambda position: {name: own for name, own in density.read(position).items() if name != "scale"}


@pytest.mark.parametrize(
    ("model", "share"),
    [
        (probdr.PPCA(3), 0),
        (probdr.PPCA(2, standardize=True, prior_scale=0.7, noise_prior_scale=0.3), 0.15),
        (probdr.FactorAnalysis(2), 0.15),
        (probdr.FactorAnalysis(2, prior_scale=2.0, rotation="promax"), 0),
    ],
    ids=str,
)
def test_ppca_and_factor_analysis(rng, model, share):
    x = punch(rng, 3 * planted(rng, n=20, k=3), share)
    density = density_of(model, x)
    assert_constant(discrepancies(density, parameters_of(density), joint_of(model, x), ["loadings"]))


def test_the_comparison_fails_under_another_prior(rng):
    x = 3 * planted(rng, n=20, k=3)
    density, other = density_of(probdr.PPCA(3), x), joint_of(probdr.PPCA(3, noise_prior_scale=2.0), x)
    assert np.ptp(discrepancies(density, parameters_of(density), other, ["loadings"])) > 1e-3


@pytest.mark.parametrize("share", [0, 0.1])
def test_pcca(rng, share):
    model, views = probdr.PCCA(2), [punch(rng, 2 * view, share) for view in two_views(rng, 30)]
    density = density_of(model, *views)
    assert_constant(discrepancies(density, density.read, joint_of(model, *views), ["loadings", "loadings_y"]))


def test_mds(rng):
    model, weights = probdr.MDS(2), rng.uniform(0.5, 2, 28)
    distances = probdr.Distances(5 * np.abs(pdist(rng.normal(size=(8, 2))) + 0.2 * rng.normal(size=28)), weights)
    density = density_of(model, distances)

    def read(position):
        drawn = density.read(position)
        return {"z": drawn["coordinates"], "noise_variance": drawn["noise_variance"]}

    assert_constant(discrepancies(density, read, joint_of(model, distances), ["z"], ["z"]))


def test_ratings(rng):
    """The density has the priors' covariances integrated out: p(rest) = p(rest, Σ) / p(Σ | rest), at any Σ."""
    model, table = probdr.MatrixFactorization(2, prior_scale=0.8), planted_ratings(rng, 6, 5, share=0.9)[0]
    density, joint = density_of(model, table), joint_of(model, table)
    fixed = {
        "item_precision": np.eye(2),
        "item_slope": np.zeros(2),
        "item_bias_variance": 1.0,
        "user_bias_variance": 1.0,
    }

    def read(position):
        drawn, root = density.read(position), density.sweep.table.unit**0.5
        return {"z": drawn.pop("user_factors") / root, "item_factors": drawn.pop("item_factors") * root} | drawn

    def log_joint(sites):
        total = joint(sites | fixed)
        for rows in (np.c_[sites["item_factors"], sites["item_bias"]], sites["user_bias"][:, None]):
            identity = np.eye(rows.shape[1])
            total -= stats.invwishart.logpdf(identity, sum(rows.shape) + SPARE_FREEDOM, 0.64 * identity + rows.T @ rows)
        return total

    assert_constant(discrepancies(density, read, log_joint, ["z", "item_factors"]))


def test_topics(rng):
    """Each row of proportions is gamma variates over their total, which the density gives a gamma distribution."""
    model, x = probdr.LatentDirichletAllocation(2, topic_word_prior=None), planted_topics(rng, 5, 6, 2, 12)[0]
    density, joint = density_of(model, x), joint_of(model, x)
    counts = {"z": density.documents, "topics": density.topics}

    def concentrations(sites):
        return {"z": sites["doc_topic_prior"], "topics": jnp.full(6, sites["topic_word_prior"])}

    def read(position):
        *parts, priors, _ = density._split(position)
        sites = priors._asdict()
        for (name, prior), part in zip(concentrations(sites).items(), parts, strict=True):
            variates = jnp.exp(log_variates(part, counts[name] + prior[None]))
            sites |= {
                name: variates[:, :-1] / variates.sum(axis=1, keepdims=True),
                f"{name} total": variates.sum(axis=1),
            }
        return sites

    def log_joint(sites):
        whole = {name: np.c_[sites[name], 1 - sites[name].sum(axis=1)] for name in counts}
        shapes = {name: prior.sum() + counts[name].sum(axis=1) for name, prior in concentrations(sites).items()}
        return joint(sites | whole) + sum(
            stats.gamma.logpdf(sites[f"{name} total"], shapes[name]).sum() for name in counts
        )

    position = rng.normal(size=density.size)
    np.testing.assert_allclose(density.read(position)["topics"][:, :-1], read(position)["topics"])
    assert_constant(discrepancies(density, read, log_joint))


def test_a_users_own_model(rng):
    model, x = GammaFactors(3), punch(rng, np.exp(planted(rng, n=12, k=3) / 2), 0.1)
    density = density_of(model, x)

    def read(position):
        return density.read(position) | {"z": density.unfold(position)[1]}

    assert_constant(discrepancies(density, read, joint_of(model, x), ["loadings", "z"]))


def test_generalized_factor_analysis(rng):
    truth = Planted.at_random(rng, ["normal", "ordinal", "poisson"] * 2, n_covariates=1)
    model = probdr.GeneralizedFactorAnalysis(2, likelihood=truth.likelihoods)
    table = truth.simulate(rng, 12, 0.1, covariates=rng.normal(size=(12, 1)))[0]
    density = density_of(model, table).density

    def read(position):
        return density.read(position) | {"z": density.unfold(position)[1]}

    assert_constant(discrepancies(density, read, joint_of(model, table), ["free_loadings", "z"]))


def test_group_factor_analysis(rng):
    model, views = probdr.GroupFactorAnalysis(2), dict(zip("ab", np.hsplit(planted(rng, n=12), 2), strict=True))
    density = density_of(model, views).density

    def read(position):
        return density.read(position) | {"z": density.unfold(position)[1]}

    assert_constant(discrepancies(density, read, joint_of(model, views), []))


def test_no_model_with_a_density_is_left_out():
    models = [
        own(2)
        for own in vars(probdr).values()
        if isinstance(own, type) and hasattr(own, "generative") and own is not probdr.LatentModel
    ]
    names = {type(model).__name__ for model in models if "nuts" in model._capabilities.engines}
    linear = {"PPCA", "FactorAnalysis", "GeneralizedFactorAnalysis", "GroupFactorAnalysis", "PCCA"}
    assert names == {*linear, "MDS", "MatrixFactorization", "LatentDirichletAllocation"}
