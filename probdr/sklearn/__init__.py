"""probdr's models as scikit-learn estimators, under the same names.

Each takes its model's settings and a `random_state`, and holds its Fit as `fit_`. float32 input is worked on in
float32, and anything else in float64, whatever JAX's configuration.

>>> from sklearn.datasets import load_wine
>>> from probdr.sklearn import PCA
>>> pca = PCA(2, standardize=True).fit(load_wine().data)
>>> pca.explained_variance_ratio_.round(3), type(pca.fit_).__name__
(array([0.362, 0.192]), 'PCAFit')
"""

from probdr._core.extras import import_extra as _import_extra

_import_extra("sklearn", "sklearn")

from probdr.sklearn._curves import GPLVM
from probdr.sklearn._linear import ICA, PCA, PPCA, FactorAnalysis, RandomProjection
from probdr.sklearn._maps import LLE, MDS, MVU, TSNE, UMAP, ClassicalMDS, Isomap, KernelPCA
from probdr.sklearn._mixed import GeneralizedFactorAnalysis, GroupFactorAnalysis
from probdr.sklearn._supervised import LMNN, MMC, NCA, FeatureSelection, FisherDiscriminant, PullPush
from probdr.sklearn._topics import LatentDirichletAllocation
from probdr.sklearn._views import CCA, PCCA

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
    "ClassicalMDS",
    "FactorAnalysis",
    "FeatureSelection",
    "FisherDiscriminant",
    "GeneralizedFactorAnalysis",
    "GroupFactorAnalysis",
    "Isomap",
    "KernelPCA",
    "LatentDirichletAllocation",
    "PullPush",
    "RandomProjection",
]

_OUR_NAMES = {
    "FastICA": "ICA",
    "GaussianRandomProjection": "RandomProjection",
    "IncrementalPCA": "PCA",
    "LinearDiscriminantAnalysis": "FisherDiscriminant",
    "LocallyLinearEmbedding": "LLE",
    "NeighborhoodComponentsAnalysis": "NCA",
    "SelectKBest": "FeatureSelection",
    "SparseRandomProjection": "RandomProjection",
}


def __getattr__(name: str) -> object:
    if name in _OUR_NAMES:  # An import statement would drop an AttributeError's message.
        raise ImportError(f"probdr has {name} under another name: from probdr.sklearn import {_OUR_NAMES[name]}")
    raise AttributeError(f"module 'probdr.sklearn' has no attribute {name!r}")
