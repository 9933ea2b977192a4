"""The risk as a function of the number of training rows."""

import functools

import equinox as eqx
import jax
import numpy as np

from .. import metrics
from .._backend.arrays import Array, xp
from .._backend.choice import is_traced
from .._backend.random import as_key
from .._cv.black_box import holds_classes
from .._data.domain import require_count
from .._data.status import ConvergenceWarning, warn
from .._data.stored import Stored
from .._data.types import ArrayLike, BlackBox, Key, MatrixLike, Numbers
from .._inputs.entry import entry_point, result_method
from .._model.builtin_metric import Metric
from .._model.links import Identity
from .._model.metric import MetricLike, OwnMetric, orientation
from .._model.model import Model
from .._risk.results.metric_identity import by_metric
from .bag import Scores, extrapolated, orders, score_bag
from .base import Base
from .boxes import as_base
from .sizes import as_sizes, default_sizes, require_room, train_and_test_rows


class Curve(Stored):
    """One entry per size.

    Attributes
    ----------
    sizes
        Numbers of training rows.
    risks
        The held-out risk of the bag's pooled predictions; NaN where a member's fit failed.
    se
        Its standard error over the test rows or their groups, for these subsets. None for a pooled metric, a median of
        means, leave-one-out or ``uncertainty=False``.
    greater_is_better
        Whether the metric is one to maximize.
    """

    sizes: Array
    risks: Array
    se: Array | None
    _single: Array | None
    _bags: int = eqx.field(static=True)
    greater_is_better: bool = eqx.field(static=True, default=False)
    _metric: Metric | str | None = eqx.field(static=True, default=None)

    @result_method
    def extrapolate(self, bags: float = np.inf) -> Array:
        """The risks that another number of ``bags`` would have, by the method of Du, Patil, Roeder and Kuchibhotla."""
        if self._single is None or self._bags < 2:
            raise ValueError("Extrapolation needs a regression's mean squared error, with bags of at least 2.")
        if not bags >= 1:
            raise ValueError(f"bags is {bags!r}, and must be at least 1.")
        return extrapolated(self.risks, self._single, self._bags, bags)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.risks) != 1:
            return eqx.tree_pformat(self)
        sizes, risks = np.asarray(self.sizes), np.asarray(self.risks)
        ranked = np.argsort(risks)[: np.count_nonzero(~np.isnan(risks))]
        shown = np.concatenate([np.linspace(0, len(sizes) - 1, 7).round().astype(int), ranked[:1], ranked[-1:]])
        failed = f", of which {len(risks) - len(ranked)} failed" * (len(ranked) < len(risks))
        title = f"Curve of {len(sizes)} sizes{by_metric(self._metric)}{failed}, bags of {self._bags}"
        lines = [title, f"{'size':>10}{'risk':>12}"]
        for index in np.unique(shown):
            se = "" if self.se is None else f" ± {np.asarray(self.se)[index]:.2g}"
            lines.append(f"{sizes[index]:10d}{risks[index]:12.6g}{se}")
        return "\n".join(lines)


def extrapolates(base: Base, blocks: int) -> bool:
    """Whether `extrapolated` holds: the risk is the mean squared error of the members' mean."""
    averages_means = isinstance(base.metric.link, Identity) and base.classes is None
    metric = base.metric.metric
    is_squared = metric.loss.quadratic if isinstance(metric, OwnMetric) else metric is metrics.squared_error
    return is_squared and averages_means and blocks == 1


def as_curve(sizes: np.ndarray, scores: Scores, base: Base, bags: int, blocks: int = 1) -> Curve:
    single = scores.single if extrapolates(base, blocks) else None
    return Curve(
        xp.asarray(sizes), scores.bagged, scores.se, single, bags, orientation(base.metric) < 0, base.metric_name
    )


@entry_point
def learning_curve(
    model: Model | BlackBox,
    X: MatrixLike,
    y: ArrayLike,
    *,
    sizes: ArrayLike | None = None,
    bags: int = 1,
    test: Numbers | None = None,
    key: Key = 0,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    groups: ArrayLike | None = None,
    uncertainty: bool = True,
) -> Curve:
    """The held-out risk of a model trained on random subsets of several sizes.

    Subsets are nested, drawn without replacement, and stratified if y holds classes. The strength is the same at every
    size. Least squares with a plain ridge or no penalty gets all sizes from one pass. It works under ``jit``, ``vmap``
    and ``grad``. Other arguments are those of `holdout`.

    Parameters
    ----------
    sizes
        Numbers of training rows. By default, up to 40 from √n to all that are not tested on.
    bags
        How many subsets of each size to train on. The risk is that of their mean prediction.
    test
        A share of the rows or a boolean mask. By default n / log n rows, or fewer if ``sizes`` need them.
    groups
        A label per row. A group is wholly tested on, wholly in a subset, or not in it at all, so each subset has the
        nearest number of rows to its size that whole groups make. Standard errors are by group.

    Warns
    -----
    ConvergenceWarning
        If the risk is NaN at some sizes, unless the call is traced.
    """
    base, wanted, key = as_base(model, X, y, weights, offset, metric, groups), as_sizes(sizes), as_key(key)
    bags, rows, classes = require_count("bags", bags), len(base.data.y), holds_classes(model)
    pool, tested = train_and_test_rows(base.data, test, wanted, key, classes, base.clusters)
    room = len(pool) if is_traced((base.data.weights, pool)) else int(xp.count_nonzero(base.data.weights[pool]))
    wanted = default_sizes(rows, room, base.groups) if wanted is None else wanted
    require_room(wanted, room, rows, len(tested))

    distinct, position = np.unique(wanted, return_inverse=True)
    members = orders(base, pool, bags, key, classes)
    predict = functools.partial(base.on_subsets, sizes=distinct, rows=tested)
    scores = score_bag(base, predict, members, tested, len(distinct), uncertainty=bool(uncertainty))
    scores = jax.tree.map(lambda array: array[position], scores)
    if not is_traced(scores) and (failed := wanted[np.isnan(scores.bagged)]).size:
        warn(
            f"The risk is NaN at {failed.size} of {wanted.size} sizes, from {failed.min()} to {failed.max()}, where a "
            "fit or the metric failed. So few rows may need a penalty; fit that many to see the cause.",
            ConvergenceWarning,
        )
    return as_curve(wanted, scores, base, bags)
