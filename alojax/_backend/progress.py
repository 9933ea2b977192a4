"""Progress bars."""

from typing import Any

from tqdm import tqdm

_DELAY = 1.0


def progress(description: str, total: int | None = None, unit: str = "strengths") -> "tqdm[Any]":
    """A count that appears on a terminal once the work has taken a second."""
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=_DELAY, leave=False, disable=None)
