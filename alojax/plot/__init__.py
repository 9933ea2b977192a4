"""Pictures of results. They need matplotlib, which is the ``plot`` extra.

Each function draws on ``ax``, or on a new figure, and returns the axes. None changes matplotlib's settings.
"""

from ._calibration import calibration
from ._rows import influence, learning_curve
from ._searches import grid, history
from ._strengths import coefficients, risk

__all__ = ["calibration", "coefficients", "grid", "history", "influence", "learning_curve", "risk"]
