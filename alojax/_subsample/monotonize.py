"""Choose how many rows to train on, so that more data never hurts."""

from typing import Self

import equinox as eqx
import jax
import numpy as np

from .._backend.arrays import Array, to_backend, xp
from .._backend.choice import is_traced
from .._backend.random import as_key
from .._cv.black_box import holds_classes, is_estimator
from .._data.arrays import as_matrix, to_working_precision
from .._data.domain import require_count
from .._data.names import in_fitted_order
from .._data.status import ConvergenceWarning, ReliabilityWarning, warn
from .._data.stored import replaced
from .._data.types import ArrayLike, BlackBox, Key, MatrixLike, Numbers
from .._inputs.entry import Call, Named, entry_point, result_method
from .._model.metric import MetricLike, orientation
from .._model.model import Model
from .._solvers.fit import Fit, in_kernel_terms, warn_if_failed
from .bag import extrapolated, orders, score_bag
from .base import Base, Member, Predict, ballots, elected
from .boxes import as_base
from .candidates import Candidates, loo_candidates, one_step_candidates, zero_step_candidates
from .curve import Curve, as_curve, extrapolates
from .models import ModelBase
from .sizes import as_sizes, default_sizes, require_room, train_and_test_rows, usual_test_size

_EVERY_SIZE = 2048
"""On up to so many rows every size is tried, if one pass gives them all."""


class Monotonized(Named):
    """A bag trained at the best size.

    It has no risk of its own: the least of a curve is optimistic. Score it on fresh rows.

    Attributes
    ----------
    size, second_size
        The number of rows in each member's subset, or 0 for the null predictor; and that in its one-step correction.
        With groups, each member has the nearest number that whole groups make.
    curve
        What the choice was made on. With one step, each size has the risk of its best correction.
    select
        ``"loo"`` or ``"holdout"``.
    coef, intercept
        The bag's, if the base is a `Model` or a linear scikit-learn regressor, and otherwise None.
    """

    size: int = eqx.field(static=True)
    second_size: int = eqx.field(static=True)
    curve: Curve
    select: str = eqx.field(static=True)
    coef: Array | None
    intercept: Array | None
    _linear: Fit | None
    _others: tuple[Predict, ...]
    _classes: Array | None

    @result_method
    def predict(self, X: MatrixLike, offset: Numbers | None = None) -> Array:
        """The members' mean prediction, which for a `Model` is z, or their most common label."""
        X = in_fitted_order(self.columns, X)
        if offset is not None and self._others:
            raise ValueError("A black box takes no offset. Make it a column of X, or use a Model.")
        parts = [] if self._linear is None else [to_backend(self._linear.predict(X, offset))]
        if self._others:
            votes = sum(ballots(xp.asarray(predict(X), float), self._classes) for predict in self._others)
            parts.append(elected(xp.divide(votes, len(self._others)), self._classes))
        return sum(parts[1:], parts[0])

    def _made_by(self, call: Call) -> Self:
        # The bag predicts z and needs no link, which may be a lambda that cannot be pickled.
        linear = self._linear and replaced(self._linear._made_by(call), columns=None, _link=None)
        return replaced(self, columns=call.columns, _linear=linear)

    def __repr__(self) -> str:
        choice = f"{self.curve._bags} fits on {self.size} rows each" if self.size else "the null predictor"
        step = f", corrected on {self.second_size} others" * (self.second_size > 0)
        way = "leave-one-out" if self.select == "loo" else "a test set"
        return f"Monotonized: {choice}{step}, chosen by {way}. The best risk below is optimistic.\n{self.curve}"


@entry_point
def monotonize(
    model: Model | BlackBox,
    X: MatrixLike,
    y: ArrayLike,
    *,
    steps: int = 0,
    bags: int = 10,
    select: str | None = None,
    blocks: int = 1,
    sizes: ArrayLike | None = None,
    test: Numbers | None = None,
    pilot: int | None = None,
    key: Key = 0,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    groups: ArrayLike | None = None,
) -> Monotonized:
    """Train a bag on subsets of the size that predicts best, which near p = n can be far less than all the rows.

    These are the zero-step and one-step procedures of Patil, Kuchibhotla, Wei and Rinaldo (2022). The null predictor is
    a candidate too, and a size whose fit fails loses. It runs from the host, and cannot be transformed by JAX. Other
    arguments are those of `learning_curve`.

    Parameters
    ----------
    steps
        1 adds a least-norm fit to each member's residuals on other rows, and chooses both sizes. For regression only.
    select
        ``"holdout"`` scores on a test set. ``"loo"`` scores the bag's exact leave-one-out predictions, and gives up no
        rows; it needs the squared loss with a quadratic penalty or none, and is then the default unless ``steps``,
        ``blocks``, ``test`` or ``groups`` is given, or the model standardizes. Unless a ridge removes the peak, it
        skips subsets of p ± √p rows for p columns, whose residuals can all be small by chance.
    blocks
        Above 1, a risk is the median of the means of so many blocks of rows or groups, which resists outliers. Try 5.
    pilot
        Choose from this many members, by extrapolating their squared error to ``bags``. Fewer than 5 choose poorly.

    Warns
    -----
    ConvergenceWarning
        If every size failed.
    ReliabilityWarning
        If ``sizes`` leave few rows to test on, or copies of rows would favour interpolation.
    """
    base, wanted, key = as_base(model, X, y, weights, offset, metric, groups), as_sizes(sizes), as_key(key)
    if is_traced((model, base.data, key)):
        raise ValueError("monotonize adapts as it goes, so it cannot run under jit, vmap or grad. Use learning_curve.")
    bags, blocks, rows = require_count("bags", bags), require_count("blocks", blocks), len(base.data.y)
    scored = bags if pilot is None else min(require_count("pilot", pilot, 2), bags)
    if pilot is not None and not extrapolates(base, blocks):
        raise ValueError("pilot needs a regression's mean squared error, with no link function and blocks=1.")
    select, clusters = _selection(base, select, steps, blocks, test), base.clusters

    classes, counted = holds_classes(model), np.asarray(base.data.weights) > 0
    pool, tested = train_and_test_rows(base.data, test, None if select == "loo" else wanted, key, classes, clusters)
    pool, tested = (xp.arange(rows),) * 2 if select == "loo" else (pool[counted[pool]], tested)
    labels, noun = (np.arange(rows), "rows") if clusters is None else (np.asarray(clusters.sets.labels), "groups")
    if blocks > (count := len(np.unique(labels[tested][counted[tested]]))):
        raise ValueError(
            f"blocks is {blocks}, but there are only {count} test {noun} that have weight. Use fewer "
            "blocks or more rows."
        )
    members, room = orders(base, pool, bags, key, classes), int(counted[pool].sum())
    if wanted is None:
        wanted = default_sizes(
            rows, room, base.groups, every=not steps and rows <= _EVERY_SIZE and base.is_nested(members[0])
        )
    wanted, second = np.unique(wanted), default_sizes(rows, room, base.groups)
    require_room(wanted, room, rows, max(len(tested) * len(second), rows) if steps else len(tested))
    _warn_of_poor_test_rows(base, len(tested) if test is None else rows, labels)

    if steps:
        columns = xp.asarray(*to_working_precision(X=as_matrix(X))) if is_estimator(model) else base.data.X
        candidates = one_step_candidates(base, columns, pool, wanted, second, tested)
    elif select == "loo":
        assert isinstance(base, ModelBase)
        candidates = loo_candidates(base, pool, wanted)
    else:
        candidates = zero_step_candidates(base, pool, wanted, tested)

    # Leave-one-out risks are correlated, so the plain standard error would be too small.
    uncertainty = select != "loo" and scored == bags
    scores = score_bag(base, candidates.predict, members[:scored], tested, candidates.allowed.size, blocks, uncertainty)
    if scored < bags:
        scores = scores._replace(bagged=extrapolated(scores.bagged, scores.single, scored, bags))
    size, second_size, slots = _choose(candidates, orientation(base.metric) * np.asarray(scores.bagged))
    curve = as_curve(candidates.first, jax.tree.map(lambda array: array[slots], scores), base, bags, blocks)
    coef, intercept, linear, others = _pooled([candidates.train(order, size, second_size) for order in members])
    if linear is not None:
        warn_if_failed(linear)
        if isinstance(base, ModelBase):
            linear = in_kernel_terms(linear, base.features)
            coef = linear.coef
    return Monotonized(size, second_size, curve, select, coef, intercept, linear, others, base.classes)


def _selection(base: Base, select: str | None, steps: int, blocks: int, test: Numbers | None) -> str:
    """Check ``steps`` and ``select``, and return ``"loo"`` or ``"holdout"``."""
    if steps not in (0, 1):
        raise ValueError(f"steps is {steps!r}, and must be 0 or 1.")
    if select not in (None, "loo", "holdout"):
        raise ValueError(f"select is {select!r}, and must be 'loo' or 'holdout'.")
    if steps and (reason := base.why_no_residuals()):
        raise ValueError(f"One-step fits the residuals y − z, which make no sense here: {reason}. Use steps=0.")
    applies = isinstance(base, ModelBase) and base.has_exact_loo and not steps and test is None and base.groups is None
    if select == "loo" and not applies:
        raise ValueError(
            "select='loo' needs a Model with the squared loss and a quadratic penalty or none, steps=0, and no test, "
            "groups or standardize. Use select='holdout'."
        )
    return select or ("loo" if applies and blocks == 1 else "holdout")


def _warn_of_poor_test_rows(base: Base, tested: int, labels: np.ndarray) -> None:
    """Warn if few rows are ``tested``, or if many rows are copies, which can fall on both sides of the split.

    ``labels`` gives each row's group, or its own number. Copies within one group stay together, and are harmless.
    """
    X, y, weights, _ = map(np.asarray, base.data)
    if tested < min(usual_test_size(len(y)) / 2, 30):
        warn(
            f"The largest of the sizes leaves only {tested} test rows, so the choice is mostly chance. Lower it.",
            ReliabilityWarning,
        )
    copies = {(hash((X[row].tobytes(), y[row].tobytes())), labels[row]) for row in np.flatnonzero(weights)}
    rows, distinct = len(copies), len({contents for contents, _ in copies})
    if distinct < min(0.8 * rows, 2 * X.shape[1]):
        warn(
            f"Only {distinct} of the {rows} rows are distinct. A fit that interpolates predicts the copies of its own "
            "rows perfectly, and may be chosen for that. Keep one of each, with its count as its weight, or give "
            "groups.",
            ReliabilityWarning,
        )


def _choose(candidates: Candidates, costs: np.ndarray) -> tuple[int, int, np.ndarray]:
    """The pair of sizes of least cost, and for each first size the flat index of its best pair.

    Among equal costs the smallest sizes are chosen.
    """
    costs = np.where(np.isfinite(costs), costs, np.inf).reshape(candidates.allowed.shape)
    if np.isinf(costs[1:]).all():
        warn(
            "The fit or its risk failed at every size, which leaves only the null predictor. Call holdout for the "
            "cause. A pooled metric needs y to vary within each block.",
            ConvergenceWarning,
        )
    costs[~candidates.allowed] = np.inf
    first, second = divmod(int(np.argmin(costs)), len(candidates.second))
    slots = np.arange(len(costs)) * len(candidates.second) + costs.argmin(axis=1)
    return int(candidates.first[first]), int(candidates.second[second]), slots


def _pooled(members: list[Member]) -> tuple[Array | None, Array | None, Fit | None, tuple[Predict, ...]]:
    """The members as one bag: its coefficients and intercept if it is linear, its linear part, and its other parts."""
    linear, summary = _mean([member.linear for member in members]), _mean([member.summary for member in members])
    others = tuple(member.other for member in members if member.other is not None)
    if others and summary is None:
        return None, None, linear, others
    parts = [part for part in (linear, summary) if part is not None]
    whole = jax.tree.map(lambda *arrays: sum(arrays), *parts)
    return whole.coef, whole.intercept, linear, others


def _mean(fits: list[Fit | None]) -> Fit | None:
    """The fit with the mean coefficients, or None if a member has no fit."""
    if any(fit is None for fit in fits):
        return None
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *fits)
    return Fit(stacked.coef.mean(axis=0), stacked.intercept.mean(axis=0), stacked.status.max())
