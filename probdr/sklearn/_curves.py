"""The estimator of the Gaussian process latent variable model."""

from typing import Any, ClassVar

from probdr._models import gplvm
from probdr.sklearn._adapter import Invertible, Iterative, Scored, field


class GPLVM(Iterative, Invertible, Scored, model=gplvm.GPLVM):
    """`probdr.GPLVM`, which takes NaN cells. With no `random_state`, its steps use a fixed set of draws."""

    _takes_gaps: ClassVar = True
    _is_random: ClassVar = True

    embedding_ = field("coordinates")
    relevance_ = field("relevance")
    noise_variance_ = field("noise_variance")
    mean_ = field("mean")

    def _key(self) -> Any:
        return None if self.random_state is None else super()._key()
