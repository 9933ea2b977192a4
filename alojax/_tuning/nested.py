"""The risk of a whole search."""

import functools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from .._backend.arrays import Array, to_backend
from .._backend.choice import is_transforming
from .._backend.progress import progress
from .._cv.estimator import as_estimator
from .._data.arrays import as_rows
from .._data.frames import columns_of, take_rows
from .._data.names import following_columns
from .._data.rows import by_row
from .._data.status import Status, quiet
from .._data.stored import replaced
from .._data.types import ArrayLike, Folds, Key, MatrixLike, Numbers
from .._inputs.checks import as_design_matrix
from .._inputs.entry import Call, entry_point, is_procedure
from .._inputs.splits import as_folds, as_groups, is_splitter, listed_folds, require_rows
from .._model.links import joined
from .._model.metric import MetricLike
from .._model.model import Model, Over, loss_of
from .._risk.alo import alo
from .._risk.covariance import Detail, detail_of
from .._risk.results.result import HeldOut, finished_risk, warn_if_unreliable
from .._risk.results.risk import Risk
from .._risk.scoring import Scorer
from .._solvers.fit import Fit
from .strength.one_se import Rule
from .tune import search
from .tuned import Tuned

F = TypeVar("F", bound=Callable[..., "Nested"])


class Nested(Risk):
    """The `Risk` of a whole search, with what the search found in each fold.

    Attributes
    ----------
    model
        The model that was chosen on all rows, whose fit is ``fit``.
    models, fits
        For each fold, the model that was chosen without it, and that model's fit on the other rows.
    """

    models: tuple[Model, ...] = ()
    fits: tuple[Fit, ...] = ()
    model: Model | None = None

    def _made_by(self, call: Call) -> Self:
        fits = (fit._made_by(call._replace(model=model)) for model, fit in zip(self.models, self.fits, strict=True))
        return replaced(super()._made_by(call._replace(model=self.model)), fits=tuple(fits))

    def __getstate__(self) -> dict[str, object]:
        # As for any risk, a lambda in the model must not keep it from being saved.
        try:
            pickle.dumps((self.model, self.models))
        except (pickle.PicklingError, AttributeError, TypeError):
            return super().__getstate__() | {"models": (), "model": None}
        return super().__getstate__()


class _Builder(NamedTuple):
    """Wraps the user's function from training rows to a model, which `entry_point` would take for a black box."""

    build: Callable[[Any, Any], Model]

    def on(self, X: MatrixLike, y: Any, weights: ArrayLike | None) -> Model:
        """Build the model from the rows whose weight is not 0."""
        if weights is not None:
            rows = np.flatnonzero(as_rows("weights", weights, np.shape(y)[0]))
            X, y = take_rows(X, rows), take_rows(y, rows)
        X, y = (np.asarray(each) if isinstance(each, list | tuple) else each for each in (X, y))
        if not isinstance(model := self.build(X, y), Model):
            remedy = "Return its attribute model." if isinstance(model, Tuned) else "Return Model(loss, penalty)."
            raise ValueError(f"The function that builds the model returned a {type(model).__name__}. {remedy}")
        return following_columns(to_backend(model), columns_of(X))


def _taking_builders(function: F) -> F:
    """Wrap a function that is given as the ``model`` in a `_Builder`, before `entry_point` sees it."""

    @functools.wraps(function)
    def call(model: Any, *args: object, **kwargs: object) -> Nested:
        return function(_Builder(model) if is_procedure(model) else model, *args, **kwargs)

    return cast(F, call)


@_taking_builders
@entry_point
def nested(
    model: Model | Callable[[Any, Any], Model],
    X: MatrixLike,
    y: ArrayLike,
    *,
    folds: Folds = 10,
    key: Key = 0,
    over: Over | None = None,
    rule: Rule = "min",
    optimizer: Any = None,
    steps: int = 200,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    estimator: Callable[..., Risk] = alo,
    tol: float | None = 0.01,
    uncertainty: bool = True,
) -> Nested:
    """The k-fold risk of `tune`: each fold is predicted by a model that was tuned and fitted without it.

    Unlike a tuned risk it is not optimistic. Its ``fit`` is the one tuned on all rows, and its ``se`` has no pair term.
    ``folds`` and ``key`` are as for `kfold`, and other arguments as for `tune`. Groups stay whole at both levels.

    Parameters
    ----------
    model
        A `Model`, or a function ``build(X, y)`` that returns one. That gets each fold's training rows, less any of
        weight 0, and its model is tuned on them. Whatever in a model is computed from y, as the factors of an adaptive
        lasso are, must be computed in such a function. Otherwise it has seen the held-out rows.

    Warns
    -----
    ConvergenceWarning
        If a search failed.
    """
    if is_transforming():
        raise ValueError("nested adapts as it goes, so it cannot run under jit, vmap or grad.")
    bound = as_estimator(
        estimator, X, y, tol, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups
    )
    builder = model if isinstance(model, _Builder) else None
    first = cast(Model, model) if builder is None else builder.on(X, y, bound.weights)
    inputs = bound.checked(first, X, y)
    # A checked X has zeros in the columns that its model leaves out, and another fold's model may need them.
    matrix = inputs.data.X if builder is None else as_design_matrix(X)
    data, loss, clusters = inputs.data, loss_of(inputs.model), as_groups(bound.groups, len(inputs.data.y))
    folds = listed_folds(folds, X, y, bound.groups)
    split = as_folds(folds, loss.outcomes(data.y), data.weights, clusters, key, loss.categorical)
    require_rows(split, data.y, data.weights, bound.frequency, loss.categorical)

    def tuned(model: Model, weights: Array) -> tuple[Tuned, Array]:
        inner = bound.replace(weights=weights)
        if is_splitter(splitter := getattr(estimator, "keywords", {}).get("folds")):
            kept = np.flatnonzero(weights)
            pairs = listed_folds(splitter, *(take_rows(each, kept) for each in (X, y, bound.groups)))
            inner = inner.replace(
                options=inner.options | {"folds": [(kept[train], kept[test]) for train, test in pairs]}
            )
        found = to_backend(search(model, matrix, data.y, inner, over, optimizer, steps, Detail.NONE, rule=rule))
        bar.update()
        return found, joined(loss.link, np.asarray(found.predict(matrix, data.offset)), found.fit.shared)

    sets, labels = split.sets, np.asarray(split.sets.labels)
    models, fits = [], []
    with quiet(), progress("nested", sets.count + 1, "searches") as bar:
        whole, fitted = tuned(first, data.weights)
        predictions, status = np.full(fitted.shape, np.nan, data.y.dtype), np.int32(Status.OK)
        for index in range(sets.count):
            trained = data.weights * ~sets.absent(index)
            inner, z = tuned(first if builder is None else builder.on(X, y, trained), trained)
            predictions = np.where(by_row(labels == index, z), z, predictions)
            status = status or np.int32(inner.fit.status)
            models.append(inner.model)
            fits.append(inner.fit)

    held = HeldOut(predictions, fitted, None, labels < sets.count, status, sets=sets)
    scorer = Scorer(inputs.metric, loss, data.y, data.weights, bound.frequency, clusters and clusters.sets, sets)
    risk = finished_risk(scorer, whole.fit, held, detail_of(uncertainty))
    warn_if_unreliable(risk, split)
    return Nested(**vars(risk), models=tuple(models), fits=tuple(fits), model=whole.model)
