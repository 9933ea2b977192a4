"""The fields of `Risk`, as a base class. The modules that its methods call import this one, which avoids a cycle."""

from typing import Any

import equinox as eqx

from ..._backend.arrays import Array
from ..._inputs.entry import Result
from ..._model.builtin_metric import Metric
from ..._model.function import as_pytree
from ..._model.links import Link
from ..._model.loss import Loss
from ..._solvers.fit import Fit
from .diagnostics import Diagnostics
from .metric_identity import Fingerprint
from .observations import Observations
from .variance import VarianceComponents


class RiskFields(Result):
    """The fields of `Risk`, which documents the public ones."""

    value: Array
    predictions: Array
    pointwise: Array | None
    influence: Array | None
    leverage: Array | None
    df: Array | None
    refitted: Array
    fit: Fit | None
    status: Array
    reliable: Array
    _y: Array
    _tested: Array
    """Each row's weight if it was held out, and otherwise 0."""
    _diagnostics: Diagnostics
    _variance: VarianceComponents | None
    monte_carlo_error: Array | None = None
    _link: Link | None = None
    _by_default: bool = eqx.field(static=True, default=False)
    """Whether the metric is the loss's own."""
    _loss: Loss | None = eqx.field(static=True, default=None)
    """The model's loss, for `metrics.deviance`. It is static, since Equinox files list a risk's arrays in order."""
    shared: Array | None = None
    _metric: Metric | str | None = eqx.field(static=True, default=None)
    """The `identity_of` the metric."""
    _observations: Observations | None = eqx.field(static=True, default=None)
    _fingerprint: Fingerprint | None = eqx.field(static=True, default=None)
    _optimism: Array | None = None
    """After a search over many hyperparameters, what to add to ``value`` for the true risk."""
    _unguarded: bool = eqx.field(static=True, default=False)
    """Whether that search had too few rows for its hyperparameters, and did not stop early."""
    _missing: Array | None = None
    """The rows whose labels were NaN. ``_y`` has a valid label in their place."""
    _folds: Array | None = None
    """The number of folds, if a search reports k-fold in place of leave-one-out. Otherwise None or 0."""

    def _row_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of one row's label and of its prediction."""
        return self._y.shape[self._tested.ndim :], self.predictions.shape[self._tested.ndim :]

    def _required_loss(self) -> Any:
        if self._loss is None:
            raise ValueError(
                "This risk has no loss to take the deviance of: it is a black box's, or was stored without its loss, "
                "or that had traced parameters. Give the loss itself, or estimate the risk with metrics.deviance."
            )
        return as_pytree(self._loss)
