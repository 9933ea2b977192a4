"""The least strength of a structured penalty that solvers can distinguish from 0.

Below it, a solver would stop at any minimizer of the loss alone, and a refit at its start. The solution has a limit as
the strength tends to 0, and at ε times `_unit` it is within about ε of that limit.
"""

from ..._backend.arrays import Array, greatest, ratio, stop_gradient, total, xp
from ..._backend.control import if_needed
from ..._backend.precision import by_precision
from ...penalties._forms import Structured
from ..problem import Problem

_NEGLIGIBLE = 1e-5
"""Below this multiple of `_unit`, a solver that stops at small steps may stop too soon."""


def least_strength(problem: Problem) -> Array | None:
    """The least strength. None if the penalty is not structured, or for a likelihood, where there may be no limit."""
    if not isinstance(problem.form, Structured) or not (problem.loss.kinked or problem.loss.quadratic):
        return None
    return by_precision(1e-7, 1e-5) * _unit(stop_gradient(problem))


def resolved(problem: Problem, least: Array | None) -> Problem:
    """The problem with a positive strength raised to at least ``least``."""
    if least is None:
        return problem
    raised = (problem.strength > 0) & (problem.strength < least)
    return if_needed(
        raised, lambda: problem.replace(strength=xp.where(raised, least, problem.strength)), lambda: problem
    )


def is_negligible_strength(problem: Problem) -> bool:
    """On the host: whether a structured penalty barely affects the predictions, but may still break ties."""
    return bool(problem.design.size >= problem.design.rows and problem.strength < _NEGLIGIBLE * _unit(problem))


def _unit(problem: Problem) -> Array:
    """The strength that would balance a typical gradient of the loss on the shortest column."""
    form, z = problem.form, problem.offset
    assert isinstance(form, Structured)
    if problem.loss.quadratic and problem.intercept:
        z = z + problem.weights @ (problem.y - z) / total(problem.weights)
    g = problem.slopes(z)
    lengths, ones = problem.design.lengths(), xp.ones_like(form.arguments(xp.zeros(problem.coordinates)))
    shortest = ratio(1, greatest(ratio(1, lengths[: form.columns])))
    return shortest * xp.sqrt(xp.mean(g**2)) * ratio(ones.size, form.term.value(ones))
