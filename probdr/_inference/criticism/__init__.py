"""Posterior predictive checks: whether a model could have produced the data that it was fitted to."""

from probdr._inference.criticism.report import Criticism, Finding, criticize

__all__ = ["Criticism", "Finding", "criticize"]
