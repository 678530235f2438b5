"""Pictures of chains, models and training runs. Each function returns its Matplotlib figure.

In a notebook, assign the figure or end the line with a semicolon, or it is shown twice.
"""

from .chains import dashboard
from .images import film_strip, filters, samples
from .models import energy_landscape, history, principal_components

__all__ = [
    "dashboard",
    "energy_landscape",
    "film_strip",
    "filters",
    "history",
    "principal_components",
    "samples",
]
