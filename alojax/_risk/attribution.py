"""The effect of each training row on each prediction."""

from .._backend.arrays import Array
from .._backend.choice import is_transforming
from .._backend.compilation import compiled
from .._data.frames import columns_of
from .._data.types import ArrayLike, MatrixLike, Numbers
from .._inputs.checks import Inputs, checked
from .._inputs.entry import entry_point
from .._inputs.new_rows import NewRows, checked_new_rows
from .._inputs.sizes import require_memory, shortfall
from .._inputs.splits import as_groups
from .._model.model import Model
from .._solvers.diagnosis.case import Case
from .._solvers.options import Options
from .held_out_fits import HeldOutFits, Outcome, Request, as_tolerance, backend_to_refit, warn_if_doubtful

_COPIES = 3
"""Of the result: in chunks, joined, and in JAX's memory."""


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
    tol: float | None = None,
) -> Array:
    """How far each new row's linear prediction moves when each training row is dropped, from one fit.

    Each held-out fit is ALO's Newton step, which makes these the rescaled influence functions of Rubinstein and Hopkins
    (2025). They are exact for the squared loss with a quadratic penalty or none. Under an ℓ1 penalty they hold the
    support fixed. Without a ``tol`` it works under ``jit``, ``vmap`` and ``grad``. Other arguments are those of `alo`.

    Parameters
    ----------
    X_new
        The rows to predict, with the columns of X. Their offset would change nothing.
    groups
        A label per row. A row is then dropped with its group, so the rows of a group have equal entries.
    tol
        Refit the rows that matter, as `loo` does for this tolerance, which is of the risk and not of each entry. 0
        refits them all.

    Returns
    -------
    Array
        (new rows, training rows): the prediction without the row, minus that with it. With K outputs it has a last axis
        of length K.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If a fit failed, or `alo` would not be ``reliable``, unless the call is traced.
    """
    tolerance, concrete = as_tolerance(tol), not is_transforming()
    with backend_to_refit("attribution", tolerance):
        inputs = checked(model, X, y, weights, offset)
        data = inputs.data
        new, split = checked_new_rows(X_new, None, X, data), as_groups(groups, len(data.y))
        require_memory(inputs.model, data.X, data.outputs, exact=True)
        if lack := shortfall(new.X, _COPIES * data.offset.size, 0):
            raise ValueError(
                f"The effects of {len(data.y)} rows on {len(new.offset)} predictions need {lack}. Give fewer new rows."
            )
        options = Options(exact=True, ties=concrete)
        request = Request(bool(frequency), split and split.sets, tolerance, concrete, options)
        found, outcome = _attribution(inputs, new, request)
        warn_if_doubtful(outcome, Case(inputs.model, data, columns_of(X)), tolerance)
    return found


@compiled
def _attribution(inputs: Inputs, new: NewRows, request: Request) -> tuple[Array, Outcome]:
    fits = HeldOutFits(inputs, request)
    return fits.over(new, lambda predictions, changes: changes), fits.outcome
