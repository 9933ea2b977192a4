"""Ways to estimate the risks of models that differ only in their hyperparameters. `evaluator_for` picks one."""

import operator
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh

from .._backend.arrays import Array, to_numpy, xp
from .._backend.choice import batches_problems
from .._backend.compilation import compiled
from .._backend.memory import batch_size, rounded_up
from .._backend.mesh import Batched, device_count
from .._backend.precision import as_floats
from .._cv.estimator import Estimator
from .._data.status import Status
from .._data.types import ArrayLike, MatrixLike
from .._model.metric import runs_on_host
from .._model.model import Model, loss_of, with_strength
from .._risk.batched import alo_in_batch, element_numbers
from .._risk.covariance import Detail
from .._risk.result import HeldOut, as_risk, completed
from .._risk.risk import Risk
from .._solvers.newton import cold_start
from .._solvers.optimum import Solution
from .._solvers.options import Options
from .._solvers.prepared import prepare
from .._solvers.problem import pose
from .._solvers.warm_start import warm_start
from ..penalties._forms import LeastL1
from .leaves import leaves_of
from .template import Template, as_template

Evaluate = Callable[[list[Model]], Array]
"""From some models to the risk, df, status, reliability and relative error of each."""
FAILED = (np.nan, np.nan, Status.NOT_FINITE, False, 0)
"""Those of a model that is not valid."""


def evaluator_for(
    estimator: Estimator, models: list[Model], X: MatrixLike, y: ArrayLike, mesh: Mesh | None
) -> tuple[Evaluate, int]:
    """What evaluates some of these models, and how many it takes at once."""
    abilities, side_by_side = estimator.abilities, _can_batch(estimator, mesh)
    varying = _varying(models)
    template = as_template(estimator, models[0], varying, X, y)

    def values_of(model: Model) -> list[Array]:
        leaves = jax.tree.leaves(model)
        return [as_floats(leaves[position]) for position in varying]

    def alone(models: list[Model]) -> Array:
        if not abilities.one_step:
            return summary_of(estimator.quietly(models[0], template.data.X, template.data.y, Detail.NONE))
        filled = template.filled(values_of(models[0]))
        if not loss_of(filled.model).label_domain().contains(template.data.y).all():
            return np.array(FAILED)
        return summary_of(filled.risk(Options(exact=template.groups is not None, probing=estimator.probing)))

    if not side_by_side:
        return alone, 1
    fast = batches_problems() and _has_fast_path(template)
    each = _models_each(template, len(models), mesh, fast)
    batched = Batched(_by_fast_path if fast else _by_estimator, template, each, mesh)

    def together(models: list[Model]) -> np.ndarray:
        values = [np.stack(each) for each in zip(*map(values_of, models), strict=True)]
        found, trusted = (np.array(array)[: len(models)] for array in batched((values, np.arange(len(models)))))
        for index in np.flatnonzero(~trusted):
            found[index] = alone([models[index]])
        return found

    return together, batched.size


class AtStrengths:
    """An estimator's risks of one model at several strengths, without their uncertainty.

    Attributes
    ----------
    size
        How many it takes side by side, which is at most the ``wanted`` number.
    """

    def __init__(
        self, estimator: Estimator, arguments: tuple[Model, MatrixLike, ArrayLike], wanted: int, mesh: Mesh | None
    ) -> None:
        self._estimator, self._arguments, self._batched, self.size = estimator, arguments, None, 1
        if _can_batch(estimator, mesh):
            model = with_strength(arguments[0], 1.0)
            positions = [leaf.position for leaf in leaves_of(model) if leaf.name == "penalty.strength"]
            template = as_template(estimator, model, positions, *arguments[1:])
            self._batched = Batched(_risk_at, template, _models_each(template, wanted, mesh, fast=False), mesh)
            self.size = self._batched.size

    def __call__(self, strengths: np.ndarray) -> list[Risk]:
        model, X, y = self._arguments
        if self._batched is None:
            return [self._estimator.quietly(with_strength(model, each), X, y, Detail.NONE) for each in strengths]
        risks = []
        for start in range(0, len(strengths), self.size):
            found = to_numpy(self._batched(as_floats(chunk := strengths[start : start + self.size])))
            risks += [jax.tree.map(operator.itemgetter((slot, ...)), found) for slot in range(len(chunk))]
        return risks


def _can_batch(estimator: Estimator, mesh: Mesh | None) -> bool:
    if mesh is not None and not estimator.abilities.traceable:
        raise ValueError(
            "With a mesh, the estimator must be alo, kfold, holdout or loo with tol=0, and not one that runs from the "
            "host. Leave mesh out, or use one of those."
        )
    compiles = estimator.abilities.traceable and not runs_on_host(estimator.metric)
    return mesh is not None or (batches_problems() and compiles)


def _varying(models: list[Model]) -> list[int]:
    """Only these leaves get a batch axis, so that whatever depends on the others is computed once."""
    flat = [jax.tree.leaves(model) for model in models]
    positions = [leaf.position for leaf in leaves_of(models[0])]
    return [at for at in positions if not all(np.array_equal(each[at], flat[0][at]) for each in flat)]


def _models_each(template: Template, count: int, mesh: Mesh | None, fast: bool) -> int:
    """How many a device takes at once."""
    (rows, columns), offset, has_kernel = template.data.X.shape, template.data.offset, template.model.kernel is not None
    numbers = element_numbers((rows if has_kernel else columns + 1) * (offset.size // rows), offset.size)
    numbers *= 1 if fast and not has_kernel else 3
    numbers *= template.abilities.fits or rows  # an estimator's refits are batched too
    return batch_size(rounded_up(-(-count // device_count(mesh))), numbers)


def _has_fast_path(template: Template) -> bool:
    if not template.abilities.one_step or template.groups is not None:
        return False
    problem, _ = eqx.filter_eval_shape(pose, template.model, template.data)
    return problem.regular and not isinstance(problem.form, LeastL1)


def _by_estimator(template: Template, _: None, element: tuple[list[Array], Array]) -> tuple[Array, Array]:
    """A model's summary, and whether it can be trusted. An element has an index, in case no leaf varies."""
    return summary_of(template.filled(element[0]).risk()), xp.array(True)


def _risk_at(template: Template, _: None, strength: Array) -> Risk:
    return template.filled([strength]).risk(Options(exact=template.groups is not None))


def _by_fast_path(template: Template, _: None, element: tuple[list[Array], Array]) -> tuple[Array, Array]:
    estimator = template.filled(element[0])
    prepared, scorer = prepare(estimator.model, estimator.data), estimator.scorer()
    found = alo_in_batch(prepared.problem, scorer, warm_start(prepared.problem, cold_start(prepared.problem)))
    fit = prepared.fit(Solution(found.theta, xp.int32(Status.OK), None), differentiable=False)
    rows = found.rows
    held = HeldOut(rows.predictions, rows.fitted, rows.leverage, error=found.error, curvature=found.curvature)
    return summary_of(completed(as_risk(scorer, fit, held, Detail.NONE), scorer.metric)), found.trusted


@compiled
def summary_of(risk: Risk) -> Array:
    """Where the fit succeeded and the risk did not, the error is infinite."""
    fitted, error = risk.fit is not None and risk.fit.status == Status.OK, risk._diagnostics.error
    error = xp.where(fitted, xp.where((risk.status == Status.OK) & ~xp.isnan(error), error, np.inf), 0)
    return xp.array([risk.value, np.nan if risk.df is None else risk.df, risk.status, risk.reliable, error], float)
