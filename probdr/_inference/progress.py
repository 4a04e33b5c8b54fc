"""Progress bars."""

import sys
from typing import Any


def progress_bar(total: int, label: str, wanted: bool) -> Any:
    """A bar that appears only on a terminal or in a notebook, and only once a run has proved long."""
    in_notebook = "ipykernel" in sys.modules
    if in_notebook:
        from tqdm.auto import tqdm
    else:
        from tqdm import tqdm
    shown = wanted and (in_notebook or sys.stderr.isatty())
    return tqdm(total=total, desc=label, disable=not shown, delay=1.0, leave=False)
