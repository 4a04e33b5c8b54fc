"""How a statistic of the data is judged against those of its replicates, and the checks that every kind of data has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

FALSE_ALARMS = 0.005
"""For each check, shared among all that it tests (Bonferroni). There are about ten checks."""
FEWEST_CELLS = 10
"""A column or a pair of columns that has fewer is not judged."""
_LEAST_SHARE_OF_OUTLIERS, _LEAST_SPREAD_OF_NOISE = 0.1, 0.3
_TRIMMED = 0.05


class Check(NamedTuple):
    """One statistic, for each of several things, such as the columns.

    Attributes:
        name: One of those that `report.KINDS` lists.
        labels: Of the things.
        sizes: How far each is from its replicates, in units of the least that matters.
        is_flagged: Whether that is both over 1 and beyond chance.
        columns, rows: Those at fault, worst first.
        fault: What is wrong, as a sentence.
    """

    name: str
    labels: Sequence[Any]
    sizes: np.ndarray
    is_flagged: np.ndarray
    columns: list[Any]
    rows: list[Any]
    fault: str


class Verdict(NamedTuple):
    """For each thing: the data's statistic, the replicates' mean, and the last two of `Check`'s numbers."""

    observed: np.ndarray
    expected: np.ndarray
    sizes: np.ndarray
    is_flagged: np.ndarray

    @property
    def culprits(self) -> np.ndarray:
        """The positions of those that are flagged, worst first."""
        return worst_first(self.sizes, self.is_flagged)

    @property
    def worst(self) -> int:
        return int(np.lexsort((self.sizes, self.is_flagged))[-1])

    def excusing(self, is_excused: np.ndarray) -> "Verdict":
        """Without the things that another check has explained."""
        return self._replace(sizes=np.where(is_excused, 0, self.sizes), is_flagged=self.is_flagged & ~is_excused)


def judge(ours: Any, theirs: Any, least: float, *, side: int = 0) -> Verdict:
    """Compare (draws, things) statistics of the data with those of the replicates. NaN is not judged.

    The posterior predictive p-value is the chance that their difference under one draw has the other sign (Gelman, Meng
    and Stern, 1996). The difference is taken to be normal, as a few draws could not show so small a chance directly.

    Args:
        least: The smallest mean difference that matters.
        side: 1 if only an excess is a fault, −1 if only a shortfall, and 0 if either is.
    """
    from scipy.special import stdtrit

    ours, theirs = np.broadcast_arrays(ours, theirs)
    n_draws, differences = len(ours), np.nan_to_num(ours - theirs)
    excess = np.maximum(side * differences.mean(axis=0), 0) if side else np.abs(differences.mean(axis=0))
    bar = stdtrit(n_draws - 1, 1 - FALSE_ALARMS / max(excess.size, 1) / (1 if side else 2))
    is_beyond_chance = excess > bar * differences.std(axis=0, ddof=1) * (1 + 1 / n_draws) ** 0.5
    return Verdict(ours.mean(axis=0), theirs.mean(axis=0), excess / least, is_beyond_chance & (excess > least))


def find_outliers(scores: np.ndarray, their_largest: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, Verdict]:
    """The rows whose (n,) scores pass those of every replicate's rows, and whether they matter in each column.

    They do if they hold a tenth more than their share of that column of the (n, m) `squares`.
    """
    is_wild, totals = scores > their_largest.max(), squares.sum(axis=0)
    shares, fair = squares[is_wild].sum(axis=0) / np.where(totals > 0, totals, 1), np.full(len(totals), is_wild.mean())
    sizes = np.maximum(shares - fair, 0) / _LEAST_SHARE_OF_OUTLIERS
    return worst_first(scores, is_wild), Verdict(shares, fair, sizes, sizes > 1)


def judge_noise_levels(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, Verdict]:
    """From the (draws, n) log mean squared residuals of n groups: the noisiest, and whether they differ too much.

    The statistic is their variance, once the extremes are drawn in, which leaves outliers to their own check.
    """

    def spread(logs: np.ndarray) -> np.ndarray:
        return np.clip(logs, *np.quantile(logs, [_TRIMMED, 1 - _TRIMMED], axis=1, keepdims=True)).var(axis=1)[:, None]

    levels = ours.mean(axis=0)
    noisiest = worst_first(levels, levels >= min(np.quantile(theirs, 0.99), levels.max()))
    return noisiest, judge(spread(ours), spread(theirs), _LEAST_SPREAD_OF_NOISE, side=1)


def worst_first(sizes: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(is_kept)
    return places[np.argsort(-sizes[places], kind="stable")]


def pick(labels: Sequence[Any], places: Any) -> list[Any]:
    """The labels at these positions, each once."""
    return [labels[place] for place in dict.fromkeys(np.ravel(places).tolist())]


def in_worst(culprits: Sequence[Any], label: Any) -> str:
    """Introduces the figures of one column, unless it is the only one named."""
    return f"in {label!r}, " if len(culprits) > 1 else ""


def safe_log(values: np.ndarray) -> np.ndarray:
    """Of mean squared residuals, which an exact fit makes zero."""
    return np.log(np.maximum(values, 1e-6))
