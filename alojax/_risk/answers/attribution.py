"""The effect of each training row on each prediction."""

from typing import Literal

from ..._backend.arrays import Array
from ..._backend.choice import is_transforming
from ..._backend.compilation import compiled
from ..._data.frames import columns_of
from ..._data.types import ArrayLike, MatrixLike, Numbers
from ..._inputs.checks import Inputs, checked
from ..._inputs.entry import NewRows, checked_new_rows, entry_point
from ..._inputs.sizes import require_memory, shortfall
from ..._inputs.splits import as_groups
from ..._model.model import Model
from ..._solvers.diagnosis.case import Case
from ..._solvers.options import Options
from .held_out_fits import HeldOutFits, Outcome, Request, as_tolerance, backend_to_refit, warn_if_fits_unreliable

_COPIES = 4
"""How many arrays of the result's size are held at once: its chunks, their join, and two for estimating its error."""
_USUAL_TOLERANCE = 0.05


@entry_point
def attribution(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    X_new: MatrixLike,
    *,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    tol: float | Literal["auto"] | None = "auto",
) -> Array:
    """How far each new row's linear prediction moves when each training row is dropped.

    Each held-out fit starts as ALO's Newton step, which gives the rescaled influence functions of Rubinstein and
    Hopkins (2025). They are exact for the squared loss with a quadratic penalty or none. For other models, rows are
    refitted until the entries are accurate. Under ``jit``, ``vmap`` and ``grad`` nothing is refitted, and an ℓ1
    penalty's support is held fixed. Other arguments are those of `alo`.

    Parameters
    ----------
    X_new
        The rows to predict, with the columns of X. Their offset would change nothing.
    groups
        A label per row. A row is then dropped with its group, so the rows of a group have equal entries.
    tol
        Refit until the estimated error of each new row's entries is within this share of their ℓ2 norm. 0 refits every
        row, and None gives plain ALO. ``"auto"`` is 0.05 or, under a transformation, None.

    Returns
    -------
    Array
        (new rows, training rows): the prediction without the row, minus that with it. With K outputs it has a last axis
        of length K. A row whose refit fails has NaN.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If a fit failed, or with ``tol=None`` if `alo` would not be ``reliable``, unless the call is traced.
    """
    concrete = not is_transforming()
    usual = _USUAL_TOLERANCE if concrete else None
    tolerance = usual if tol == "auto" else as_tolerance(tol)
    with backend_to_refit("attribution", tolerance):
        inputs = checked(model, X, y, weights, offset)
        data = inputs.data
        new, split = checked_new_rows(X_new, None, X, None, data), as_groups(groups, len(data.y))
        require_memory(inputs.model, data.X, data.outputs, exact=True)
        if lack := shortfall(new.X, _COPIES * data.offset.size, 0):
            raise ValueError(
                f"The effects of {len(data.y)} rows on {len(new.offset)} predictions need {lack}. Give fewer new rows."
            )
        options = Options(exact=True, ties=concrete)
        request = Request(bool(frequency), split and split.sets, tolerance, concrete, options)
        found, outcome = _attribution(inputs, new, request)
        warn_if_fits_unreliable(outcome, Case(inputs.model, data, columns_of(X)), tolerance)
    return found


@compiled
def _attribution(inputs: Inputs, new: NewRows, request: Request) -> tuple[Array, Outcome]:
    fits = HeldOutFits(inputs, request, watched=new)
    return fits.changes(new), fits.outcome
