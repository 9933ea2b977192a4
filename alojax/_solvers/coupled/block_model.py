"""The local model of a coupled loss, rewritten as one of independent rows with several outputs each.

The formulas of ALO and of the standard error for several outputs then apply unchanged.
"""

from collections.abc import Callable
from typing import Any

from ..._backend.arrays import Array, Index, xp
from ..._backend.choice import on_host
from ..._backend.control import in_cached_chunks, in_chunks
from ..._backend.memory import CHUNK_NUMBERS
from ..._backend.tree import memoized
from ..._inputs.sets import Sets
from ..._linalg.factor import RootFactor
from ..local_model import LocalModel
from ..problem import Problem
from .coupling import Blocks

_KEPT_NUMBERS = 2**25
"""On the host, the whitened rows are cached if they have at most this many entries."""


class BlockProblem(Problem):
    """The problem that a `Blocks` defines, with its ``own`` coordinates after the coefficients. It is never solved."""

    blocks: Blocks

    @property
    def coordinates(self) -> int:
        return self.design.size + len(self.blocks.inverse)

    def shift(self, direction: Array) -> Array:
        size = self.design.size
        return self.blocks.extended(self.design.times(direction[..., :size]), direction[..., size:])

    def transposed_times(self, slopes: Array) -> Array:
        by_row, own = self.blocks.collected(slopes)
        return xp.concatenate([self.design.transposed_times(by_row), own], axis=-1)


class BlockModel(LocalModel):
    problem: BlockProblem

    def whiten(self, rows: Index) -> Array:
        if self.z.size * len(self.theta) <= _KEPT_NUMBERS or not on_host():
            return self._whitened()[rows]
        return self._whitened_rows(rows)

    def whitener(self) -> Callable[[Index], Array]:
        return self.whiten

    def output_variances(self) -> Array:
        return self._by_whitened_rows(_KEPT_NUMBERS)

    def with_slopes(self, slopes: Array) -> tuple["BlockModel", Array]:
        """This model, with the blocks and slopes of `Blocks.with_slopes`."""
        blocks, slopes = self.problem.blocks.with_slopes(slopes)
        return self.with_blocks(blocks), slopes

    def with_blocks(self, blocks: Blocks) -> "BlockModel":
        if blocks is self.problem.blocks:
            return self
        problem = self.problem.replace(offset=xp.zeros_like(blocks.z), blocks=blocks)
        return self.replace(problem=problem, z=blocks.z, g=blocks.g, d=blocks.d)

    def steps_for(self, slopes: Array) -> Array:
        """(rows, coordinates). For each row, `step_for` its slopes with those of all other rows set to 0."""

        def of_rows(rows: Index) -> Array:
            return self.solve((slopes[rows][:, None] @ self.whiten(rows))[:, 0])

        return in_chunks(of_rows, len(slopes), _KEPT_NUMBERS // (slopes.shape[1] * len(self.theta)))

    @memoized
    def _whitened(self) -> Array:
        return self._whitened_rows(slice(None))

    def _whitened_rows(self, rows: Index) -> Array:
        """A row's outputs depend on the other rows, so each coordinate needs a pass over all the rows."""
        root, count = self.factor.basis(), len(self.theta)
        width = CHUNK_NUMBERS // 8 // self.z.size + 32
        white = in_cached_chunks(lambda part: self.problem.shift(root[part])[:, rows], count, width)
        return white.transpose(1, 2, 0).copy()  # in row-major order


def block_model(local: LocalModel, sets: Sets | None = None) -> BlockModel:
    """The `BlockModel` of a coupled problem, for holding out single rows or these ``sets``."""
    model = _of_single_rows(local)
    return model if sets is None else model.with_blocks(model.problem.blocks.leaving_in(sets.labels))


@memoized
def _of_single_rows(local: LocalModel) -> BlockModel:
    problem, factor, size = local.problem, local.factor, len(local.theta)
    assert problem.coupling is not None
    blocks = problem.coupling.blocks(problem.sample, local.z, local.d)
    own, inner = len(blocks.inverse), local.solve

    def solve(white: Array) -> Array:
        if not own:
            return inner(white)
        return xp.concatenate([inner(white[..., :size]), white[..., size:] @ blocks.inverse], axis=-1)

    root = xp.pad(factor.basis(), (0, own)) + xp.diag(1.0 * (xp.arange(size + own) >= size))
    fields: dict[str, Any] = vars(problem) | {"offset": xp.zeros_like(blocks.z), "coupling": None, "blocks": blocks}
    theta, factor = xp.pad(local.theta, (0, own)), RootFactor(factor.error, factor.definite, root)
    return BlockModel(BlockProblem(**fields), theta, factor, blocks.z, blocks.g, blocks.d, solve)
