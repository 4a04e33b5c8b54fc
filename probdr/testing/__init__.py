"""Checks for a model of your own."""

from probdr.testing._contract import check_model

__all__ = ["check_model"]
