"""ALO's error where refits cost too much: the first-order effect of a second Newton step, for a sample of the sets.

ALO's step δ ignores changes in the curvature and in the support, so the held-out objective still has a gradient r at
its end. A second step ``−H⁻¹r`` would change the set's metric by ``−aᵀr``, where H is the Hessian without the set and
the *adjoint* a solves ``Ha = ∇metric``. There is a term for each cause of r: the curvature, coefficients that reach 0,
and columns that enter.

Arrays have a leading axis over the sampled sets. ``own`` marks the rows that a set predicts, ``gone`` those that it
leaves out, and ``kept`` is the share of each row's weight that remains.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import Array, Index, Numeric, ratio, totals, xp
from .._backend.control import in_cached_chunks, map_together, opaque
from .._backend.memory import CHUNK_NUMBERS
from .._inputs.prox import derivative_faults
from .._linalg.design import with_weight
from .._solvers.coupled.block_model import BlockModel, block_model
from .._solvers.kinked.envelope import SmoothedLoss, SmoothedPenalty, with_prox_step
from .._solvers.local_model import LocalModel
from ..penalties._forms import L1, Form
from .blocks import row_steps, set_steps
from .scoring import Rows, Scorer, Sensitivity

_SAMPLE = 48
CROWDED = 0.9
"""ALO fails for a kinked loss once (rows at a kink) / (free coefficients) reaches this."""


class _Response(NamedTuple):
    """For each set of the sample, how the coordinates, the predictions and the ℓ1 problem's gradient change."""

    theta: Array
    z: Array
    gradient: Any


class _CoupledResponse(NamedTuple):
    """A `_Response`, and the changes in the rows' slopes and `joined` predictions. ``work`` is ``δᵀHδ``."""

    response: _Response
    slopes: Array
    predictions: Array
    work: Array


def sample(sizes: Array, count: int) -> tuple[Array, Array]:
    """A systematic sample of ``count`` indices, in proportion to ``sizes``, and its inverse-probability weights."""
    if len(sizes) <= count:
        return xp.arange(len(sizes)), xp.ones_like(sizes)
    running = xp.cumsum(sizes)
    marks = running[-1] * ((np.arange(count) + 0.5) / count).astype(running.dtype)
    index = xp.searchsorted(running[:-1], marks)
    return index, running[-1] / count / xp.where(sizes[index] > 0, sizes[index], 1)


def estimated_error(local: LocalModel, rows: Rows, scorer: Scorer, sensitivity: Sensitivity, scale: Array) -> Array:
    """ALO's error divided by ``scale``: ``|Σt| + c·Σ|t|`` for the terms t. c is 1/5, or 1/2 for a ``stiff`` form."""
    if local.support is None and local.problem.quadratic:
        return xp.zeros(())
    groups, design = scorer.groups, (local.support or local).problem.design
    index, inflation = sample(sensitivity.gaps if groups is None else groups.sum(sensitivity.gaps), _SAMPLE)
    model, of_metric = local, sensitivity.slopes
    if local.problem.coupling is not None:
        model, of_metric = block_model(local, groups).with_slopes(of_metric)
    by_group = groups and (set_steps(model, groups, model.g), set_steps(model, groups, of_metric, True))
    form = local.problem.form
    if isinstance(form, SmoothedPenalty):
        form = with_prox_step(local.problem, local.theta, local.d, local.factor.basis())

    def of_chunk(chunk: Index) -> Array:
        own = 1.0 * (index[chunk][:, None] == (xp.arange(len(local.z)) if groups is None else groups.labels))
        gone = own if groups is None else 1.0 * groups.absent(index[chunk])
        kept = 1 - gone * scorer.fraction
        by_loss, both = None, by_group and [each[index[chunk]] for each, _ in by_group]
        if isinstance(model, BlockModel):
            sides = (scorer.fraction[:, None] * model.g, of_metric)
            steps, adjoints = both or [row_steps(model, index[chunk], each, scorer.fraction) for each in sides]
            found = _respond_coupled(local, model, steps, kept, gone[..., None] * sides[0])
            step = found.response
            adjoint = _respond_coupled(local, model, adjoints, kept, own[..., None] * of_metric).response
            by_loss = _by_coupled_loss(local, found, adjoint.z, kept, own, sensitivity.slopes)
        elif both:
            steps, adjoints = both
            step = _respond(local, steps, kept, gone, local.g)
            adjoint = _respond(local, adjoints, kept, own, sensitivity.slopes)
        else:
            step, adjoint = _row_responses(local, index[chunk], kept, gone, scorer.fraction, sensitivity.slopes)
        causes = [] if local.problem.quadratic else [_by_curvature(local, rows, form, step, adjoint, kept, by_loss)]
        if local.support is not None:
            causes += [_by_leaving(local, step, adjoint), _by_entering(local, step, adjoint, kept)]
        return xp.stack(causes, axis=1)

    width = CHUNK_NUMBERS // (model.d.size + design.size)
    errors = in_cached_chunks(of_chunk, len(index), width) * inflation[:, None]
    errors /= scale
    net, gross = totals(errors.ravel(), xp.abs(errors).ravel())
    # Terms that cancel in the sample may not in the other sets, above all if steps cross a structured penalty's kinks.
    return xp.where(_is_unfit(local, rows), np.inf, xp.abs(net) + (0.5 if form.stiff else 0.2) * gross)


def _row_responses(
    local: LocalModel, index: Array, kept: Array, gone: Array, fraction: Array, slopes: Array
) -> list[_Response]:
    """For the single rows ``index``: the responses to ALO's step δ, and to the adjoint a."""
    both = (local.problem.by_row(fraction) * local.g, slopes)
    if local.problem.outputs is not None:
        return [_respond(local, row_steps(local, index, each, fraction), kept, gone, each) for each in both]
    # δ and a are both multiples of H⁻¹xᵢ, so one product with the design serves.
    white = local.whiten(index)[:, 0]
    solved = local.solve(white)
    gains = 1 / (1 - (fraction * local.d)[index] * xp.vecdot(white, solved))
    unit = _respond(local, solved * gains[:, None], kept, gone, 1)
    return [jax.tree.map(lambda part, each=each: part * each[index, None], unit) for each in both]


def _respond(local: LocalModel, steps: Array, kept: Array, gone: Array, slopes: Numeric) -> _Response:
    theta = local.factor.unwhiten(steps)
    z = local.problem.shift(theta)
    if local.support is None:
        return _Response(theta, z, None)
    return _Response(theta, z, local.support.problem.transposed_times(kept * local.d * z - gone * slopes))


def _respond_coupled(
    local: LocalModel, model: BlockModel, steps: Array, kept: Array, slopes: Array
) -> _CoupledResponse:
    """The response to steps of the `block_model`, and to the slopes that cause them."""
    theta = model.factor.unwhiten(steps)
    moved, blocks = model.problem.shift(theta), model.problem.blocks
    lost, _ = blocks.collected(slopes + (1 - kept)[..., None] * xp.einsum("ijk,sik->sij", model.d, moved))
    change = local.problem.curvature_times(local.d, moved[..., 0]) - lost
    gradient = local.support and local.support.problem.transposed_times(change)
    response = _Response(theta[:, : len(local.theta)], moved[..., 0], gradient)
    predictions = blocks.predictions(moved[..., 0], theta[:, len(local.theta) :])
    return _CoupledResponse(response, change, predictions, model.problem.inner(slopes, moved))


def _by_coupled_loss(
    local: LocalModel, step: _CoupledResponse, effects: Array, kept: Array, own: Array, of_metric: Array
) -> Array:
    """As `_by_loss`, where removing a set changes the slopes of all rows, and any shared parameters."""
    moves = step.response.z
    fewer = local.problem.near(local.d).reweighted(kept * local.problem.weights, rescale=False)
    _, next_g, next_d = fewer.terms(local.z + moves)
    remainders = next_g - local.g - step.slopes
    # The curvature at the end of a step has changed about twice as much as its mean along the step.
    left = xp.clip(1 + 2 * ratio(xp.vecdot(moves, remainders), xp.abs(step.work)), 0.1, 1)
    missed = xp.where(of_metric == 0, 0, of_metric * (fewer.joined(local.z + moves, next_d) - step.predictions))
    return xp.vecdot(own, missed.reshape(*own.shape, -1).sum(axis=-1)) - xp.vecdot(effects, remainders) / left


def _is_unfit(local: LocalModel, rows: Rows) -> Array:
    """Whether ALO is invalid: rows at a kink determine the fit, or a user's prox has a wrong derivative there."""
    problem, form, unfit = local.problem, local.problem.form, xp.array(False)
    if isinstance(problem, SmoothedLoss) and not problem.interpolates:
        held = form.held(local.theta) if isinstance(form, SmoothedPenalty) else 0
        at_kink = xp.sum(rows.leverage * (local.d * problem.width > problem.weights / 2))
        unfit = at_kink >= CROWDED * (xp.sum(local.factor.variances() > 0) - held)
    if isinstance(form, SmoothedPenalty) and form.whole.term.supplied:
        v = form.whole.arguments(local.theta) + form.reach * form.multipliers
        unfit |= derivative_faults(form.whole.term, v, form.reach * form.strength, xp.abs(v).mean()).any()
    return unfit


def _by_curvature(
    local: LocalModel, rows: Rows, form: Form, step: _Response, adjoint: _Response, kept: Array, by_loss: Array | None
) -> Array:
    """The term ``−aᵀr`` for the change in the curvatures of the loss and the penalty along the step."""
    problem = local.problem
    if by_loss is not None:
        errors = by_loss
    elif isinstance(problem, SmoothedLoss):
        # Usually |∂zᵢ/∂gᵢ| is qᵢ. At a kink qᵢ is nearly 0, so use |z̃ᵢ − zᵢ| / |gᵢ|, from the held-out prediction z̃ᵢ.
        released = xp.abs((rows.predictions - rows.fitted) / local.g)
        reach = xp.where((rows.leverage > 0.5) & (local.g != 0), released, local.row_variances())
        remainders = problem.remainders(local.z, step.z, reach)
        errors = -xp.where(kept * problem.weights == 0, 0, kept * adjoint.z * remainders).sum(axis=1)
    elif problem.loss.quadratic:
        errors = xp.zeros(len(kept))
    else:
        errors = _by_loss(local, step.z, adjoint.z, problem.by_row(kept))
    if form.quadratic:
        return errors
    # A prox may call LAPACK, which is kept unbatched.
    remainders = map_together(lambda each: opaque(type(form).remainder, form, local.theta, each), step.theta)
    return errors - problem.strength * xp.vecdot(adjoint.theta, remainders)


def _by_loss(local: LocalModel, moves: Array, effects: Array, kept: Array) -> Array:
    """``−Σ effects·(g(z + moves) − g − d·moves)`` over the kept rows, where ``moves = Xδ`` and ``effects = Xa``."""
    problem = local.problem
    _, next_g, next_d = problem.terms(local.z + moves)
    foreseen, effects = problem.curvature_times(local.d, moves), kept * effects
    remainders = xp.where(effects == 0, 0, effects * (next_g - local.g - foreseen))
    # The second step is longer by the factor by which the curvature along δ has fallen at its end.
    own = (1 - kept) * moves * local.g
    lost = xp.where(kept == 0, 0, kept * (foreseen - problem.curvature_times(next_d, moves)) * moves)
    remainders, curvature, lost = totals(*(each.reshape(len(moves), -1) for each in (remainders, own, lost)))
    return -remainders / xp.clip(1 - lost / xp.where(curvature != 0, xp.abs(curvature), 1), 0.1, 1)


def _by_leaving(local: LocalModel, step: _Response, adjoint: _Response) -> Array:
    """The change in the metric from stopping at 0 each coefficient that the step takes through it."""
    support = local.support
    assert support is not None and isinstance(support.problem.form, L1)
    l1, l2 = (support.problem.strength * part for part in (support.problem.form.l1, support.problem.form.rest.l2))
    if support.index is None:
        # With far more active columns than rows, each one's curvature is nearly its penalty's alone.
        theta, variance = support.theta, ratio(1, l2)
        change, effect = -variance * step.gradient, -variance * adjoint.gradient
    else:
        theta, l1, variance = support.theta[support.index], l1[support.index], local.factor.variances()
        change, effect = step.theta, adjoint.theta
    holding = xp.clip(-xp.sign(theta) * (theta + change) / xp.where(variance > 0, variance, 1), 0, 2 * l1)
    return xp.sum(effect * xp.sign(theta) * holding, axis=1)


def _by_entering(local: LocalModel, step: _Response, adjoint: _Response, kept: Array) -> Array:
    """The change in the metric from one step of steepest descent in the columns whose gradient passes its bound."""
    support = local.support
    assert support is not None and isinstance(support.problem.form, L1)
    form, strength = support.problem.form, support.problem.strength
    bounds = xp.where((support.theta == 0) & (strength * form.l1 > 0), strength * form.l1, np.inf)
    gradient = support.problem.transposed_times(local.g) + step.gradient
    design, used = with_weight(support.problem.design, (xp.abs(gradient) > bounds).any(axis=0))
    gradient, bounds, l2 = gradient[:, used], bounds[used], strength * form.rest.l2[used]
    excess = gradient - xp.clip(gradient, -bounds, bounds)
    squares = design.squares(xp.abs(local.problem.diagonals(local.d))) + l2
    direction = excess / xp.where(squares > 0, squares, 1)
    moves = design.times(direction)
    slopes = kept * local.problem.curvature_times(local.d, moves)
    # The active coefficients adjust too, so the curvature is the Schur complement given them.
    curvature = xp.vecdot(slopes, moves) - local.energy(slopes) + direction**2 @ l2
    floor = 1e-3 * xp.vecdot(excess, direction)
    length = 1e3 * floor / xp.where(floor > 0, xp.maximum(curvature, floor), 1)
    return length * xp.vecdot(direction, adjoint.gradient[:, used])
