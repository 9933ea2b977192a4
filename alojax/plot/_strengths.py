"""Risks and coefficients against the penalty's strength."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .. import Model, Path
from ._axes import CHOSEN, COLOURS, UNRELIABLE, axes_for, legend, line, mark, mark_failures, risk_axis, short

_DF_TICKS = 6
_CAUTIOUS = CHOSEN | {"marker": "D", "ms": 6.5, "color": "white", "mew": 1.2, "zorder": 4}


def risk(path: Path, *, ax: Axes | None = None) -> Axes:
    """The risk against the strength, with the degrees of freedom along the top.

    It marks the best strength, the one-standard-error choice, and the risks that are unreliable or failed. Bars reach
    one standard error each way. A path has one at its best strength, and with ``uncertainty="all"`` at each.
    """
    ax, order = axes_for("risk", path, {Path: "path"}, ax), np.argsort(np.asarray(path.strengths))
    strengths, risks, df, reliable = (
        np.asarray(array)[order] for array in (path.strengths, path.risks, path.df, path.reliable)
    )
    se = np.full(len(order), np.nan) if path.se is None else np.asarray(path.se)[order]
    line(ax, strengths, risks)
    if (known := np.isfinite(se)).any():
        bars = (strengths[known], risks[known], se[known])
        ax.errorbar(*bars, fmt="none", ecolor="0.6", lw=0.9, capsize=2, zorder=1, label="± 1 standard error")
    mark(ax, strengths, risks, ~reliable & ~np.isnan(risks), "unreliable", UNRELIABLE)
    mark_failures(ax, strengths, risks)

    for name, model, style in (("best", path.best, CHOSEN), ("one-SE choice", path.one_se, _CAUTIOUS)):
        strength = _strength_of(model)
        caveat = "" if reliable[strengths == strength].all() else ", unreliable"
        mark(ax, strengths, risks, strengths == strength, f"{name}: {short(strength)}{caveat}", style)

    _strength_axes(ax, strengths, df)
    risk_axis(ax, risks)
    legend(ax)
    return ax


def coefficients(path: Path, *, ax: Axes | None = None, labelled: int = 6) -> Axes:
    """Each coefficient against the strength, with lines at the best strength and the one-standard-error choice.

    Parameters
    ----------
    labelled
        How many get a colour and a name: the largest at the best strength. Names are those of a data frame's columns.
    """
    ax, order = axes_for("coefficients", path, {Path: "path"}, ax), np.argsort(np.asarray(path.strengths))
    strengths, coefs, df = (np.asarray(array)[order] for array in (path.strengths, path.coefs, path.df))
    shape, coefs, best = coefs.shape[1:], coefs.reshape(len(order), -1), _strength_of(path.best)
    # Under a kernel there is a coefficient per row, and the columns' names are not theirs.
    columns = path.columns if path.best.kernel is None else None

    # Ties, as among the zeros of a lasso, go to the coefficient that grows largest.
    sizes = abs(np.nan_to_num(coefs))
    ranked = np.lexsort((-sizes.max(axis=0), -sizes[np.argmax(strengths == best)]))[: sizes.any(axis=0).sum()]
    for place, index in enumerate(ranked[:labelled]):
        column, *output = np.unravel_index(index, shape)
        name = f"coef {column}" if columns is None else str(columns[column])
        name += f", output {output[0]}" if output else ""
        dashes = ("-", "--", "-.")[place // len(COLOURS) % 3]
        ax.plot(strengths, coefs[:, index], dashes, color=COLOURS[place % len(COLOURS)], lw=1.6, label=_literal(name))
    ax.plot(strengths, coefs[:, ranked[labelled:]], color="0.78", lw=0.7, zorder=1)
    ax.axhline(0, color="0.3", lw=0.6)
    for strength, dashes, name in ((best, "--", "best"), (_strength_of(path.one_se), ":", "one-SE choice")):
        if np.isfinite(strength):
            ax.axvline(strength, ls=dashes, color="black", lw=0.9, label=name)

    _strength_axes(ax, strengths, df)
    ax.set_ylabel("coefficient")
    legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def _strength_of(model: Model | None) -> float:
    return np.nan if model is None or model.penalty is None else float(model.penalty.strength)


def _literal(name: str) -> str:
    """A name that matplotlib neither reads as mathematics nor, for a leading underscore, leaves out of the legend."""
    return " " * name.startswith("_") + name.replace("$", r"\$")


def _strength_axes(ax: Axes, strengths: np.ndarray, df: np.ndarray) -> None:
    """The rising strengths along the bottom, and their degrees of freedom along the top."""
    if strengths[0] > 0:
        ax.set_xscale("log")
    elif strengths[-1] > 0:
        ax.set_xscale("symlog", linthresh=strengths[strengths > 0][0])
        ax.set_xlim(left=-0.2 * strengths[strengths > 0][0])
    ax.set_xlabel("penalty strength")
    if (known := np.flatnonzero(np.isfinite(df))).size:
        places = (scale := ax.xaxis.get_transform()).transform(strengths[known])
        wanted = np.linspace(places[0], places[-1], _DF_TICKS)
        ticks = known[np.unique(abs(places - wanted[:, None]).argmin(axis=1))]
        top: Any = ax.secondary_xaxis("top") if strengths[0] > 0 else ax.twiny()
        if strengths[0] == 0:  # a secondary axis does not follow this scale
            top.set_xscale("function", functions=(scale.transform, scale.inverted().transform))
            top.set_xlim(ax.get_xlim())
        top.set_xticks(strengths[ticks], [f"{value:.{int(value < 100)}f}" for value in df[ticks]])
        top.tick_params(which="minor", top=False, labeltop=False)
        top.set_xlabel("degrees of freedom")
