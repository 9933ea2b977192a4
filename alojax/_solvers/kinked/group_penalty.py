"""The sparse group lasso's penalty and its derivatives, in NumPy."""

from typing import NamedTuple

import jax
import numpy as np

from ...penalties._forms import Structured
from ...penalties._terms import Chain, GroupNorms, L1Norm, Term
from ..l1.active_set import TIE_MARGIN


class Groups(NamedTuple):
    """``Σ l1·|θ| + Σ bounds·‖θ_g‖``, where ``labels`` gives each coordinate's group."""

    labels: np.ndarray
    bounds: np.ndarray
    l1: np.ndarray

    def scaled(self, strength: float) -> "Groups":
        return Groups(self.labels, strength * self.bounds, strength * self.l1)

    def restricted(self, mask: np.ndarray) -> "Groups":
        return Groups(self.labels[mask], self.bounds, self.l1[mask])

    def lengths(self, theta: np.ndarray) -> np.ndarray:
        return np.sqrt(self._sum(theta**2))

    def support(self, theta: np.ndarray) -> np.ndarray:
        """The coordinates in which the penalty is differentiable at ``theta``."""
        return (theta != 0) | (self._in_smooth_group(theta) & (self.l1 == 0))

    def rise(self, theta: np.ndarray, step: np.ndarray) -> float:
        """``R(theta + step) − R(theta)``, in a form that does not cancel."""
        squares = step * (2 * theta + step)
        by_group = _ratio(self._sum(squares), self.lengths(theta) + self.lengths(theta + step))
        return self.bounds @ by_group + self.l1 @ _ratio(squares, abs(theta) + abs(theta + step))

    def entry_ratios(self, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The gradient's size over its bound, by coordinate or by group. It is above 1 if a coordinate would enter."""
        l1, bounds = (x * (1 + TIE_MARGIN[0]) for x in (self.l1, self.bounds))
        excess = np.maximum(abs(gradient) - l1, 0)
        entry_ratios = np.where(
            self._in_smooth_group(theta), _ratio(abs(gradient), l1), _ratio(self.lengths(excess), bounds)[self.labels]
        )
        return np.where(self.support(theta) | (excess == 0), 0, entry_ratios)

    def prox(self, v: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The prox at ``v``, with a step length for each group."""
        v = np.sign(v) * np.maximum(abs(v) - steps[self.labels] * self.l1, 0)
        return v * np.maximum(1 - _ratio(steps * self.bounds, self.lengths(v)), 0)[self.labels]

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        """The gradient on the support."""
        return self.l1 * np.sign(theta) + theta * _ratio(self.bounds, self.lengths(theta))[self.labels]

    def curvature(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The Hessian's rows, columns and values. A group's block is ``bound·(I − uuᵀ)/‖θ‖``, for ``u = θ/‖θ‖``."""
        lengths = self.lengths(theta)
        unit, curvatures = _ratio(theta, lengths[self.labels]), _ratio(self.bounds, lengths)[self.labels]
        rows, columns = np.divmod(np.flatnonzero(self.labels == self.labels[:, None]), len(theta))
        return rows, columns, curvatures[rows] * ((rows == columns) - unit[rows] * unit[columns])

    def _in_smooth_group(self, theta: np.ndarray) -> np.ndarray:
        return ((self.lengths(theta) > 0) | (self.bounds == 0))[self.labels]

    def _sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.labels, values, len(self.bounds))


def is_grouped(form: Structured) -> bool:
    """Whether the term is one sum of group norms, plus any ℓ1 terms."""
    terms = jax.tree.leaves(form.term, is_leaf=lambda node: isinstance(node, Term) and not isinstance(node, Chain))
    return [type(term) for term in terms if isinstance(term, Term) and not isinstance(term, L1Norm)] == [GroupNorms]


def groups_of(form: Structured, intercept: bool) -> Groups:
    """The `Groups` of a form that `is_grouped`. An intercept is a group with the bound 0."""
    leaves = _leaves(form.term)
    ((weight, lengths),) = (leaf for leaf in leaves if isinstance(leaf[1], GroupNorms))
    assert isinstance(lengths, GroupNorms)
    l1 = np.zeros(form.columns + intercept)
    l1[: form.columns] = sum(share * np.asarray(term.weights) for share, term in leaves if isinstance(term, L1Norm))
    labels = np.append(lengths.labels, np.full(int(intercept), len(lengths.weights)))
    return Groups(labels, np.append(weight * np.asarray(lengths.weights, np.float64), 0), l1)


def _leaves(term: Term) -> list[tuple[float, Term]]:
    if not isinstance(term, Chain):
        return [(1.0, term)]
    pairs = zip(term.weights, term.terms, strict=True)
    return [(float(weight) * share, leaf) for weight, part in pairs for share, leaf in _leaves(part)]


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.inf)
