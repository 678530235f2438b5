"""The progress bar of long calls."""

from typing import Any

from tqdm import tqdm


def progress_bar(total: int | None, description: str, unit: str, show: bool) -> Any:
    """A tqdm bar that appears only once the call has taken a second."""
    return tqdm(total=total, desc=description, unit=f" {unit}", disable=not show, delay=1.0)
