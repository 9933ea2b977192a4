"""Losses that couple the rows, and what solvers and ALO ask of them.

Once the parameters that rows share are at their best for given predictions, the loss is a function of all of ``z``
together. So is Cox's, whose shared parameter is the baseline hazard. The coordinates, and so every penalty and solver,
are those of any other problem. Only the Hessian in ``z`` differs: it is a diagonal, less a matrix never formed.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from ..._backend.arrays import Array, Index
from ..._backend.control import in_cached_chunks
from ..._backend.memory import CHUNK_NUMBERS
from ..._backend.tree import Tree
from ..._linalg.design import Design
from ..._model.loss import Loss, LossTerms


class Coupled(NamedTuple):
    """A Hessian in ``z``: the ``diagonal``, less this ``share`` of the matrix that the ``parts`` stand for.

    A share below 1 damps a step. Unless ``settled``, the shared parameters have no minimum at these predictions.
    """

    diagonal: Array
    parts: Any
    share: Array
    settled: Array


Curvature: TypeAlias = Array | Coupled
"""An array has the rows' own second derivatives, and no coupling."""


def is_settled(d: Curvature) -> Array | bool:
    """Whether any shared parameters are at a minimum."""
    return d.settled if isinstance(d, Coupled) else True


class CouplingData(NamedTuple):
    """What a coupling reads of a problem. The weights, and the rows that are ``ignored``, may have a leading axis."""

    loss: Loss
    y: Array
    weights: Array
    ignored: Array


class Blocks(Tree, abc.ABC):
    """A coupled loss at a solution, as a sum over rows that each depend on a few linear functions of the fit.

    That is the form in which rows of several outputs are left out. The fit's change is that of ``z``, with a further
    change of some ``own`` coordinates. Their Hessian is apart from the coefficients'.

    Attributes
    ----------
    z, g, d
        Each row's functions, the first of which is its ``z``, and its weighted derivatives in them.
    inverse
        That of the Hessian in the own coordinates.
    """

    z: Array
    g: Array
    d: Array
    inverse: Array

    @abc.abstractmethod
    def extended(self, shift: Array, own: Array) -> Array:
        """(..., rows, functions). Their change."""

    @abc.abstractmethod
    def collected(self, slopes: Array) -> tuple[Array, Array]:
        """The transpose of `extended`."""

    @abc.abstractmethod
    def predictions(self, shift: Array, own: Array) -> Array:
        """What a metric reads after such a change."""

    @abc.abstractmethod
    def held_out(self, moved: Array, design: Design, steps: Callable[[], Array]) -> Array:
        """`predictions` after each row's own step, from its ``moved`` functions or else from the ``steps``."""

    @abc.abstractmethod
    def changes(self, shift: Array) -> Array:
        """Of the rows' functions, for a ``shift`` of what a metric reads."""

    @abc.abstractmethod
    def with_slopes(self, slopes: Array) -> tuple["Blocks", Array]:
        """Blocks in whose functions a metric of these slopes is linear, and its slopes in those."""

    def leaving_in(self, labels: Array) -> "Blocks":
        """These blocks, for rows that leave together if they have the same label."""
        return self


class Coupling(Tree, abc.ABC):
    """How a loss couples the rows. Predictions may have leading axes."""

    convex: ClassVar[bool]
    centres: ClassVar[bool] = False
    """Whether the intercept is not fitted, but gives ``z`` a weighted mean of 0."""

    def seen(self, shift: Array, weights: Array) -> Array:
        """What the loss can tell of a change in ``z``."""
        return shift

    @abc.abstractmethod
    def terms(self, sample: CouplingData, z: Array) -> LossTerms:
        """Weighted values that add up to the loss, its gradient in ``z``, and its `Coupled` Hessian."""

    @abc.abstractmethod
    def coupled_times(self, parts: Any, shift: Array) -> Array:
        """``(diag(d) − H)·shift``, where H is the Hessian in ``z``."""

    @abc.abstractmethod
    def blocks(self, sample: CouplingData, z: Array, d: Coupled) -> Blocks: ...

    def predictions(self, sample: CouplingData, z: Array, d: Coupled | None) -> Array:
        """What a metric reads. ``d`` is the Hessian there, if that is known."""
        return z

    def near(self, d: Coupled) -> Self:
        """This coupling, with a warm start for predictions near those at which ``d`` was found."""
        return self

    def times(self, d: Coupled, shift: Array) -> Array:
        return d.diagonal * shift - d.share[..., None] * self.coupled_times(d.parts, shift)

    def gram(self, design: Design, d: Coupled) -> Array:
        """The Hessian in the coordinates of a design."""

        def of_columns(index: Index) -> Array:
            part = design if width >= design.size else design.columns(columns[index])
            return design.transposed_times(self.times(d, part.written_out()))

        columns, width = np.arange(design.size), CHUNK_NUMBERS // 8 // design.rows + 32
        product = in_cached_chunks(of_columns, design.size, width)
        return (product + product.T) / 2
