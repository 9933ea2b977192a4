"""Risks and coefficients against the penalty's strength."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from .. import Model, Path, Tuned
from .._data.types import SklearnEstimator
from ._axes import CHOSEN, COLOURS, UNRELIABLE, axes_for, legend, line, mark, mark_failures, new_axes, risk_axis, short
from ._searches import history

_DF_TICKS, _STRENGTH = 6, "penalty strength"
_NAMES = {"min": "best", "1se": "one-SE choice"}
_ONE_SE = CHOSEN | {"marker": "D", "ms": 6.5, "color": "white", "mew": 1.2, "zorder": 4}


class _MarkedStrength(NamedTuple):
    """A strength to mark."""

    name: str
    strength: float
    reliable: bool


class _PlottedRisks(NamedTuple):
    """What `risk` draws. The arrays have an entry per strength, and are NaN where nothing is known."""

    strengths: np.ndarray
    risks: np.ndarray
    se: np.ndarray
    df: np.ndarray
    reliable: np.ndarray
    choices: list[_MarkedStrength]
    label: str = _STRENGTH


def risk(path: Path | Tuned | SklearnEstimator, *, ax: Axes | None = None) -> Axes:
    """The risk against the strength, for a `Path`, a `Tuned`, or a fitted estimator or pipeline of `alojax.sklearn`.

    It marks the choice, and the risks that are unreliable or failed. Bars reach one standard error each way. A path
    has one at its best strength, and with ``uncertainty="all"`` at each. After a search over anything but one
    strength, a `Tuned` is drawn by `history`.
    """
    if isinstance(path, Tuned) and "strength" not in path.history:
        return history(path, ax=ax)
    if hasattr(path, "get_params"):
        curve, ax = _of_estimator(path), new_axes() if ax is None else ax
    else:
        ax = axes_for("risk", path, {Path: "path", Tuned: "tune"}, ax)
        curve = _of_tuned(path) if isinstance(path, Tuned) else _of_path(path)
    order = np.argsort(curve.strengths)
    strengths, risks, se, df, reliable = (array[order] for array in curve[:5])

    line(ax, strengths, risks)
    if (known := np.isfinite(se)).any():
        bars = (strengths[known], risks[known], se[known])
        ax.errorbar(*bars, fmt="none", ecolor="0.6", lw=0.9, capsize=2, zorder=1, label="± 1 standard error")
    mark(ax, strengths, risks, ~reliable & ~np.isnan(risks), "unreliable", UNRELIABLE)
    mark_failures(ax, strengths, risks)
    for name, strength, sound in curve.choices:
        label = f"{name}: {short(strength)}{'' if sound else ', unreliable'}"
        mark(ax, strengths, risks, strengths == strength, label, CHOSEN if name == _NAMES["min"] else _ONE_SE)

    _strength_axes(ax, strengths, df, curve.label)
    risk_axis(ax, risks)
    legend(ax)
    return ax


def _of_path(path: Path) -> _PlottedRisks:
    table = path.table()
    chosen = {_NAMES["min"]: _strength_of(path.best), _NAMES["1se"]: _strength_of(path.one_se)}
    choices = [
        _MarkedStrength(name, at, table["reliable"][table["strength"] == at].all()) for name, at in chosen.items()
    ]
    return _PlottedRisks(table["strength"], table["risk"], table["se"], table["df"], table["reliable"], choices)


def _of_tuned(tuned: Tuned) -> _PlottedRisks:
    choice = _MarkedStrength(_NAMES[tuned.rule], _strength_of(tuned.model), bool(tuned.risk.reliable))
    tried = tuned.history
    se = np.nan if tuned.risk.se is None else float(tuned.risk.se)
    return _with_choice(tried["strength"], tried["risk"], choice, float(tuned.risk.value), se)._replace(df=tried["df"])


def _of_estimator(estimator: Any) -> _PlottedRisks:
    """The risks of a fitted estimator or pipeline, against scikit-learn's ``alpha`` if it has one."""
    while hasattr(estimator, "steps"):
        estimator = estimator[-1]
    in_alphas = hasattr(estimator, "alphas_")
    strengths = getattr(estimator, "alphas_" if in_alphas else "strengths_", None)
    if strengths is None or np.ndim(estimator.risks_) != 1:
        raise ValueError(
            f"plot.risk got a {type(estimator).__name__} with no risks by strength. Pass a fitted estimator of "
            "alojax.sklearn that tuned one strength."
        )
    chosen = estimator.alpha_ if in_alphas else _strength_of(estimator.model_)
    choice = _MarkedStrength(_NAMES[estimator.rule], chosen, estimator.reliable_)
    curve = _with_choice(strengths, estimator.risks_, choice, estimator.risk_, estimator.risk_se_)
    return curve._replace(label="alpha") if in_alphas else curve


def _with_choice(
    strengths: np.ndarray, risks: np.ndarray, choice: _MarkedStrength, value: float, se: float
) -> _PlottedRisks:
    """The risks of a search. Only the chosen strength has a standard error and a flag of reliability."""
    here = np.isclose(strengths, choice.strength, rtol=1e-6, atol=0)
    strengths, risks = np.where(here, choice.strength, strengths), np.where(here, value, risks)
    unknown = np.full(len(here), np.nan)
    return _PlottedRisks(strengths, risks, np.where(here, se, np.nan), unknown, ~here | choice.reliable, [choice])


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


def _strength_axes(ax: Axes, strengths: np.ndarray, df: np.ndarray, label: str = _STRENGTH) -> None:
    """The rising strengths along the bottom, and their degrees of freedom along the top."""
    if strengths[0] > 0:
        ax.set_xscale("log")
    elif strengths[-1] > 0:
        ax.set_xscale("symlog", linthresh=strengths[strengths > 0][0])
        ax.set_xlim(left=-0.2 * strengths[strengths > 0][0])
    ax.set_xlabel(label)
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
