"""Progress bars."""

import importlib
import sys
from typing import Any


def progress_bar(total: int, label: str, wanted: bool) -> Any:
    """A bar that appears only on a terminal or in a notebook, and only once a run has proved long."""
    in_notebook = "ipykernel" in sys.modules
    tqdm = importlib.import_module("tqdm.auto" if in_notebook else "tqdm").tqdm
    shown = wanted and (in_notebook or sys.stderr.isatty())
    return tqdm(total=total, desc=label, disable=not shown, delay=1.0, leave=False)
