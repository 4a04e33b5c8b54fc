"""The topic model."""

from typing import Any, ClassVar

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import Tags
from sklearn.utils.validation import check_non_negative

from probdr._models.factorization import topics
from probdr.sklearn._adapter import Iterative, field


class LatentDirichletAllocation(Iterative, model=topics.LatentDirichletAllocation):
    """`probdr.LatentDirichletAllocation`, in place of scikit-learn's. `n_components=None` is 10.

    The rows of `components_` add up to 1, where scikit-learn's are counts.
    """

    _usual_size: ClassVar = 10
    _takes_sparse: ClassVar = True
    _is_random: ClassVar = True

    components_ = field("topics")
    doc_topic_prior_ = field("doc_topic_prior")
    topic_word_prior_ = field("topic_word_prior")

    def perplexity(self, X: Any) -> float:
        """Of half of each document's tokens, given the other half. The halves depend on X alone."""
        return float(self._apply(lambda fit, x: fit.perplexity(x, key=0), X))

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-probability of a token, which is minus the logarithm of `perplexity`."""
        return -float(np.log(self.perplexity(X)))

    def _as_input(self, x: Any, *, training: bool) -> Any:
        if isinstance(x, np.ndarray) or issparse(x):
            check_non_negative(x, type(self).__name__)
        return x

    def _most(self, shape: tuple[int, ...], y: Any) -> int:
        return self._usual_size

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags
