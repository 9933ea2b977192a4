"""Standard errors from their definition in docs/methods.md, with an explicit Hessian for each left-out set."""

import jax
import numpy as np
from reference import with_ones


def by_definition(metrics, slopes, forces, hessians, penalty, weights=None, near=None):
    """``se² = (var(m) + τ) / n``, where ``Dᵢⱼ = slopeᵢᵀ·H₋ᵢ⁻¹·forceⱼ``.

    The first four are by row: the held-out metric and its gradient in the parameters, and the weighted loss's held-out
    gradient and its Hessian. Row i of ``near`` marks the rows that leave with row i. Terms are summed over those
    neighborhoods, and only disjoint ones are paired.
    """
    weights = np.ones(len(metrics)) if weights is None else weights
    near = np.eye(len(metrics), dtype=bool) | (False if near is None else near)
    members, weights = near / np.sqrt(near.sum(axis=0)), weights / weights.sum()
    inverses = np.linalg.pinv(np.tensordot(~near, hessians, 1) + penalty, rcond=1e-12, hermitian=True)
    D = members @ (np.einsum("i,ip,ipq->iq", weights, slopes, inverses) @ forces.T) @ members.T
    D[near @ near.T] = 0

    count = 1 / np.sum((members @ weights) ** 2) if near.sum() > len(near) else np.count_nonzero(weights)
    own = members @ (weights * (metrics - weights @ metrics))
    return np.sqrt(own @ own * count / (count - 1) + max(np.sum(D * D.T), 0))


def of_squared_error(X, residuals, strength, weights=None, near=None):
    """For least squares under a ridge, from the held-out residuals. Several targets share their mean error."""
    weights, residuals = np.ones(len(X)) if weights is None else weights, np.reshape(residuals, (len(X), -1))
    A, targets = with_ones(X), np.eye(residuals.shape[1])
    gradients = np.einsum("ik,ip->ikp", residuals, A).reshape(len(X), -1)
    hessians = np.array([w * np.kron(targets, np.outer(a, a)) for a, w in zip(A, weights, strict=True)])
    penalty = np.kron(targets, np.diag(np.r_[strength * np.ones(X.shape[1]), 0]))
    slopes, forces = 2 * gradients / len(targets), weights[:, None] * gradients
    return by_definition(np.mean(residuals**2, axis=1), slopes, forces, hessians, penalty, weights, near)


def of_loss(loss, y, A, fitted, held_out, penalty, weights, near=None):
    """For a loss that is its own metric. Row i has a vector of predictions, whose Jacobian in the parameters is Aᵢ."""

    @jax.jit
    @jax.vmap
    def derivatives(y, z, held):
        d = jax.hessian(loss, 1)(y, z)
        return *jax.value_and_grad(loss, 1)(y, held), jax.grad(loss, 1)(y, z) + d @ (held - z), d

    values, slopes, forces, d = map(np.asarray, derivatives(y, fitted, held_out))
    slopes, forces = np.einsum("ik,ikp->ip", slopes, A), np.einsum("i,ik,ikp->ip", weights, forces, A)
    return by_definition(
        values, slopes, forces, np.einsum("i,ikp,ikl,ilq->ipq", weights, A, d, A), penalty, weights, near
    )
