"""Saving and loading: one .npz file of arrays, with a JSON header that says how they fit together."""

from probdr._io.files import load, save
from probdr._io.migrations import FORMAT_VERSION

__all__ = ["FORMAT_VERSION", "load", "save"]
