"""On the host: Newton's method for many small smooth problems at once, which spreads Python's overhead over them."""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array
from .._backend.lapack import cholesky, cholesky_solve, gram
from .._backend.precision import eps
from .._linalg.design import DenseDesign
from .._linalg.factor import by_cholesky
from .._model.loss import LossTerms
from .._risk.leave_out import one_step
from .._risk.rows import Rows
from .._solvers.newton import Step, Stopping, minimize, point_at
from .._solvers.optimum import Start
from .._solvers.options import tolerated_error
from .._solvers.problem import Problem
from ..penalties._forms import Form
from . import one_problem
from .chunk import Chunk
from .one_problem import ROUGH
from .problems import Own, Shared, take

_STOPPING = Stopping(goal=2e-3, steps=60, patience=3)
"""The step after one of that size passes the optimality test."""


class _Quadratics(Form):
    """``θᵀMθ/2`` for each of a batch of matrices."""

    matrices: Array

    def smooth(self, theta: Array) -> Array:
        return np.vecdot(self.gradient(theta), theta) / 2

    def gradient(self, theta: Array) -> Array:
        return (self.matrices @ theta[..., None])[..., 0]

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        return self.gradient(directions)


class _Members(NamedTuple):
    """In place of a `Weighting`: all that differs within a `_Batch`."""

    weights: Array
    ignored: Array
    strength: Array
    y: Array
    offset: Array
    form: _Quadratics
    designs: Array | None


class _Batch(Problem):
    """Its arrays have a leading axis. ``designs`` is (problems, size, rows), unless they share the design."""

    designs: Array | None = None

    @property
    def outputs(self) -> None:
        return None

    @property
    def location(self) -> Array:
        return self.loss.location(self.y.ravel()).reshape(self.y.shape)

    @property
    def weighting(self) -> _Members:  # type: ignore[override]
        return _Members(*(getattr(self, name) for name in _Members._fields))

    def design_of(self, member: int) -> Array:
        return self.design.written_out() if self.designs is None else self.designs[member]

    def shift(self, direction: Array) -> Array:
        return super().shift(direction) if self.designs is None else (direction[:, None] @ self.designs)[:, 0]

    def transposed_times(self, slopes: Array) -> Array:
        return super().transposed_times(slopes) if self.designs is None else (self.designs @ slopes[..., None])[..., 0]

    def terms(self, z: Array, curvature: bool = True) -> LossTerms:
        flat = {name: getattr(self, name).ravel() for name in ("y", "weights", "offset", "ignored")}
        return LossTerms(*(each.reshape(z.shape) for each in Problem.terms(self.replace(**flat), z.ravel(), curvature)))

    def hessians(self, d: Array) -> np.ndarray:
        assert isinstance(self.form, _Quadratics)
        by_loss = np.array([gram(self.design_of(member), own) for member, own in enumerate(d)])
        return by_loss + self.strength[:, None, None] * self.form.matrices


class NewtonChunk(Chunk):
    """For smooth losses under quadratic penalties. It only guides the search: a choice is solved again and tested."""

    def __init__(self, shared: Shared, own: Own) -> None:
        super().__init__(shared, own)
        problems = [self.element(number).prepared.problem for number in range(self.count)]
        zeros = np.zeros(problems[0].coordinates)
        rows = {name: np.array([getattr(each, name) for each in problems]) for name in _Members._fields[:5]}
        form = _Quadratics(np.array([each.form.hessian(zeros) for each in problems]))
        designs = None if shared.prepared else np.array([each.design.written_out() for each in problems])
        design = DenseDesign(np.ascontiguousarray(problems[0].design.written_out()))
        self._all = _Batch(**vars(problems[0].replace(form=form, design=design, **rows)), designs=designs)

    def _scores(self, index: np.ndarray, strengths: np.ndarray, starts: Start) -> tuple[np.ndarray, Start]:
        batch = self._all.weighted(take(self._all.weighting, index)._replace(strength=strengths))  # type: ignore[arg-type]
        assert isinstance(batch, _Batch)
        memory = np.zeros((len(index), batch.design.size, batch.design.size))
        end, hessians, converged = minimize(
            batch, point_at(batch, starts.theta), np.array(starts.cold.all()), _propose, memory, _STOPPING
        )

        def scores(member: int, number: int) -> Array:
            element, z, (_, g, d) = self.element(number), end.z[member], take(end.terms, member)
            root, error, _ = by_cholesky(hessians[member], eps())
            q = np.einsum("ji,ji->i", white := root @ batch.design_of(member), white)
            usable = converged[member] & (
                error < ROUGH * tolerated_error() * np.min(1 - element.scorer.fraction * d * q)
            )
            return one_problem.scores(element, Rows(z, z + one_step(g, d, q, element.scorer.fraction), d * q), usable)

        return np.array([scores(*each) for each in enumerate(index)]), Start(end.theta, np.zeros(len(index), bool))


def _propose(batch: Problem, theta: Array, gradient: Array, d: Array, near: Array, memory: Array) -> Step:
    """The exact Newton step. The last one's Hessians are near enough to the solution's to give the leverages."""
    assert isinstance(batch, _Batch)
    hessians = batch.hessians(d)
    # A coordinate that nothing depends on, as a row space may have, stays at 0.
    diagonals = np.einsum("kii->ki", hessians)
    diagonals += (diagonals == 0) & (gradient == 0)
    direction = -np.array([cholesky_solve(cholesky(each), own) for each, own in zip(hessians, gradient, strict=True)])
    solved = np.isfinite(direction).all(axis=1)
    return Step(direction, batch.shift(direction), np.zeros(len(theta)), solved, ~solved, hessians)
