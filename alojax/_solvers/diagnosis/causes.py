"""The message for a failed fit. Each check returns a cause and its remedy, or None, and the first cause is reported."""

import functools

import numpy as np

from ..._backend.precision import eps, working_dtype
from ..._data.status import Status
from ..._inputs.sizes import is_hessian_free
from . import conditioning, coupled, functions
from .case import Case, Evidence, diagnose
from .separation import separation

_HEADLINES = {
    Status.NOT_CONVERGED: "The fit did not converge.",
    Status.SINGULAR: "The fit is not determined to three digits.",
    Status.NOT_FINITE: "The fit met a value that is NaN or infinite.",
}
_UNEXAMINED = {
    Status.NOT_CONVERGED: "The objective may have no minimum, as with separable classes, or a kink that needs a prox.",
    Status.SINGULAR: "Columns may be nearly collinear, or a kernel too smooth.",
    Status.NOT_FINITE: "The loss or the penalty may overflow.",
}
"""Generic causes, for a call that has no single model and data set to examine."""
_WITHOUT_HESSIAN = (
    "With this many outputs the solver uses conjugate gradients, which need a penalty that is not tiny, and a smooth "
    "loss that does not overflow. Strengthen the penalty, or add a ridge."
)
_NOTHING_FOUND = (
    "No separation, kink, overflow or collinearity was found, so the problem is too ill-conditioned for the solver. "
    "Strengthen the penalty, or add a ridge."
)


def cause_of(status: Status, case: Case | None = None) -> str:
    """Why a fit failed, and what to do."""
    cause = diagnose(case, functools.partial(_first_cause, status=status, rounding=eps()))
    cause = cause or f"{_UNEXAMINED[status]} Call fit with this model, whose warning names the cause."
    single = " Float64 may help: jax.config.update('jax_enable_x64', True)." * (working_dtype() == np.float32)
    return f"{_HEADLINES[status]} {cause}{single}"


def _first_cause(evidence: Evidence, status: Status, rounding: float) -> str:
    """Conclusive checks come before heuristic ones, and cheap ones before those that run the solver."""
    if is_hessian_free(evidence.model, evidence.data.X.shape, evidence.data.outputs):
        return separation(evidence) or _WITHOUT_HESSIAN
    finders = [
        functions.overflow,
        coupled.absent_class,
        coupled.absorbed_columns,
        coupled.without_minimum,
        separation,
        functions.kink_in_loss,
        functions.kink_in_penalty,
    ]
    finders += [functions.overflow_on_the_way] * (status == Status.NOT_FINITE)
    finders += [conditioning.runaway, conditioning.smooth_kernel, conditioning.too_many_columns]
    finders += [lambda evidence: conditioning.collinearity(evidence, rounding), conditioning.scales]
    return next((cause for find in finders if (cause := find(evidence))), _NOTHING_FOUND)
