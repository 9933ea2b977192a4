"""Approximate leave-one-out."""

from .._backend.arrays import stop_gradient
from .._backend.choice import is_transforming, on_host
from .._backend.compilation import compiled
from .._backend.precision import LOST_DIGITS
from .._data.stored import replaced
from .._data.types import ArrayLike, Key, MatrixLike, NeighborsLike, Numbers
from .._inputs.checks import Data, Inputs, checked
from .._inputs.entry import entry_point
from .._inputs.neighbors import groups_or_neighbors
from .._inputs.sets import Sets
from .._inputs.sizes import is_hessian_free, require_memory
from .._inputs.splits import as_groups, by_row_or_group, require_rows
from .._inputs.start import with_start
from .._linalg.matrix_free import Probing, as_probing
from .._model.metric import BoundMetric, MetricLike
from .._model.model import Model, loss_of, refits_share_scales
from .._model.targets import is_by_target
from .._solvers.batched.own_scales import can_be_rescaled
from .._solvers.fit import Fit, case_of
from .._solvers.l1.active_set import may_need_row_space
from .._solvers.local_model import LocalModel
from .._solvers.optimum import solve_from
from .._solvers.options import GENERAL, Options
from .._solvers.prepared import prepare
from ..penalties._forms import L1, Structured
from .blocks import leave_sets_out
from .covariance import Detail, at_full_fit, detail_of
from .dual import has_dual_form, in_dual_form
from .error import error_of
from .jumps import with_expected_jumps
from .leave_out import leave_out
from .many_outputs.hessian_free_loo import hessian_free_risk
from .refits.priority import likelihood_scale
from .refits.rescaling import with_rescaling_error
from .results.result import HeldOut, as_risk, completed, risk_by_target, warn_if_unreliable
from .results.risk import Risk
from .scoring import Rows, Scorer

_NO_JUMPS = (
    "jumps are known only for Lasso and ElasticNet, with a smooth loss of one output. Leave them out, and "
    "choose the strength by tune or path."
)


@entry_point
def alo(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    neighbors: NeighborsLike | None = None,
    uncertainty: bool = True,
    jumps: bool = False,
    probes: int | None = None,
    key: Key = 0,
    start: Fit | None = None,
) -> Risk:
    """Estimate the leave-one-out risk from one fit, by one Newton step per row.

    This is the method of Rahnama Rad and Maleki (2020), and of Wang, Zhou, Lu, Maleki and Mirrokni (2018) for ℓ1
    penalties. It is exact for the squared loss with a quadratic penalty or none. It works under ``jit``, ``vmap`` and
    ``grad``. Under an ℓ1 penalty derivatives hold the support fixed, so without ``jumps`` they are no guide to the
    strength.

    Parameters
    ----------
    X, y, weights, offset, start
        As for `fit`.
    metric
        One of `alojax.metrics` or a JAX function ``(y, z)`` of one row. By default, the loss's own.
    frequency
        Whether weights count repeated rows, which leave one at a time. Otherwise a row leaves with all its weight.
    groups
        A label per row, as numbers or text. The rows of a group leave together, and standard errors are by group.
    neighbors
        For rows in time or space, whose errors are dependent: each row is predicted by the fit that lacks its neighbors
        too, as in Wood's neighbourhood cross-validation. A whole number w stands for the w rows on each side. In a
        sparse boolean matrix, row i marks those of row i. Standard errors allow for dependence among neighbors.
    uncertainty
        False skips the work for ``se`` and ``interval``.
    jumps
        If true, derivatives under ``Lasso`` or ``ElasticNet`` include the expected jump in the risk as each column
        enters or leaves, as `tune`'s do, so that they can guide a strength. The value is unchanged. It needs a smooth
        loss of one output, and changes nothing under a smooth penalty. A metric with no slope, such as the AUC or the
        error rate, has only the jumps, which are no guide to the strength.
    probes
        Estimate the leverages from so many random solves, after Nobel, LeJeune and Candès (2024), and report the
        ``monte_carlo_error``. By default that is done only where X's shape and nonzeros make a factor too costly.
    key
        A JAX key or an integer, for the probes, or for the rows that are refitted where there are many classes.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If the fit failed or the result is not ``reliable``, unless the call is traced.
    """
    groups = groups_or_neighbors(groups, neighbors)
    options = Options(exact=groups is not None, probing=as_probing(probes, key) if on_host() else Probing())
    options = options._replace(ties=not is_transforming())
    if groups is not None and probes is not None:
        raise ValueError("probes cannot go with alo by groups or neighbors. Leave it out, or give those to loo.")
    model, data, bound = checked(model, X, y, weights, offset, metric, probes is not None, in_turn=True)
    model, split, detail = with_start(model, data, X, start), as_groups(groups, len(data.y)), detail_of(uncertainty)
    sets, jumps = split and split.sets, bool(jumps) and is_transforming()

    def estimate(model: Model, data: Data, detail: Detail, metric: BoundMetric | None = None) -> Risk:
        if is_hessian_free(model, data.X.shape, data.outputs):
            leaving = by_row_or_group(split, len(data.y))
            require_rows(leaving, data.y, data.weights, bool(frequency), loss_of(model).categorical)
        elif split:
            require_memory(model, data.X, data.outputs, exact=True)
        return alo_checked(
            model, data, metric, bool(frequency), sets, detail, options, jumps, refits_share_scales(model)
        )

    if is_by_target(model) and jumps:
        raise ValueError("jumps are known only for one output. Leave them out, or call alo on each column of y.")
    if is_by_target(model):
        scorer = Scorer(bound, loss_of(model), data.y, data.weights, bool(frequency), sets)
        risk = risk_by_target(estimate, model, data, scorer, None, detail)
    else:
        risk = estimate(model, data, detail, bound)
    risk = completed(risk, bound)
    warn_if_unreliable(risk, case=case_of(model, data, X))
    return risk


@compiled
def alo_checked(
    model: Model,
    data: Data,
    metric: BoundMetric | None,
    frequency: bool,
    groups: Sets | None,
    detail: Detail,
    options: Options = GENERAL,
    jumps: bool = False,
    rescales: bool = False,
) -> Risk:
    """`alo` for checked inputs, with no warnings.

    If it ``rescales``, the estimated error includes that of keeping standardized columns at the scales of all rows.
    """
    if is_hessian_free(model, data.X.shape, data.outputs):
        if jumps and model.penalty is not None and any(part.kink for part in model.penalty.summands):
            raise ValueError(_NO_JUMPS)
        inputs = Inputs(model, data, metric)
        risk = hessian_free_risk(inputs, frequency, groups, detail, None, options.probing.seed)
        return with_rescaling_error(risk, inputs, frequency, groups) if rescales else risk
    prepared = prepare(model, data, options)
    problem = prepared.problem
    scorer = Scorer(metric, problem.loss, problem.y, problem.weights, frequency, groups)
    # Under a transformation, one loop of refits measures the errors of ALO's step and of the scales together. A second
    # loop would double the compile time.
    at_once = rescales and not on_host() and can_be_rescaled(problem)
    at_once = at_once and not (isinstance(problem.form, L1) and may_need_row_space(problem, options))

    def read(local: LocalModel) -> HeldOut:
        rows = leave_out(local, scorer.fraction) if groups is None else leave_sets_out(local, groups, LOST_DIGITS)
        sensitivity, wanted = scorer.sensitivity(rows.fitted, rows.predictions), detail and not scorer.pooled
        error = error_of(problem, local, rows, scorer, sensitivity, prepared.coordinates.scale if at_once else None)
        return HeldOut(
            rows.predictions,
            rows.fitted,
            rows.leverage,
            error=stop_gradient(error),
            covariance=at_full_fit(local, rows.predictions, scorer, sensitivity, detail) if wanted else None,
            curvature=problem.mean_curvature(local.d),
            replicates=rows.replicates,
            scale=likelihood_scale(problem, scorer, rows.predictions),
        )

    found = solve_from(problem, prepared.start, read, options)
    fit, held = prepared.fit(found, ties=options.ties), found.reading
    if groups is None and has_dual_form(prepared):
        fit, held = in_dual_form(model, data, options, prepared, scorer.fraction, held)
    risk = as_risk(scorer, fit, held, detail)
    if rescales and not at_once:
        risk = with_rescaling_error(risk, Inputs(model, data, metric), frequency, groups)
    if not jumps:
        return risk
    if isinstance(problem.form, Structured) or problem.nonconvex:
        raise ValueError(_NO_JUMPS)
    rows = Rows(held.fitted, held.predictions, held.leverage)
    return replaced(risk, value=with_expected_jumps(risk.value, problem, scorer, found.theta, rows))
