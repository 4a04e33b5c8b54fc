"""Probabilistic dimensionality reduction in JAX: embeddings with error bars."""

from probdr import linalg, losses, metrics, plot, symmetries, testing
from probdr._core.limits import set_memory_limit
from probdr._core.status import ConvergenceWarning, DataWarning, Info, Status
from probdr._data.annotated import Table
from probdr._data.counts import Counts
from probdr._data.distances import Distances
from probdr._data.labels import Labels
from probdr._data.masked import Masked
from probdr._data.moments import Moments
from probdr._data.neighbors import Neighbors
from probdr._data.pairs import Pairs
from probdr._data.ratings import Ratings
from probdr._inference.calibration import Calibration, calibrate
from probdr._inference.criticism import Criticism, Finding, criticize
from probdr._inference.default import infer
from probdr._inference.diagnostics import Diagnostics
from probdr._inference.mcmc import gibbs, nuts
from probdr._inference.parallel import ParallelAnalysis, parallel_analysis
from probdr._inference.posterior import Posterior
from probdr._inference.prior import sample_prior
from probdr._inference.resampling import bootstrap
from probdr._inference.selection import Selection, select
from probdr._inference.validation import Validation, validate
from probdr._inference.variational import laplace, svi
from probdr._io import load, save
from probdr._models.factorization.ratings import MatrixFactorization, MatrixFactorizationFit
from probdr._models.factorization.topics import LatentDirichletAllocation, LatentDirichletAllocationFit
from probdr._models.framework.embedding import Embedding
from probdr._models.framework.fit import Fit
from probdr._models.framework.model import Model
from probdr._models.framework.prediction import Prediction
from probdr._models.general.fit import LatentFit
from probdr._models.general.model import LatentModel
from probdr._models.gplvm import GPLVM, GPLVMFit
from probdr._models.linear.cca import CCA, CCAFit, Significance
from probdr._models.linear.features import FeatureSelection, FeatureSelectionFit
from probdr._models.linear.fisher import FisherDiscriminant, FisherDiscriminantFit
from probdr._models.linear.ica import ICA, ICAFit
from probdr._models.linear.pca import PCA, PCAFit
from probdr._models.linear.projection import RandomProjection, RandomProjectionFit
from probdr._models.linear_latent.factor_analysis import FactorAnalysis, FactorAnalysisFit
from probdr._models.linear_latent.generalized import GeneralizedFactorAnalysis, GeneralizedFactorAnalysisFit
from probdr._models.linear_latent.grouped import GroupFactorAnalysis, GroupFactorAnalysisFit
from probdr._models.linear_latent.pcca import PCCA, PCCAFit
from probdr._models.linear_latent.ppca import PPCA, PPCAFit
from probdr._models.manifold.classical import ClassicalMDS, ClassicalMDSFit
from probdr._models.manifold.isomap import Isomap, IsomapFit
from probdr._models.manifold.kernel_pca import KernelPCA, KernelPCAFit
from probdr._models.manifold.lle import LLE, LLEFit
from probdr._models.manifold.mds import MDS, MDSFit
from probdr._models.manifold.mvu import MVU, MVUFit
from probdr._models.manifold.tsne import TSNE, TSNEFit
from probdr._models.manifold.umap import UMAP, UMAPFit
from probdr._models.metric.mmc import MMC, MMCFit
from probdr._models.metric.neighbors import LMNN, NCA, LMNNFit, NCAFit
from probdr._models.metric.pull_push import PullPush, PullPushFit

__version__ = "0.1.0"

__all__ = [
    "CCA",
    "GPLVM",
    "ICA",
    "LLE",
    "LMNN",
    "MDS",
    "MMC",
    "MVU",
    "NCA",
    "PCA",
    "PCCA",
    "PPCA",
    "TSNE",
    "UMAP",
    "CCAFit",
    "Calibration",
    "ClassicalMDS",
    "ClassicalMDSFit",
    "ConvergenceWarning",
    "Counts",
    "Criticism",
    "DataWarning",
    "Diagnostics",
    "Distances",
    "Embedding",
    "FactorAnalysis",
    "FactorAnalysisFit",
    "FeatureSelection",
    "FeatureSelectionFit",
    "Finding",
    "FisherDiscriminant",
    "FisherDiscriminantFit",
    "Fit",
    "GPLVMFit",
    "GeneralizedFactorAnalysis",
    "GeneralizedFactorAnalysisFit",
    "GroupFactorAnalysis",
    "GroupFactorAnalysisFit",
    "ICAFit",
    "Info",
    "Isomap",
    "IsomapFit",
    "KernelPCA",
    "KernelPCAFit",
    "LLEFit",
    "LMNNFit",
    "Labels",
    "LatentDirichletAllocation",
    "LatentDirichletAllocationFit",
    "LatentFit",
    "LatentModel",
    "MDSFit",
    "MMCFit",
    "MVUFit",
    "Masked",
    "MatrixFactorization",
    "MatrixFactorizationFit",
    "Model",
    "Moments",
    "NCAFit",
    "Neighbors",
    "PCAFit",
    "PCCAFit",
    "PPCAFit",
    "Pairs",
    "ParallelAnalysis",
    "Posterior",
    "Prediction",
    "PullPush",
    "PullPushFit",
    "RandomProjection",
    "RandomProjectionFit",
    "Ratings",
    "Selection",
    "Significance",
    "Status",
    "TSNEFit",
    "Table",
    "UMAPFit",
    "Validation",
    "bootstrap",
    "calibrate",
    "criticize",
    "gibbs",
    "infer",
    "laplace",
    "linalg",
    "load",
    "losses",
    "metrics",
    "nuts",
    "parallel_analysis",
    "plot",
    "sample_prior",
    "save",
    "select",
    "set_memory_limit",
    "svi",
    "symmetries",
    "testing",
    "validate",
]


def __getattr__(name: str) -> object:
    """`probdr.sklearn` needs scikit-learn, so it is imported when it is first asked for."""
    if name != "sklearn":
        raise AttributeError(f"module 'probdr' has no attribute {name!r}")
    return __import__("probdr.sklearn").sklearn
