"""Numerical checks that a user's prox belongs to its function, and that JAX differentiates it correctly."""

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.choice import is_traced
from .._backend.compilation import compiled
from .._backend.control import map_in_turn, opaque
from .._backend.precision import as_floats, by_precision
from .._model.loss import Loss
from ..penalties import Custom
from ..penalties._base import Penalty
from ..penalties._terms import Term

_FAULTS = (
    "returns NaN or infinity. Guard any division by a norm that may be 0.",
    "is not the prox of its function: other points have a lower t·fn(b) + ‖b − v‖²/2. Check how it uses t.",
    "has a derivative that is NaN or infinite. Mask the argument of a square root or norm, and not only its result.",
    "has a derivative by JAX that differs from its finite differences. A search such as bisection passes no derivative "
    "on: finish it with a step in closed form.",
    "has a derivative that is not symmetric with eigenvalues from 0 to 1, so it is not the prox of a convex function.",
)
_IF_CONCAVE = " If fn is not convex, give Custom a concavity c so large that fn(b) + c·‖b‖²/2 is."
_STEPS, _LABELS = np.array([0.03, 0.3, 1.7, 30.0]), 32


class _SummedLoss(Term):
    """A loss as a function of several rows' predictions."""

    loss: Loss
    labels: Array

    def value(self, b: Array) -> Array:
        return self.loss.terms(self.labels, b, None, False).values.sum()

    def excess(self, v: Array, t: Array) -> Array:
        return t * self.loss.envelope(self.labels, v, t)[0]

    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        return t * self.loss.envelope(self.labels, v, t)[1] * directions


def check_proxes(loss: Loss, penalty: Penalty | None, y: Array, shape: tuple[int, ...]) -> None:
    """Raise, naming the fault, if a user's prox fails at random test points. ``shape`` is that of the coefficients."""
    for role, probed in _supplied(loss, penalty, y, shape).items():
        if not is_traced(found := _faults(*probed)) and (faults := np.asarray(found)).any():
            fault = int(np.argmax(faults))
            raise ValueError(
                f"The {role}'s prox {_FAULTS[fault]}" + _IF_CONCAVE * (role == "penalty" and fault in (0, 1, 4))
            )


def proxes_pass(loss: Loss, penalty: Penalty | None, y: Array, shape: tuple[int, ...]) -> list[Array]:
    """For each prox of the user's, whether it passes the tests of `check_proxes`. This works on tracers."""
    return [~xp.any(opaque(_faults, *probed)) for probed in _supplied(loss, penalty, y, shape).values()]


def derivative_faults(term: Term, v: Array, t: Array, scale: Array) -> Array:
    """Flags for the prox's Jacobian J at ``v``: not finite, unlike finite differences, and not ``0 ⪯ J = Jᵀ ⪯ I``.

    ``scale`` is a typical size of ``v``, which sets the step of the finite differences.
    """
    a, b = both = xp.asarray(np.random.default_rng(1).normal(size=(2, *v.shape)), v.dtype)
    here, (along_a, along_b) = term.prox(v, t), both - term.excess_along(v, t, both)
    margin, steps = by_precision(1e-4, 3e-2) * xp.sum(a**2) ** 0.5, by_precision(1e-7, 1e-3) * scale * xp.array([1, -1])
    differences = map_in_turn(lambda step: (term.prox(v + step * a, t) - here) / step, steps)
    # Accept either one-sided difference, since a kink may lie on the other side.
    mismatch = xp.abs(differences - along_a).min(axis=0)
    proper = (xp.abs(xp.sum(a * along_b - b * along_a)) < margin) & (xp.sum(along_a * (along_a - a)) < margin)
    return ~xp.stack([xp.isfinite(along_a + along_b).all(), xp.sum(mismatch**2) ** 0.5 < margin, proper])


def _supplied(loss: Loss, penalty: Penalty | None, y: Array, shape: tuple[int, ...]) -> dict[str, tuple[Term, Array]]:
    """By role, each function whose prox is the user's, and a point around which to test it."""
    found: dict[str, tuple[Term, Array]] = {}
    if loss.kinked and not loss.piecewise_linear:
        labels = y[np.linspace(0, len(y) - 1, _LABELS).astype(int)]
        found["loss"] = _SummedLoss(loss, labels), loss.location(labels)
    for part in () if penalty is None else penalty.summands:
        if isinstance(part, Custom) and part.prox is not None:
            found["penalty"] = part.term(shape), as_floats(np.zeros((*shape, 1)[:2]))
    return found


@compiled
def _faults(term: Term, centre: Array) -> Array:
    """A flag for each of the `_FAULTS`: whether it occurs at any test point around ``centre``."""

    def at(probe: tuple[Array, Array]) -> Array:
        v, t = centre + probe[0], probe[1]
        b = term.prox(v, t)
        # Compare with other values of the prox, which are feasible even if the function is a constraint.
        starts = xp.stack([v] * 5 + [b + 0.1 * (v - b), 0.9 * b])
        steps = t * xp.array([1.0, 0.5, 0.9, 1.1, 2.0, 0.001, 0.001])
        candidates = map_in_turn(lambda pair: term.prox(*pair), (starts, steps))
        costs = map_in_turn(lambda rival: t * term.value(rival) + xp.sum((rival - v) ** 2) / 2, candidates)
        suboptimal = (costs < costs[0] - by_precision(1e-7, 1e-3) * xp.abs(costs[0])).any()
        by_derivative = derivative_faults(term, v, t, 1 + xp.abs(centre).max())
        return xp.concatenate([xp.stack([~xp.isfinite(b).all(), suboptimal]), by_derivative])

    draws = np.random.default_rng(0).normal(size=(len(_STEPS), *centre.shape))
    return xp.any(map_in_turn(at, (as_floats(draws), as_floats(_STEPS))), axis=0)
