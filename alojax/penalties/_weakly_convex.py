"""Weakly convex penalties, each written as a convex penalty plus a smooth concave function."""

from .._backend.arrays import Array, ratio, total, xp
from .._backend.tree import static
from ._forms import L1, Added, Diagonal, Form, Nonsmooth, Repeated, Structured, as_structured
from ._terms import L1Norm, Term


class Concave(Form):
    """A sum over the coordinates, whose second derivative is ``−curvature`` where ``low ≤ |θ| < high``, and else 0.

    Its value and slope at 0 are 0. Its arrays may have leading axes.
    """

    curvature: Array
    low: Array
    high: Array
    quadratic = False

    def smooth(self, theta: Array) -> Array:
        depth = self._depth(theta)
        return -total(self.curvature * depth * (xp.abs(theta) - self.low - depth / 2))

    def gradient(self, theta: Array) -> Array:
        return -self.curvature * xp.sign(theta) * self._depth(theta)

    def diagonal(self, theta: Array) -> Array:
        return -self.curvature * ((self.low <= xp.abs(theta)) & (xp.abs(theta) < self.high))

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        return self.diagonal(theta) * directions

    def _depth(self, theta: Array) -> Array:
        return xp.minimum(xp.maximum(xp.abs(theta), self.low), self.high) - self.low


class Convexified(Term):
    """``term + concavity·‖b‖²/2``. Its prox calls the term's only at steps below ``1 / concavity``."""

    term: Term
    concavity: Array

    @property
    def supplied(self) -> bool:
        return self.term.supplied

    def value(self, b: Array) -> Array:
        return self.term.value(b) + self.concavity * xp.sum(b**2) / 2

    def prox(self, v: Array, t: Array) -> Array:
        shrinking = 1 + t * self.concavity
        return self.term.prox(v / shrinking, t / shrinking)

    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        shrinking = 1 + t * self.concavity
        shrunk = directions / shrinking
        return t * self.concavity * shrunk + self.term.excess_along(v / shrinking, t / shrinking, shrunk)


class WeaklyConvex(Nonsmooth):
    """The convex form ``rest`` plus a `Concave` one. The inherited methods omit the latter, which `concave_at` gives.

    Attributes
    ----------
    curvature, low, high
        The fields of the concave part at strength 1 and total weight 1. Only ``curvature`` has an entry per coordinate.
    dilates
        Whether the strength s moves the knots. With n the total weight, the penalty is then ``n·λ²·R(θ/λ)`` for
        ``λ = s/n``, in place of ``s·R(θ)``.
    weight
        That n, held fixed in refits, or None to use the weight of the current rows.
    standardized
        Whether refits scale the columns by their own rows.
    start
        The user's start, which replaces the path from the null model.
    """

    rest: L1 | Structured
    curvature: Array
    low: Array
    high: Array
    columns: int = static()
    dilates: bool = static()
    weight: Array | None = None
    standardized: bool = static(default=False)
    start: Array | None = None
    quadratic = False

    def concave_at(self, strength: Array, weights: Array) -> Concave:
        """The concave part of the whole penalty. The strength and the rows' weights may have a leading axis."""
        strength = strength[..., None]
        if not self.dilates:
            return Concave(strength * self.curvature, self.low, self.high)
        weight = (total(weights) if self.weight is None else self.weight)[..., None]
        return Concave(weight * self.curvature, strength / weight * self.low, strength / weight * self.high)

    def added_to_smooth(self, share: Array, convex: Form) -> "WeaklyConvex":
        """The form of ``share · self`` plus smooth penalties, given the ``convex`` part of that sum."""
        if self.dilates:
            return self.replace(rest=convex, low=share * self.low, high=share * self.high)
        return self.replace(rest=convex, curvature=share * self.curvature)

    def for_outputs(self, outputs: int) -> Form:
        curvature = xp.broadcast_to(self.curvature, (outputs, self.curvature.shape[-1])).ravel()
        return self.replace(rest=as_structured(self.rest, self.columns).for_outputs(outputs), curvature=curvature)

    def as_sparse(self) -> L1 | None:
        """The convex part as an `L1` form over all outputs' coordinates, or None if it is not ℓ1 plus a ridge."""
        rest = self.rest
        if isinstance(rest, L1):
            return rest
        ridge = rest.rest.each if isinstance(rest.rest, Repeated) else rest.rest
        if not (isinstance(rest.term, L1Norm) and isinstance(ridge, Diagonal)):
            return None
        l1 = rest.transposed(rest.term.by_output * xp.ones(rest.outputs or 1), len(self.curvature))
        return L1(Diagonal(rest.diagonal(l1)), l1, has_ridge=True)

    def near(self, theta: Array, strength: Array, weights: Array) -> tuple[Form, Array]:
        """A form and a strength that equal this penalty near ``theta``, up to a constant.

        The concave part is quadratic there, so it is added to the convex part's ridge with a negative sign.
        """
        concave = self.concave_at(strength, weights)
        l2 = concave.diagonal(theta)
        slope = concave.gradient(theta) - l2 * theta
        if (sparse := self.as_sparse()) is None:
            assert isinstance(self.rest, Structured)
            smooth = Added((xp.ones(()), ratio(1, strength)), (self.rest.rest, Diagonal(l2, slope)))
            return self.rest.replace(rest=smooth), strength
        l1 = xp.maximum(strength * sparse.l1 + xp.sign(theta) * slope, 0)
        l2 = strength * sparse.rest.l2 + (theta != 0) * l2
        if isinstance(self.rest, L1) or (outputs := self.rest.outputs) is None:
            return L1(Diagonal(l2), l1, has_ridge=False), xp.ones(())
        by_output = L1(Diagonal(l2.reshape(outputs, -1)), l1.reshape(outputs, -1), has_ridge=False)
        return as_structured(by_output, self.columns).for_outputs(outputs), xp.ones(())
