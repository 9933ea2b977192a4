"""Plots of the models that a grid or a search tried."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, PowerNorm
from matplotlib.ticker import MaxNLocator

from .. import Grid, Tuned
from ._axes import (
    CHOSEN,
    RED,
    REFITTED,
    UNRELIABLE,
    axes_for,
    is_wide,
    legend,
    line,
    mark,
    mark_failures,
    risk_axis,
    short,
)

_RESULTS, _MOST_TICKS = ("risk", "df", "status", "reliable"), 9


def grid(grid: Grid, *, x: str | None = None, y: str | None = None, ax: Axes | None = None) -> Axes:
    """A heat map of the risk over two hyperparameters. It marks the best model, and those unreliable or failed.

    Parameters
    ----------
    x, y
        Names from ``grid.table()``; by default the first two. Where more vary, a cell shows the best of its models.
    """
    ax, table = axes_for("grid", grid, {Grid: "grid"}, ax), grid.table()
    x, y = _two_names([name for name in table if name not in _RESULTS], x, y)
    (across, columns), (up, rows) = (np.unique(table[name], return_inverse=True) for name in (x, y))
    risks, best = table["risk"], grid.best_index

    # Each cell shows the best of its models: that whose risk is nearest to the best of all.
    order = np.argsort(abs(risks - risks[best or 0]), kind="stable")
    shown = order[np.unique((rows * len(across) + columns)[order], return_index=True)[1]]
    cells = np.full((len(up), len(across)), np.nan)
    cells[rows[shown], columns[shown]] = risks[shown]
    rising = best is not None and risks[best] > np.nanmin(risks)
    # Differences near the best matter most, and get most of the colours.
    norm = LogNorm() if is_wide(cells) else PowerNorm(2 if rising else 0.5)
    image = ax.imshow(cells, origin="lower", aspect="auto", norm=norm, cmap="viridis" if rising else "viridis_r")
    levels = None if best is None else norm.inverse(np.linspace(0, 1, 5))
    ax.figure.colorbar(image, ax=ax, label="held-out risk", ticks=levels, format="{x:.4g}").minorticks_off()

    visible, failed = np.isin(np.arange(len(risks)), shown), np.isnan(risks)
    mark(ax, columns, rows, np.arange(len(risks)) == best, "best", CHOSEN | {"color": "white"})
    mark(ax, columns, rows, visible & ~failed & ~table["reliable"], "unreliable", UNRELIABLE)
    mark(ax, columns, rows, visible & failed, "failed", {"marker": "x", "ls": "", "color": RED})
    for axis, name, values in ((ax.xaxis, x, across), (ax.yaxis, y, up)):
        ticks = np.arange(0, len(values), -(-len(values) // _MOST_TICKS))
        axis.set_ticks(ticks, [short(value) if values.dtype.kind == "f" else value for value in values[ticks]])
        axis.set_label_text(name)
    legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0.2)
    return ax


def history(tuned: Tuned, *, ax: Axes | None = None) -> Axes:
    """The risk of each model that `tune` tried: against its strength or, with ``over``, in the order tried.

    It marks the choice, with its standard error, and the risks that were checked by refits. Under the rule ``"min"``,
    a point that is better than the choice is a value of ALO that refits did not bear out.
    """
    ax, risks = axes_for("history", tuned, {Tuned: "tune"}, ax), np.asarray(tuned.history["risk"])
    value, se = float(tuned.risk.value), tuned.risk.se
    if "strength" in tuned.history and tuned.model.penalty is not None:
        x, chosen = tuned.history["strength"], float(tuned.model.penalty.strength)
        ax.set(xscale="log", xlabel="penalty strength")
    else:
        x = np.arange(1, len(risks) + 1)
        chosen = x[np.argsort(abs(risks - value), kind="stable")[0]]
        ax.set_xlabel("trial")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))

    line(ax, x, risks, "tried")
    mark(ax, x, risks, tuned.history["refitted"] > 0, "checked by refits", REFITTED)
    mark_failures(ax, x, risks)
    if np.isfinite(value):
        ax.plot(chosen, value, label=f"chosen, risk {short(value, 4)}", **CHOSEN)
    if se is not None and np.isfinite(se):
        ax.axhspan(value - float(se), value + float(se), color="0.5", alpha=0.15, lw=0, label="± 1 standard error")
    risk_axis(ax, risks)
    legend(ax)
    return ax


def _two_names(varied: list[str], x: str | None, y: str | None) -> tuple[str, str]:
    """The hyperparameters for the two axes. One that is not given is the first that varies and is not taken."""
    others = (name for name in varied if name not in (x, y))
    x, y = x or next(others, ""), y or next(others, "")
    if x == y or not {x, y} <= set(varied):
        raise ValueError(
            f"A heat map needs two hyperparameters that vary, and this grid varies {varied}. Name two of those as x "
            "and y or, for the strength alone, draw a path with plot.risk."
        )
    return x, y
