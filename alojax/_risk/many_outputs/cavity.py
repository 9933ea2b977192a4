"""Approximate leave-one-out steps for a `HessianFree` problem, at the cost of a few gradients.

Without row i, its prediction moves by ``Qᵢgᵢ``, where ``Qᵢ = XᵢH₋ᵢ⁻¹Xᵢᵀ``. The cavity method (Obuchi and Kabashima
2018) takes ``Qᵢ`` to be diagonal, and finds it from a Hessian in which each row's curvature d is lowered to
``d / (1 + dq)``. Here that Hessian is a `BlockDiagonal`. These steps are too long or too short by a factor that depends
on the data, which `thin_folds` measures.
"""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, dot, ratio, total, totals, xp
from ..._backend.choice import on_host
from ..._backend.compilation import fetch, program
from ..._backend.control import map_in_turn, scan
from ..._data.rows import on_rows
from ..._solvers.smooth.hessian_free import HessianFree
from ..._solvers.smooth.truncated_newton import ROUGH_FORCING, active_in, evaluated_alone, inverse_times
from ..covariance import CovarianceTerms, pair_term
from ..refits.priority_sample import Line
from ..scoring import Rows, Scorer

_ROUNDS = 2
"""Of the fixed-point iteration. More change the steps' length, but hardly their proportions."""
_RIVALS = 0.4
"""Under a softmax the wrong classes' curvatures largely cancel, which shortens their steps to about this share."""
_MOST_OWN_ROWS = 512
_PROBED_NUMBERS, _MOST_PROBES = 2**17, 16
"""A larger problem gets fewer probes. Its pair term sums more terms of like size, so each probe is more accurate."""


class Cavity(NamedTuple):
    """The steps of a solution.

    Attributes
    ----------
    g, d
        As in `LossTerms`, in float32.
    q
        The diagonals of the ``Qᵢ``, times the share of each row that leaves.
    unusual
        Each row's leverage if all had the mean curvature. A row that alone fits a column has almost no slope, and so
        almost no step, though its held-out prediction may be far off.
    """

    rows: Rows
    g: Array
    d: Array
    q: Array
    unusual: Array


def cavity_of(problem: HessianFree, theta: Array, fraction: Array) -> Cavity:
    """For the solution of a `ready` problem."""
    found = evaluated_alone(problem, theta)
    return _cavity(problem, theta, found.z, found.g, fraction)


@program
def _cavity(problem: HessianFree, theta: Array, z: Array, g: Array, fraction: Array) -> Cavity:
    z, g, rough, active = z[0], g[0].astype(np.float32), problem.along_axes(), active_in(problem, theta)
    curvatures = rough.curvature_given(z, g)
    d, fraction = rough.diagonals(curvatures).astype(np.float32), fraction.astype(np.float32)[:, None]

    def improved(q: Array, _: Array) -> tuple[Array, None]:
        inverse = problem.approximate_inverse(d / (1 + q * d))
        inverse = inverse if active is None else inverse.restricted(problem.by_output(active))
        return fraction * inverse.row_variances().T, None

    q, _ = scan(improved, xp.zeros_like(d), xp.arange(_ROUNDS))
    if problem.loss.softmax and on_host():
        q = _with_own_classes(problem, d, q, active, fraction[:, 0])
    leverage, curvature = (each.astype(z.dtype) for each in totals(q * d / (1 + q * d) / fraction, d / (1 + q * d)))
    mean = (problem.weights * (total(curvature) / total(problem.weights) / z.shape[1])).astype(np.float32)
    l2 = rough.strength * problem.by_output(rough.form.diagonal(theta))[0]
    unusual = mean * rough.design.row_squares(ratio(1, rough.design.squares(mean) + l2))
    shifts = q * (xp.where(g > 0, _RIVALS * g, g) if problem.loss.softmax else g)
    return Cavity(Rows(z, z + shifts, leverage), g, curvatures, q, unusual)


def _with_own_classes(problem: HessianFree, d: Array, q: Array, active: Array | None, fraction: Array) -> Array:
    """``q`` with a better entry for each row's own class, which about halves the rows that must be refitted.

    Most of a class's curvature is on its own rows, and they are too few for a diagonal to stand for them. So only the
    other rows are approximated. If those give the covariances C among the own rows, the fit on all has
    ``V = (C⁻¹ + D)⁻¹``, and ``qᵢ = Vᵢᵢ / (1 − dᵢVᵢᵢ)``.
    """
    is_own = np.arange(d.shape[1]) == problem.y[:, None]
    others = problem.approximate_inverse(np.where(is_own, 0, d / (1 + q * d)))
    others = others if active is None else others.restricted(problem.by_output(active))
    for label, own in enumerate(is_own.T):
        if len(rows := np.flatnonzero(own & (d[:, label] > 0))) <= _MOST_OWN_ROWS:
            covariances, roots = others.row_covariances(label, rows), np.sqrt(d[rows, label], dtype=float)
            inverse = np.linalg.inv(np.eye(len(rows)) + roots * covariances * roots[:, None])
            variances = np.einsum("ij,ji->i", inverse, roots[:, None] * covariances) / roots
            slack = 1 - fraction[rows] * roots**2 * variances
            q[rows, label] = np.where((variances > 0) & (slack > 0), fraction[rows] * variances / slack, q[rows, label])
    return q


def probed_covariance(
    problem: HessianFree, theta: Array, cavity: Cavity, predictions: Array, scorer: Scorer
) -> CovarianceTerms:
    """`at_full_fit` by a few solves. ``Dᵢⱼ = −aᵢᵀXᵢH⁻¹Xⱼᵀbⱼ``, where a row has the slopes a and b once it is held out.

    Those of its metric, m, give ``a = m + DQm``, and those of its loss ``b = g + DQg``. The pair term is Hutchinson's
    estimate of ``4·tr(D_AB·D_BA)``, for random halves A and B of the rows or groups. A few large groups have
    no diagonal Q. Each then gets a solve with its own ``H₋ᵢ``, and ``Dᵢⱼ = −mᵢᵀXᵢH₋ᵢ⁻¹Xⱼᵀbⱼ``.
    """
    groups, width = scorer.groups, int(np.clip(_PROBED_NUMBERS // (predictions.size + len(theta)), 1, _MOST_PROBES))
    rows, active, sets = cavity.rows, active_in(problem, theta), len(scorer.y) if groups is None else groups.count
    m = Line(scorer, rows.fitted, predictions).slopes()
    at_fit = None if scorer.metric is None else Line(scorer, rows.fitted, rows.fitted).slopes()
    are_few = groups is not None and not groups.overlap and sets <= _MOST_PROBES

    def sides_of(probes: Array) -> tuple[tuple[Array, Array, Array], Array]:
        # A row's repeats count as so many observations.
        scaled, share = probes * scorer.fraction**0.5, np.float32(not are_few)
        slopes, sides = _sides(problem, cavity, predictions, m, at_fit, scorer, scaled, np.array(share))
        return slopes, fetch(sides) if active is None else fetch(sides) * active

    def solved(problem: HessianFree, sides: Array) -> Array:
        return xp.nan_to_num(inverse_times(problem, theta, sides, ROUGH_FORCING))

    def along(slopes: tuple[Array, Array, Array], moves: Array) -> list[Array]:
        return [each.astype(theta.dtype) for each in fetch(_along_slopes(problem, slopes, moves))]

    def of_probes(draws: Array) -> tuple[Array, Array, Array]:
        slopes, sides = sides_of(probes := draws if groups is None else groups.to_rows(draws.T).T)
        forth, back, through = along(slopes, solved(problem, sides))
        forth = forth if groups is None else groups.to_rows(groups.sum(forth.T)).T
        return xp.sum((probes == 0) * scorer.fraction * forth * back), through, xp.any(sides[:width])

    def of_group(own: Array) -> tuple[Array, Array]:
        by_metric, by_loss, _ = sides_of(own[None])[1]
        return solved(problem.replace(weights=problem.weights * (1 - own)), by_metric), by_loss

    if are_few:
        assert groups is not None
        moves, forces = map_in_turn(of_group, 1.0 * (groups.labels == xp.arange(sets)[:, None]))
        slopes, sides = sides_of(xp.zeros((1, len(scorer.y))))
        pair, through = pair_term(moves @ forces.T * (1 - xp.eye(sets))), along(slopes, solved(problem, sides))[2]
        return CovarianceTerms(-through, scorer.weights, pair, None, ~xp.any(moves))
    batches = -(-(_MOST_PROBES**2) // (sets * width))
    draws = np.random.default_rng(0).choice([-1.0, 0, 0, 1], (batches, width, sets))
    pairs, through, has_slope = map_in_turn(of_probes, draws)
    return CovarianceTerms(-through[0], scorer.weights, 4 * pairs.mean() / width, None, ~xp.any(has_slope))


@program
def _sides(
    problem: HessianFree,
    cavity: Cavity,
    predictions: Array,
    m: Array,
    at_fit: Array | None,
    scorer: Scorer,
    probes: Array,
    share: Array,
) -> tuple[tuple[Array, Array, Array], Array]:
    """The slopes a, b and g, and the right-hand sides. ``at_fit`` is m in the full fit, or None for the loss's.

    With a ``share`` of 0 in place of 1, a is m itself.
    """
    (z, *_), g, d, q, _ = cavity
    rough, tested = problem.along_axes(), scorer.tested > 0
    shift = on_rows(tested, predictions - z).astype(np.float32)
    stretch = ratio(*totals(*(tested * each for each in totals(g * shift, g * q * g)))).astype(np.float32)
    a, b = m + rough.curvature_times(d, share * stretch * q * m), g + rough.curvature_times(d, shift)
    at_fit = problem.loss.metric_scale * on_rows(tested, g) if at_fit is None else at_fit
    probes = probes.astype(np.float32)[..., None]
    transposed_times = problem.replace(design=problem.design.in_float32()).transposed_times
    sides = xp.concatenate([transposed_times(probes * a), transposed_times(probes * b), transposed_times(at_fit[None])])
    return (a, b, g), sides.astype(z.dtype)


@program
def _along_slopes(
    problem: HessianFree, slopes: tuple[Array, Array, Array], solved: Array
) -> tuple[Array, Array, Array]:
    (a, b, g), count = slopes, len(solved) // 2
    moves = problem.replace(design=problem.design.in_float32()).shift(solved.astype(np.float32))
    return dot(a, moves[count:-1]), dot(b, moves[:count]), dot(g, moves[-1])
