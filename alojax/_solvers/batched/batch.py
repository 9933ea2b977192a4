"""Many problems of one output, stacked so as to be solved together, on the host or on an accelerator.

The members of a `Batch` differ in their labels, weights, offsets or penalties. `batch_newton` solves them.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from ..._backend.arrays import Array, xp
from ..._backend.choice import accelerator, on_host
from ..._backend.compilation import placed
from ..._backend.memory import batch_size, device_batch_size
from ..._linalg.design import DenseDesign, Design
from ..._model.loss import LossTerms
from ...penalties._forms import L1, Dense, Diagonal
from ..problem import Problem

NARROWEST = 256
"""Supports are padded to this times a power of 4."""


class StackedDesign(DenseDesign):
    """A design for each member. ``values`` is (members, size, rows), and vectors are (members, ...)."""

    @property
    def rows(self) -> int:
        return self.values.shape[2]

    @property
    def size(self) -> int:
        return self.values.shape[1]

    def times(self, theta: Array) -> Array:
        return (theta[:, None].astype(self.values.dtype) @ self.values)[:, 0].astype(theta.dtype)

    def transposed_times(self, vector: Array) -> Array:
        return (self.values @ vector[..., None].astype(self.values.dtype))[..., 0].astype(vector.dtype)

    def squares(self, weights: Array) -> Array:
        return (self.values**2 @ weights[..., None])[..., 0]


class Batch(Problem):
    """Problems with a smooth loss and a quadratic or ℓ1 penalty. Arrays have a leading axis over the members.

    The form has that axis too, unless all share one `Dense` matrix. The design has it only if it is a `StackedDesign`.

    Attributes
    ----------
    rough
        The design in float32, if Hessians may be formed in that. Gradients, and so solutions, never are.
    inverse
        The inverse of a nearby Hessian, as the preconditioner: one for all, or one each. None under an ℓ1 penalty.
    """

    rough: Design | None = None
    inverse: Array | None = None

    @property
    def outputs(self) -> None:
        return None

    @property
    def location(self) -> Array:
        return self.loss.location(self.y.ravel()).reshape(self.y.shape)

    @property
    def weighting(self) -> Any:
        """By name, the fields that have a leading axis."""
        names = ["y", "weights", "offset", "ignored", "strength"]
        names += ["form"] * (not isinstance(self.form, Dense) or self.form.matrix.ndim == 3)
        names += ["design", "rough"] * isinstance(self.design, StackedDesign)
        names += ["inverse"] * (self.inverse is not None and self.inverse.ndim == 3)
        return {name: getattr(self, name) for name in names}

    def weighted(self, weighting: Any) -> "Batch":
        return self.replace(**weighting)

    def terms(self, z: Array, curvature: bool = True) -> LossTerms:
        names = ("y", "weights", "offset", "ignored")
        flat = {name: xp.broadcast_to(getattr(self, name), z.shape[-2:]).ravel() for name in names}
        found = Problem.terms(self.replace(**flat), z.reshape(*z.shape[:-2], -1), curvature)
        return LossTerms(*(each.reshape(z.shape) for each in found))

    def take(self, which: Array) -> "Batch":
        """Some of the members. In compiled code a shared offset or form keeps its axis of length 1, and broadcasts."""
        own = self.weighting
        for name in () if on_host() else own.keys() & {"offset", "form"}:
            if all(len(array) == 1 for array in jax.tree.leaves(own[name])):
                del own[name]
        return self.weighted(jax.tree.map(lambda array: of_members(array, which), own))

    def member(self, number: int) -> Problem:
        """One member, as a plain problem."""
        own = vars(self) | jax.tree.map(lambda array: array[min(number, len(array) - 1)], self.weighting)
        own["design"] = DenseDesign(own["design"].values)
        return Problem(**{field.name: own[field.name] for field in dataclasses.fields(Problem)})

    def with_room_for_inverses(self) -> "Batch":
        """With a zero ``inverse`` per member, so that cold and warm starts have the same shapes and compile once."""
        size = self.design.size
        return self if isinstance(self.form, L1) else self.replace(inverse=xp.zeros((len(self.y), size, size)))

    def roughly(self) -> "Batch":
        """The batch on its float32 design, if it has one. That is accurate enough for products with the Hessian."""
        return self if self.rough is None else self.replace(design=self.rough)


def of_members(array: Array, which: Array) -> Array:
    """``array[which]``. An array whose leading axis has length 1 serves all members."""
    return array[which] if len(array) > 1 else xp.broadcast_to(array, (len(which), *array.shape[1:]))


def can_be_batched(problem: Problem) -> bool:
    """Whether problems like this one can be the members of a `Batch`."""
    form = problem.form.rest if isinstance(problem.form, L1) else problem.form
    by_rows = problem.regular and problem.coupling is None and problem.y.ndim == 1
    is_quadratic = isinstance(form, Dense) or (isinstance(form, Diagonal) and form.slope is None)
    return by_rows and is_quadratic and problem.design.is_dense


def as_batch(problem: Problem, float32: bool = False) -> Batch:
    """The batch of one problem. Its arrays are on the design's device, and ``float32`` asks for a ``rough`` design."""
    design = problem.design
    rough = DenseDesign(design.in_float32().held) if float32 else None
    batch = Batch(**vars(problem.replace(design=DenseDesign(design.held))), rough=rough)
    batch = batch.weighted(jax.tree.map(lambda array: np.asarray(array)[None], batch.weighting))
    return placed(batch) if isinstance(design.held, jax.Array) else batch


def members_at_once(count: int, problem: Problem, factored: bool, on_cpu: int = 128, own_designs: bool = False) -> int:
    """How many of ``count`` members like this problem to solve at once, if each has its Hessian ``factored`` or not."""
    rows, size = problem.design.rows, problem.design.size
    width = factored * (min(size, NARROWEST) if isinstance(problem.form, L1) else size)
    numbers = 32 * (rows + size) + 6 * width**2 + 4 * rows * size * own_designs
    if (held := accelerator()) is None:
        return batch_size(count, numbers, on_cpu)
    # On a mesh, each device factors all its members at once.
    return device_batch_size(count, numbers + width * rows * (held.shares > 1))
