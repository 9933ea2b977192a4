"""Penalties that have a prox, against cvxpy, refits and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import standard_errors
from convex import GROUPS, LOSSES, PENALTIES, SEQUENCE, SHAPE, convex_fit, shrink, total
from reference import approx, draw, extras

import alojax as aj
from alojax import losses, penalties
from alojax.penalties._terms import GroupNorms, SingularValues, SortedL1

pytestmark = pytest.mark.filterwarnings("ignore:The risk is unreliable")
thorough = pytest.mark.thorough

CASES = [
    ("squared", "sparse group"),
    ("squared", "image"),
    ("logistic", "slope"),
    ("huber", "nuclear"),
    *(
        pytest.param(*case, marks=thorough)
        for case in [
            ("logistic", "group"),
            ("logistic", "fused"),
            ("squared", "trend"),
            ("squared", "max"),
            ("logistic", "own"),
            ("squared", "sparse fused"),
            ("logistic", "bounded"),
        ]
    ),
]


def model_of(loss, penalty, strength):
    return aj.Model(LOSSES[loss][0], PENALTIES[penalty][0](strength))


@pytest.mark.parametrize(("loss", "penalty"), CASES)
def test_the_fit_is_optimal_and_alo_follows_its_derivative(loss, penalty):
    (X, y), given = draw(SHAPE, LOSSES[loss][1]), extras(60)
    for strength in (0.0, 0.3, 1e4, 4.0):
        model = model_of(loss, penalty, strength)
        risk = aj.alo(model, X, y, **given)
        *best, objective = convex_fit(loss, penalty, strength, X, y, **given)
        assert objective(risk.fit.coef, risk.fit.intercept) <= objective(*best) * (1 + 1e-7)
        assert risk.fit.coef == approx(best[0], abs=2e-3)

    # A prediction's derivative in the log of its row's weight is −q·g, and ALO's shift is q·g over 1 − leverage.
    z = risk.fit.predict(X, given["offset"])
    for row in (0, 17, 42):
        fits = (
            aj.alo(
                model, X, y, weights=given["weights"] * np.exp(step * (np.arange(60) == row)), offset=given["offset"]
            ).fit
            for step in (1e-4, -1e-4)
        )
        more, less = (fit.predict(X, offset=0)[row] for fit in fits)
        assert (risk.predictions - z)[row] * (1 - risk.leverage[row]) == approx(
            (less - more) / 2e-4, rel=2e-5, abs=1e-7
        )


def coef_of(loss, penalty, strength):
    X, y = draw(SHAPE, LOSSES[loss][1])
    risk = aj.alo(model_of(loss, penalty, strength), X, y)
    return np.asarray(risk.fit.coef), float(risk.df)


def test_the_structure_is_exact():
    coef, _ = coef_of("squared", "sparse group", 15.0)
    assert (coef[GROUPS == "d"] == 0).all() and coef[GROUPS == "b"].all()
    coef, df = coef_of("squared", "image", 6.0)
    assert 1 < len(set(coef)) < 8 and df == approx(len(set(coef)) + 1, abs=1e-4)
    fits = [coef_of("logistic", "slope", strength) for strength in (0.2, 0.5, 2.0, 3.0)]
    assert [len(set(abs(coef)) - {0}) + 1 for coef, _ in fits] == approx([df for _, df in fits], abs=1e-4)
    assert any(len(set(abs(coef)) - {0}) < np.count_nonzero(coef) for coef, _ in fits)
    assert np.linalg.matrix_rank(coef_of("huber", "nuclear", 9.0)[0].reshape(3, 4)) == 1


@pytest.mark.parametrize(
    ("term", "v"),
    [
        (GroupNorms(np.ones(2), np.array([0, 0, 1, 1])), [0, 0, 3, 4.0]),
        (SortedL1(np.array([1, 1, 0.5, 0.5])), [3, -3, 2, 0.0]),
        (SortedL1(np.array([2, 1, 0.5, 0.5])), [3, -3, 1, 1.0]),
        (SingularValues((3, 2)), (np.linalg.qr(np.arange(6).reshape(3, 2))[0] * 3).ravel()),
        (SingularValues((2, 3)), [3, 0, 0, 0, 0, 0.0]),
    ],
    ids=["zero group", "tie, equal weights", "tie, unequal weights", "repeated singular value", "zero singular value"],
)
def test_a_prox_is_differentiated_rightly_where_autodiff_would_fail(term, v):
    term, v = jax.tree.map(jnp.asarray, term), jnp.asarray(v)
    prox = jax.jit(lambda v: term.prox(v[:, None], 1.0).ravel())
    differences = [(prox(v + step) - prox(v - step)) / 2e-6 for step in 1e-6 * np.eye(len(v))]
    by_autodiff = jax.jit(jax.jacrev(lambda v: term.excess(v[:, None], 1.0).ravel()))(v)
    written_out = term.excess_along(v[:, None], 1.0, jnp.eye(len(v))[..., None])[..., 0]
    for jacobian in (by_autodiff, written_out):
        assert np.eye(len(v)) - jacobian == approx(np.array(differences), abs=1e-8)


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        ("squared", "sparse group"),
        *(
            pytest.param(*x, marks=thorough)
            for x in [("logistic", "nuclear"), ("logistic", "trend"), ("hinge", "ridge")]
        ),
    ],
)
def test_the_risk_is_differentiable_in_the_strength_and_the_data(loss, penalty):
    X, y = draw(SHAPE, LOSSES[loss][1])
    direction = np.random.default_rng(0).normal(size=SHAPE)

    @jax.jit
    @jax.vmap
    @jax.value_and_grad
    def risk(at):
        return aj.alo(model_of(loss, penalty, 3 + 5 * at), X + at * direction, y, uncertainty=False).value

    # Stiff springs leave rounding of about 1e-9 in a risk, which a shorter step would magnify.
    values, slopes = risk(jnp.array([-2e-4, 0, 2e-4]))
    assert slopes[1] == approx((values[2] - values[0]) / 4e-4, rel=1e-3)


@pytest.mark.parametrize("penalty", ["image", pytest.param("bounded", marks=thorough)])
def test_refits_match_cvxpy(penalty):
    (X, y), given, folds = draw(SHAPE), extras(60), np.arange(60) % 3
    risk = aj.kfold(model_of("squared", penalty, 4.0), X, y, folds=folds, uncertainty=False, **given)
    for fold in range(3):
        coef, intercept, _ = convex_fit(
            "squared", penalty, 4.0, X, y, given["weights"] * (folds != fold), given["offset"]
        )
        assert risk.predictions[folds == fold] == approx(
            (X @ coef + intercept + given["offset"])[folds == fold], abs=1e-3
        )


@thorough
def test_a_constraint_on_wide_data_does_not_leak_the_held_out_rows():
    X, y = draw((20, 50))
    assert aj.kfold(aj.Model(losses.Squared(), penalties.Box(-5, 5)), X, y, folds=4).value > 0.5


@pytest.mark.parametrize(
    "penalty", ["sparse group", *(pytest.param(x, marks=thorough) for x in ("trend", "nuclear", "bounded"))]
)
@pytest.mark.filterwarnings("ignore:The best strength.*weakest limit")  # as it is where the bounds do all the work
def test_tune_finds_the_least_risk_of_a_path(penalty):
    X, y = draw(SHAPE)
    model = model_of("squared", penalty, 1.0)
    best, path = aj.tune(model, X, y), aj.path(model, X, y, strengths=np.geomspace(100, 0.1, 12))
    assert best.risk.reliable and best.risk.value < 1.02 * path.risks.min()
    exact = aj.loo(best.model, X, y, uncertainty=False)
    assert best.risk.value == approx(exact.value, rel=0.02)
    # The pair term lies between 0 and that of least squares, which has more degrees of freedom.
    residuals = np.asarray(exact.predictions) - y
    assert np.std(residuals**2) / len(y) ** 0.5 < best.risk.se < standard_errors.of_squared_error(X, residuals, 0.0)
    assert path.coefs[5] == approx(convex_fit("squared", penalty, float(path.strengths[5]), X, y)[0], abs=2e-3)


@thorough
def test_the_structure_is_exact_on_nearly_collinear_columns():
    rng, places = np.random.default_rng(0), np.linspace(0, 1, 40)
    X = rng.normal(size=(100, 40)) @ np.exp(-((places - places[:, None]) ** 2) / 0.05)
    y = X[:, 10] - X[:, 12] + 1e-4 * rng.normal(size=100)
    for strength in (1e-3, 1e-5):
        lasso, groups, fused = (
            aj.alo(aj.Model(losses.Squared(), penalty), X, y, uncertainty=False)
            for penalty in (
                penalties.Lasso(strength),
                penalties.GroupLasso(strength, range(40)),
                penalties.FusedLasso(strength),
            )
        )
        assert ((groups.fit.coef == 0) == (lasso.fit.coef == 0)).all() and groups.value == approx(lasso.value, rel=1e-4)
        assert fused.df == approx(2 + np.count_nonzero(np.diff(fused.fit.coef)), abs=1e-3)


@thorough
def test_long_runs_of_trend_filtering_stay_straight():
    rng, place = np.random.default_rng(0), np.linspace(0, 1, 300)
    y, bends = abs(place - 0.4) + 0.1 * rng.normal(size=300), np.diff(np.eye(300), 2, axis=0)
    for strength in (3.0, 100.0, 1e5):
        risk = aj.alo(
            aj.Model(losses.Squared(), penalties.GeneralizedLasso(strength, bends), intercept=False), np.eye(300), y
        )
        duals, knots = np.cumsum(np.cumsum(y - risk.fit.coef)), abs(bends @ risk.fit.coef) > 1e-10
        assert abs(duals).max() <= strength * (1 + 1e-5)
        assert duals[:-2][knots] == approx(strength * np.sign(bends @ risk.fit.coef)[knots], rel=1e-5)
        assert risk.df == approx(knots.sum() + 2, abs=1e-4)


@thorough
@pytest.mark.parametrize("share", [0.5, 0.02])
def test_wide_groups_meet_the_optimality_conditions(share):
    X, y = draw((100, 1000))
    strength = share * np.linalg.norm(((y - y.mean()) @ X).reshape(-1, 10), axis=1).max() / 10**0.5
    fit = aj.fit(aj.Model(losses.Squared(), penalties.GroupLasso(strength, np.arange(1000) // 10)), X, y)
    pulls, coef = ((y - fit.predict(X)) @ X).reshape(-1, 10) / strength / 10**0.5, fit.coef.reshape(-1, 10)
    active = coef.any(axis=1)
    assert active.any() and np.linalg.norm(pulls[~active], axis=1).max() <= 1
    assert pulls[active] == approx(coef[active] / np.linalg.norm(coef[active], axis=1, keepdims=True), abs=1e-6)


@thorough
def test_sums_equal_the_penalties_that_they_spell():
    X, y = draw(SHAPE)
    for parts, whole in [
        (penalties.Lasso(3.0) + penalties.Ridge(1.0), penalties.ElasticNet(4.0, 0.75)),
        (sum([penalties.Ridge(1.0), penalties.Quadratic(2.0, np.eye(12))]), penalties.Ridge(3.0)),
        ((lambda b: b @ b) + penalties.Lasso(2.0), penalties.ElasticNet(4.0, 0.5)),
    ]:
        ours, theirs = (aj.alo(aj.Model(losses.Squared(), each), X, y, uncertainty=False) for each in (parts, whole))
        assert ours.predictions == approx(theirs.predictions, abs=1e-5)


def by_bisection(v, t):
    """The prox of max |b|."""

    def halve(_, bounds):
        middle = bounds.mean()
        return bounds.at[1 * (jax.nn.relu(abs(v) - middle).sum() < t)].set(middle)

    level = jax.lax.stop_gradient(jax.lax.fori_loop(0, 60, halve, jnp.array([0, 1.0]) * abs(v).max())[0])
    return jnp.clip(v, -level, level)


@pytest.mark.parametrize(
    ("fn", "prox", "message"),
    [
        (total, lambda v, t: shrink(v, 2 * t), "not the prox of its function"),
        (total, lambda v, t: shrink(v, t).sum(), "shape of v"),
        (lambda b: abs(b).max(), by_bisection, "differs from its finite differences"),
        (jnp.linalg.norm, lambda v, t: v * jnp.sqrt(jax.nn.relu(1 - t / jnp.linalg.norm(v))) ** 2, "NaN or infinite"),
    ],
)
def test_a_faulty_prox_is_named(fn, prox, message):
    X, y = draw(SHAPE)
    with pytest.raises(ValueError, match=message):
        aj.fit(aj.Model(losses.Squared(), penalties.Custom(8.0, fn, prox=prox)), X, y)


@thorough
def test_a_faulty_prox_gives_nan_under_jit():
    model = aj.Model(losses.Squared(), penalties.Custom(8.0, total, prox=lambda v, t: shrink(v, 2 * t)))
    assert jax.jit(aj.fit)(model, *draw(SHAPE)).status == aj.Status.NOT_FINITE


@thorough  # The default run has such a penalty in risk/test_failures.py.
@pytest.mark.parametrize("fn", [total, jnp.linalg.norm])
def test_a_kink_without_a_prox_is_not_taken_for_smooth(fn):
    for strength in (10.0, 1e3):
        with pytest.warns(aj.ConvergenceWarning, match="with a prox"):
            assert np.isnan(aj.fit(aj.Model(losses.Squared(), penalties.Custom(strength, fn)), *draw(SHAPE)).coef).all()


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (
            lambda: penalties.NuclearNorm(1, (3, 4)) + penalties.FusedLasso(),
            "NuclearNorm cannot be added to FusedLasso",
        ),
        (
            lambda: penalties.Lasso() + penalties.Box(0) + penalties.GroupLasso(1, GROUPS),
            "Box cannot be added to Group",
        ),
        (lambda: penalties.Ridge() + penalties.Lasso(-1), "Lasso's strength must be"),
        (lambda: penalties.GroupLasso(1, GROUPS[1:]), "11 group labels, but X has 12"),
        (lambda: penalties.GroupLasso(1), "got no groups"),
        (lambda: penalties.GeneralizedLasso(1, np.eye(5)), "but X has 12 columns"),
        (lambda: penalties.Slope(1, SEQUENCE[::-1]), "sequence rises"),
        (lambda: penalties.Slope(1, SEQUENCE[1:]), "there are 12 coefficients"),
        (lambda: penalties.NuclearNorm(1, (3, 5)), "there are 12 coefficients"),
        (lambda: penalties.Box(1, 0), "lower bound is above"),
        (lambda: penalties.Box(np.zeros(3)), "one per column"),
        (lambda: penalties.Box(0, 1), "Box has no strength"),
    ],
)
def test_what_cannot_be_solved_is_refused(penalty, message):
    with pytest.raises(ValueError, match=message):
        model = aj.Model(losses.Squared(), penalty())
        (aj.tune if "no strength" in message else aj.fit)(model, *draw(SHAPE))
