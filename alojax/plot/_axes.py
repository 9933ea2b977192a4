"""What the pictures have in common: colours, scales and marks."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's colours, which readers with a colour deficiency can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
BLUE, ORANGE, GREEN, RED = COLOURS[:4]

CHOSEN: dict[str, Any] = {"marker": "*", "ms": 14, "ls": "", "color": ORANGE, "mec": "black", "mew": 0.6, "zorder": 5}
UNRELIABLE: dict[str, Any] = {"marker": "o", "ms": 5, "ls": "", "color": RED, "mfc": "white", "zorder": 3}
REFITTED: dict[str, Any] = {"marker": "s", "ms": 4.5, "ls": "", "color": GREEN, "zorder": 3}

_WIDE_RANGE, _MOST_DOTS = 30, 60


def axes_for(name: str, result: object, kinds: dict[type, str], ax: Axes | None) -> Axes:
    """Check that ``result`` is one of the ``kinds``, each with the call that makes it, and give the axes to draw on."""
    if not isinstance(result, tuple(kinds)):
        raise ValueError(
            f"plot.{name} got a {type(result).__name__}, and draws a {' or '.join(kind.__name__ for kind in kinds)}. "
            f"Pass the result of {' or '.join(kinds.values())}."
        )
    return new_axes() if ax is None else ax


def new_axes() -> Axes:
    return plt.subplots(figsize=(6, 3.8), layout="constrained")[1]


def is_wide(values: np.ndarray) -> bool:
    """Whether the values need a logarithmic scale."""
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() > _WIDE_RANGE * finite.min())


def risk_axis(ax: Axes, risks: np.ndarray) -> None:
    """Label and scale the vertical axis."""
    ax.set_ylabel("held-out risk")
    ax.set_yscale("log" if is_wide(risks) else "linear")
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)


def mark(ax: Axes, x: np.ndarray, y: np.ndarray, where: np.ndarray, label: str, style: dict[str, Any]) -> None:
    """Mark some of the points. If there are none, the legend gets no entry."""
    if where.any():
        ax.plot(x[where], y[where], label=label, **style)


def mark_failures(ax: Axes, x: np.ndarray, values: np.ndarray) -> None:
    """Draw a cross at the bottom of the axes wherever a value is NaN."""
    style = {"marker": "x", "ls": "", "color": RED, "transform": ax.get_xaxis_transform()}
    mark(ax, x, np.full(len(x), 0.03), np.isnan(values), "failed", style)


def line(ax: Axes, x: np.ndarray, y: np.ndarray, label: str | None = None) -> None:
    """The main curve, with a dot at each point unless those would run together."""
    ax.plot(x, y, marker="o" * (len(x) <= _MOST_DOTS), ms=3, lw=1.3, color=BLUE, label=label)


def short(value: float, digits: int = 3) -> str:
    """A number rounded to so many digits, and written out unless it is very large or small."""
    return f"{float(f'{value:.{digits}g}'):g}"


def legend(ax: Axes, **place: Any) -> None:
    """A legend, if anything has a label."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", framealpha=0.9, edgecolor="none", **place)
