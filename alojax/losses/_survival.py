"""Losses for times to an event, some of which are censored."""

from typing import NoReturn, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import Array, xp
from .._backend.precision import eps
from .._data.stored import final, replaced
from .._model.labels import LabelColumns
from .._model.links import Link, LogHazard
from .._model.loss import Loss
from .._model.shared import LogTime
from .._model.survival_labels import POSITIVE_SURVIVAL, STRATIFIED_SURVIVAL, SURVIVAL


@final
class Cox(Loss):
    """Cox's proportional hazards: minus the log of the partial likelihood, in which ``z`` is the log relative hazard.

    ``y`` has the columns (time, event), where the event is 1, or 0 if the time is censored. For delayed entry or
    columns that change in time it has (start, stop, event), and a row is at risk in ``(start, stop]``. The rows of one
    subject then leave together if they are given as ``groups``.

    The level of ``z`` is arbitrary, so every fit sets its intercept to give ``z`` a weighted mean of 0 on its own
    training rows. The default metric is this loss of all the held-out predictions together, per unit of weight.
    `Fit.survival` gives curves.

    Parameters
    ----------
    ties
        The rule for events at one time: ``"efron"`` or ``"breslow"``. Under Efron's, each takes the mean of their
        weights, as in R's ``coxph``. ``"efron_counts"`` is Efron's rule where a weight of 2 is a repeated row, and
        replaces ``"efron"`` in a call with ``frequency=True``. Times are tied if they differ by at most 1.5·10⁻⁸ of
        their size or, if that is less, of their range, so that timestamps stay distinct.
    strata
        Whether ``y`` has a last column that names each row's stratum: numbers or, in a data frame, text too. Each
        stratum has its own baseline hazard, and its rows are compared only with each other.
    """

    ties: str = eqx.field(static=True, default="efron")
    strata: bool = eqx.field(static=True, default=False)
    intercept = True
    arbitrary_level = True
    censored = True

    def __check_init__(self) -> None:
        if self.ties not in ("efron", "breslow", "efron_counts"):
            raise ValueError(f"Cox's ties is {self.ties!r}, and must be 'efron_counts', 'efron' or 'breslow'.")
        if not isinstance(self.strata, bool | np.bool_):
            raise ValueError("Cox's strata must be True or False. Give the strata themselves as the last column of y.")

    @property
    def label_columns(self) -> LabelColumns:  # type: ignore[override]
        return STRATIFIED_SURVIVAL if self.strata else SURVIVAL

    @property
    def tie_rule(self) -> str:
        return self.ties

    @property
    def link(self) -> Link:
        return LogHazard(bool(self.strata))

    def __call__(self, y: Array, z: Array) -> NoReturn:
        raise ValueError("Cox's loss compares the rows, and has no value for one. Give it to a Model, or as a metric.")

    def for_counts(self) -> Self:
        return replaced(self, ties="efron_counts") if self.ties == "efron" else self

    def location(self, y: Array) -> Array:
        return xp.zeros(len(y))


@final
class Weibull(Loss):
    """The Weibull model of accelerated failure time: minus the log of the density, or of the survival if censored.

    ``y`` has the columns (time, event), as for `Cox`. The survival is ``exp(−(time / exp(z)) ** (1 / scale))``, so a
    greater ``z`` is a longer life. `Fit.shared` holds the fitted scale, and `Fit.survival` gives curves.
    """

    label_columns = POSITIVE_SURVIVAL
    link = LogTime(1)
    arbitrary_level = True
    censored = True

    def __call__(self, y: Array, z: Array, shared: Array) -> Array:  # type: ignore[override]
        log_time, event, scale = jnp.log(y[..., 0]), y[..., 1], shared[..., 0]
        residual = (log_time - z) / scale
        return jnp.exp(residual) + event * (jnp.log(scale) + log_time - residual)

    def location(self, y: Array) -> Array:
        return xp.log(y[:, 0])

    def shared_start(self, y: Array, z: Array, weights: Array) -> Array:
        residuals = xp.where(weights > 0, self.location(y) - z, 0)
        spread = xp.sqrt(xp.vecdot(weights, residuals**2) / weights.sum(axis=-1))
        return xp.maximum(spread, residuals.max(axis=-1) / 8)[..., None] + eps()
