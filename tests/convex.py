"""Models that have a prox, each beside the same objective in cvxpy."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np

from alojax import losses, penalties

SHAPE = (60, 12)
GROUPS, SEQUENCE = np.array(list("aabbbcddddee")), np.repeat([2.0, 1.5, 1.5, 0.5], 3)
BENDS = np.diff(np.eye(12), 2, axis=0)
GRID = np.r_[np.kron(np.diff(np.eye(4), axis=0), np.eye(3)), np.kron(np.eye(4), np.diff(np.eye(3), axis=0))]


def total(b):
    return jnp.abs(b).sum()


def shrink(v, t):
    return v - jnp.clip(v, -t, t)


def by_group(b):
    return sum(np.sqrt(np.sum(label == GROUPS)) * cp.norm(b[label == GROUPS]) for label in set(GROUPS))


PENALTIES = {
    "group": (lambda s: penalties.GroupLasso(s, GROUPS), by_group),
    "sparse group": (lambda s: penalties.GroupLasso(s, GROUPS, 0.4), lambda b: 0.6 * by_group(b) + 0.4 * cp.norm1(b)),
    "fused": (penalties.FusedLasso, lambda b: cp.norm1(cp.diff(b))),
    "trend": (lambda s: penalties.GeneralizedLasso(s, BENDS), lambda b: cp.norm1(BENDS @ b)),
    "image": (lambda s: penalties.GeneralizedLasso(s, GRID), lambda b: cp.norm1(GRID @ b)),
    "slope": (lambda s: penalties.Slope(s, SEQUENCE), lambda b: cp.dotsort(cp.abs(b), SEQUENCE)),
    "max": (lambda s: penalties.MaxNorm(8 * s), lambda b: 8 * cp.norm_inf(b)),
    "nuclear": (lambda s: penalties.NuclearNorm(s, (3, 4)), lambda b: cp.normNuc(cp.reshape(b, (3, 4), "C"))),
    "own": (lambda s: penalties.Custom(s, total, prox=shrink), cp.norm1),
    "ridge": (penalties.Ridge, lambda b: cp.sum_squares(b) / 2),
    "lasso": (penalties.Lasso, cp.norm1),
    "net": (penalties.ElasticNet, lambda b: cp.norm1(b) / 2 + cp.sum_squares(b) / 4),
    "sparse fused": (
        lambda s: penalties.FusedLasso(s) + penalties.Lasso(s / 2) + penalties.Ridge(s),
        lambda b: cp.norm1(cp.diff(b)) + cp.norm1(b) / 2 + cp.sum_squares(b) / 2,
    ),
    "bounded": (
        lambda s: penalties.Box(0, 0.5) + penalties.Lasso(s),
        lambda b: cp.norm1(b) + cp.transforms.indicator([b >= 0, b <= 0.5]),
    ),
}
LOSSES = {
    "squared": (losses.Squared(), "real", lambda y, z: cp.square(y - z) / 2),
    "logistic": (losses.Logistic(), "binary", lambda y, z: cp.logistic(z) - cp.multiply(y, z)),
    "huber": (losses.Huber(0.5), "real", lambda y, z: cp.huber(y - z, 0.5) / 2),
    "hinge": (losses.Hinge(), "binary", lambda y, z: cp.pos(1 - cp.multiply(2 * y - 1, z))),
    "absolute": (losses.Absolute(), "real", lambda y, z: cp.abs(y - z)),
    "pinball": (losses.Pinball(0.8), "real", lambda y, z: 0.8 * cp.pos(y - z) + 0.2 * cp.neg(y - z)),
    "tube": (losses.EpsilonInsensitive(0.3), "real", lambda y, z: cp.pos(cp.abs(y - z) - 0.3)),
}


def convex_fit(loss, penalty, strength, X, y, weights=None, offset=0):
    """The coefficients and the intercept, and the objective as a function of both."""
    coef, intercept = cp.Variable(X.shape[1]), cp.Variable()
    weights = np.ones(len(y)) if weights is None else weights
    objective = weights @ LOSSES[loss][2](y, X @ coef + intercept + offset) + strength * PENALTIES[penalty][1](coef)
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)

    def value(*point):
        coef.value, intercept.value = map(np.asarray, point)
        return objective.value

    return coef.value.copy(), float(intercept.value), value
