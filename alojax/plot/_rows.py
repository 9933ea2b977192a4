"""Plots of each row's influence, and of the risk against the number of rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .. import Curve, Monotonized, Risk
from ._axes import BLUE, CHOSEN, RED, REFITTED, axes_for, legend, line, mark, mark_failures, risk_axis


def influence(risk: Risk, *, ax: Axes | None = None, labelled: int = 5, names: Iterable[object] | None = None) -> Axes:
    """How far each row's prediction moves when the row is held out; with several outputs, the farthest.

    Parameters
    ----------
    labelled
        How many of the most influential rows to name.
    names
        One per row, such as a data frame's index. By default, the rows' positions.
    """
    ax = axes_for("influence", risk, {Risk: "alo or loo"}, ax)
    if risk.influence is None:
        raise ValueError(
            "This risk has no influence: it is a black box's, or one of many targets' from tune_each. Estimate it for "
            "a Model, or give tune_each uncertainty=True."
        )
    rows = np.arange(len(risk.influence))
    moves, refitted = (np.asarray(each).reshape(len(rows), -1).max(axis=1) for each in (risk.influence, risk.refitted))
    names = list(rows if names is None else names)
    if len(names) != len(rows):
        raise ValueError(f"names has {len(names)} entries, but the risk has {len(rows)} rows. Give one per row.")

    ax.vlines(rows, 0, moves, color=BLUE, lw=0.7, alpha=0.6)
    ax.plot(rows, moves, "o", ms=2.2, color=BLUE)
    mark(ax, rows, moves, refitted & ~refitted.all(), "refitted", REFITTED)
    # A row that k-fold or a holdout never tested has no influence, and has not failed.
    mark_failures(ax, rows, moves if risk.status else np.zeros(len(rows)))
    for row in np.argsort(-moves)[: min(labelled, np.count_nonzero(moves > 0))]:
        place: dict[str, Any] = {"xytext": (0, 4), "textcoords": "offset points", "ha": "center"}
        ax.annotate(str(names[row]), (row, moves[row]), fontsize="small", parse_math=False, **place)
    ax.margins(x=0.03, y=0.1)
    ax.set(xlabel="row", ylabel="change in prediction when held out", ylim=(0, None))
    legend(ax)
    return ax


def learning_curve(result: Curve | Monotonized, *, ax: Axes | None = None) -> Axes:
    """The risk against the number of training rows, and its monotonized profile: the best at any size up to each.

    For the result of `monotonize`, it also marks the size chosen. The profile is optimistic, as any least of many is.
    """
    ax = axes_for("learning_curve", result, {Curve: "learning_curve", Monotonized: "monotonize"}, ax)
    curve = result.curve if isinstance(result, Monotonized) else result
    order = np.argsort(np.asarray(curve.sizes))
    sizes, risks = np.asarray(curve.sizes)[order], np.asarray(curve.risks)[order]

    line(ax, sizes, risks, "at each size")
    if curve.se is not None:
        se = np.asarray(curve.se)[order]
        ax.fill_between(sizes, risks - se, risks + se, color=BLUE, alpha=0.18, lw=0, label="± 1 standard error")
    profile = (np.fmax if curve.greater_is_better else np.fmin).accumulate(risks)
    ax.plot(sizes, profile, ls="--", lw=1.6, color=RED, label="monotonized")
    if isinstance(result, Monotonized):
        mark(ax, sizes, risks, sizes == result.size, f"chosen: {result.size} rows", CHOSEN)
    mark_failures(ax, sizes, risks)
    ax.set_xlabel("training rows")
    risk_axis(ax, risks)
    legend(ax)
    return ax
