"""The Bayesian Gaussian process latent variable model."""

from probdr._models.gplvm.fit import GPLVMFit
from probdr._models.gplvm.model import GPLVM

__all__ = ["GPLVM", "GPLVMFit"]
