"""The shared parameters that each row's loss reads: all of them, or a *window* of a few adjacent ones.

Let A be the Jacobian of a window in the whole vector. A row's gradient g and Hessian d in its window become ``Aᵀg`` and
``AᵀdA + g·∂A`` in the whole vector. Rows with the same window are summed first, so the work per row does not grow with
the number of parameters.
"""

from ..._backend.arrays import Array, segment_sum, xp
from ..._backend.tree import Tree, static
from ..._model.links import Shared
from ..._model.loss import Loss


class RowParameters(Tree):
    """Every row reads all of ``shared``. Derivatives have the axes (..., rows), followed by those of the parameters."""

    shared: Array

    def of_rows(self) -> Array:
        """The parameters that each row reads, in a shape that broadcasts over the rows."""
        return self.shared[..., None, :]

    def jacobians(self) -> Array | None:
        """Each row's ``A``, or None for the identity."""
        return None

    def corrections(self, g: Array) -> Array | None:
        """For windows, each row's `Shared.window_correction`."""
        return None

    def in_whole(self, g: Array) -> Array:
        """Each row's ``Aᵀg``."""
        return g

    def gradient(self, g: Array) -> Array:
        """The gradient of the summed loss in ``shared``."""
        return g.sum(axis=-2)

    def hessian(self, g: Array, d: Array) -> Array:
        """The Hessian of the summed loss in ``shared``."""
        return d.sum(axis=-3)


class _Windows(RowParameters):
    """Row ``i`` reads the window that begins at ``starts[i]``. ``values`` and ``jacobian`` have an axis of windows."""

    link: Shared = static()
    starts: Array
    values: Array
    jacobian: Array

    def of_rows(self) -> Array:
        return xp.take(self.values, self.starts, axis=-2, mode="clip")

    def jacobians(self) -> Array:
        return xp.take(self.jacobian, self.starts, axis=-3, mode="clip")

    def corrections(self, g: Array) -> Array:
        return self.link.window_correction(g)

    def in_whole(self, g: Array) -> Array:
        return xp.einsum("...im,...imk->...ik", g, self.jacobians())

    def gradient(self, g: Array) -> Array:
        return xp.einsum("...wm,...wmk->...k", self._by_window(g, -2), self.jacobian)

    def hessian(self, g: Array, d: Array) -> Array:
        shape = (*self.shared.shape[:-1], -1, self.link.count)
        linear = self.jacobian.reshape(shape).mT @ (self._by_window(d, -3) @ self.jacobian).reshape(shape)
        return linear + self.link.window_curvature(self.jacobian, self._by_window(g, -2))

    def _by_window(self, values: Array, axis: int) -> Array:
        return xp.moveaxis(segment_sum(xp.moveaxis(values, axis, 0), self.starts, self.values.shape[-2]), 0, axis)


def row_parameters(loss: Loss, y: Array, shared: Array) -> RowParameters:
    """The `RowParameters` for a loss's unconstrained shared parameters, which may have leading axes."""
    link, starts = loss.link, loss.window_starts(y)
    if starts is None:
        return RowParameters(shared)
    assert isinstance(link, Shared)
    count = link.count - loss.of_window.shared_count + 1
    return _Windows(shared, link, starts, *link.window(shared[..., None, :], xp.arange(count)))
