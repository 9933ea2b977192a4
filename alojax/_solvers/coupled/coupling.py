"""The interface of losses that couple the rows.

Minimizing over shared parameters at given predictions leaves a loss that is a function of all of ``z`` together. Cox's
is of this kind, with the baseline hazard as its shared parameter. Coordinates, penalties and solvers are those of any
other problem. Only the Hessian in ``z`` differs: it is ``diag(d) − K``, for a matrix K that is never formed.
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
    """The Hessian ``diag(diagonal) − share·K`` in ``z``, where the coupling computes products with K from ``parts``.

    A ``share`` below 1 damps a step. ``settled`` says whether the shared parameters reached a minimum.
    """

    diagonal: Array
    parts: Any
    share: Array
    settled: Array


Curvature: TypeAlias = Array | Coupled
"""A Hessian in ``z``. An array holds the second derivatives of independent rows."""


def is_settled(d: Curvature) -> Array | bool:
    """Whether any shared parameters are at a minimum."""
    return d.settled if isinstance(d, Coupled) else True


class CouplingData(NamedTuple):
    """The fields of a problem that a coupling needs. ``weights`` and ``ignored`` may have a leading axis."""

    loss: Loss
    y: Array
    weights: Array
    ignored: Array


class Blocks(Tree, abc.ABC):
    """A coupled loss near a solution, as a sum over rows that each depend on a few linear *functions* of the fit.

    With shared parameters, a row's functions are its z and those parameters. ALO treats them as the row's outputs. A
    change of the fit is a ``shift`` of ``z``, and a change ``own`` of the shared parameters beyond the one that keeps
    them optimal after that shift. In these coordinates the Hessian is block diagonal.

    Attributes
    ----------
    z, g, d
        The values of each row's functions, of which the first is its prediction, and its weighted derivatives in them.
    inverse
        The inverse of the Hessian in the ``own`` coordinates.
    """

    z: Array
    g: Array
    d: Array
    inverse: Array

    @abc.abstractmethod
    def extended(self, shift: Array, own: Array) -> Array:
        """(..., rows, functions). The change of the rows' functions under a change of the fit."""

    @abc.abstractmethod
    def collected(self, slopes: Array) -> tuple[Array, Array]:
        """The transpose of `extended`."""

    @abc.abstractmethod
    def predictions(self, shift: Array, own: Array) -> Array:
        """The predictions, joined to any shared parameters, after a change of the fit."""

    @abc.abstractmethod
    def held_out(self, moved: Array, design: Design, steps: Callable[[], Array]) -> Array:
        """Each row's `predictions` after its own ALO step, from its ``moved`` functions or from the ``steps``."""

    @abc.abstractmethod
    def changes(self, shift: Array) -> Array:
        """The change of the rows' functions, for a ``shift`` of the `predictions`."""

    @abc.abstractmethod
    def with_slopes(self, slopes: Array) -> tuple["Blocks", Array]:
        """Blocks whose functions span a metric's ``slopes`` in the `predictions`, and its slopes in those functions."""

    def leaving_in(self, labels: Array) -> "Blocks":
        """The blocks to use if rows with the same label are held out together."""
        return self


class Coupling(Tree, abc.ABC):
    """Evaluates a coupled loss and multiplies by its Hessian. Predictions may have leading axes."""

    convex: ClassVar[bool]
    centres: ClassVar[bool] = False
    """Whether the intercept is not fitted, but gives ``z`` a weighted mean of 0."""

    def seen(self, shift: Array, weights: Array) -> Array:
        """The part of a change in ``z`` that affects the loss. Under Cox's, for example, a constant does not."""
        return shift

    @abc.abstractmethod
    def terms(self, sample: CouplingData, z: Array) -> LossTerms:
        """Weighted values that add up to the loss, its gradient in ``z``, and its `Coupled` Hessian."""

    @abc.abstractmethod
    def coupled_times(self, parts: Any, shift: Array) -> Array:
        """``K·shift``."""

    @abc.abstractmethod
    def blocks(self, sample: CouplingData, z: Array, d: Coupled) -> Blocks: ...

    def predictions(self, sample: CouplingData, z: Array, d: Coupled | None) -> Array:
        """``z`` joined to any shared parameters. Passing the Hessian ``d`` at ``z`` saves recomputing them."""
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
