"""Learning curves and monotonization, against a fit per subset and against closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import draw, extras, ridge
from scipy import sparse
from sklearn import linear_model, neighbors, tree

import alojax as aj
from alojax import kernels, losses, metrics, penalties
from alojax._backend.choice import backend_for, running_on
from alojax._subsample.boxes import as_base

SHAPE, TEST = (70, 20), np.arange(70) % 7 == 0
LEAST_NORM = aj.Model(losses.Squared())
SQUARED = {"metric": metrics.squared_error}


@pytest.fixture(params=["host", pytest.param("jax", marks=pytest.mark.thorough)])
def backend(request):
    """For the tests that reach below the public calls, which would choose one."""
    with running_on(backend_for(needs_jax=request.param == "jax")):
        yield


def by_pseudo_inverse(X, y, weights, strength=0.0, intercept=True):
    """A function that predicts."""
    anchor, level = X[0] * intercept, y[0] * intercept
    centre, mean = (intercept * np.average(array, axis=0, weights=weights) for array in (X - anchor, y - level))
    A = np.r_[(X - anchor - centre) * weights[:, None] ** 0.5, strength**0.5 * np.eye(X.shape[1])]
    coef = np.linalg.pinv(A, rcond=1e-11)[:, : len(X)] @ ((y - level - mean) * weights**0.5)
    return lambda rows: (rows - anchor - centre) @ coef + level + mean


def awkward(kind, shape=SHAPE, seed=0):
    X, y = draw(shape, seed=seed)
    if kind == "repeated rows":
        X[[3, 9, 15]] = X[[1, 2, 14]]
    if kind == "collinear":
        X[:, :4] = X[:, 4:6] @ [[1, 2, 0.3, 0], [1, -1, 0.7, 0]]
    return 1.0 * (X > 2.8) if kind == "rare categories" else X, y


@pytest.mark.parametrize("shape, intercept", [(SHAPE, True), (SHAPE, False), ((20, 50), True)])
@pytest.mark.parametrize("kind", ["plain", "repeated rows", "collinear", "rare categories"])
@pytest.mark.parametrize("strength", [0.0, 0.3])
def test_one_pass_gives_every_size_and_its_leave_one_out(backend, shape, intercept, kind, strength):
    (X, y), (weights, offset), rows = awkward(kind, shape), extras(shape[0]).values(), np.arange(shape[0])
    base = as_base(
        aj.Model(losses.Squared(), penalties.Ridge(strength), intercept=intercept), X, y, weights, offset, None
    )
    assert base.is_nested(rows)

    def predict(kept):
        return by_pseudo_inverse(X[kept], (y - offset)[kept], weights[kept], strength, intercept)(X) + offset

    sizes = rows[1:] + 1
    assert_allclose(base.predictions(rows[None], sizes, rows)[0], [predict(rows < size) for size in sizes], atol=1e-8)
    for size, found in list(zip(sizes, base.held_out(rows[None], sizes)[0], strict=True))[::6]:
        assert_allclose(found, [predict((rows < size) & (rows != row))[row] for row in rows], atol=1e-7)


@pytest.mark.parametrize("seed", [0, 3])
def test_a_pass_keeps_its_digits_under_a_ridge_so_weak_that_the_rows_of_a_block_cancel(backend, seed):
    (X, y), rows, sizes = awkward("repeated rows", seed=seed), np.arange(70), np.arange(2, 71)
    base = as_base(ridge(1e-10), X, y, None, None, None)
    expected = [by_pseudo_inverse(X[:size], y[:size], np.ones(size), 1e-10)(X) for size in sizes]
    assert base.is_nested(rows)
    assert_allclose(base.predictions(rows[None], sizes, rows)[0][30:], expected[30:], atol=1e-8)


def test_the_general_solver_takes_over_where_the_pass_would_lose_digits(backend):
    (X, y), rows, sizes = draw(SHAPE), np.arange(70), np.array([50, 70])
    base = as_base(LEAST_NORM, X * np.r_[1e-12, np.ones(19)], y, None, None, None)
    assert not base.is_nested(rows)

    def predict(kept):
        return by_pseudo_inverse(X[kept], y[kept], np.ones(kept.sum()))(X)

    assert_allclose(base.predictions(rows[None], sizes, rows)[0], [predict(rows < size) for size in sizes], atol=1e-8)
    assert_allclose(
        base.held_out(rows[None], sizes)[0][0], [predict((rows < 50) & (rows != row))[row] for row in rows], atol=1e-8
    )


def test_leave_one_out_by_the_general_solver_allows_a_row_that_alone_sets_a_column(backend):
    X, y = awkward("rare categories")
    X[:, 0], rows, sizes = np.arange(70) == 3, np.arange(70), np.array([12, 40, 70])
    general = aj.Model(losses.Squared(), penalties.Ridge(0.0, factors=np.ones(20)))
    found, expected = (
        as_base(model, X, y, None, None, None).held_out(rows[None], sizes)[0] for model in (general, LEAST_NORM)
    )
    assert_allclose(found, expected, atol=1e-8)


def ridge_procedure(X, y, weights):
    centre, level = jnp.average(X, axis=0, weights=weights), jnp.average(y, weights=weights)
    coef = jnp.linalg.solve(
        (X - centre).T * weights @ (X - centre) + 2 * jnp.eye(X.shape[1]), (X - centre).T * weights @ y
    )
    return lambda rows: (rows - centre) @ coef + level


@pytest.mark.parametrize("steps", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_every_kind_of_base_gives_the_same_curve_and_the_same_bag(steps):
    (X, y), weights = draw(SHAPE), extras(70)["weights"] * (np.arange(70) % 11 > 0)
    general = aj.Model(losses.Squared(), penalties.Ridge(2.0, factors=np.ones(20)))
    bases, given = [linear_model.Ridge(2.0), ridge(2.0), general, ridge_procedure], {"bags": 3, "weights": weights}
    curves = [aj.learning_curve(base, X, y, sizes=[40, 5, 20, 5], **given, **SQUARED) for base in bases]
    options = {"steps": steps, "select": "holdout", "sizes": [5, 20, 40], **given, **SQUARED}
    bags = [aj.monotonize(base, pd.DataFrame(X), y, **options) for base in bases]
    for curve, bag in zip(curves, bags, strict=True):
        assert_allclose([curve.risks, curve.se], [curves[0].risks, curves[0].se])
        assert_allclose(bag.curve.risks, bags[0].curve.risks)
        assert_allclose(bag.predict(X), X @ bags[0].coef + bags[0].intercept)
    assert curves[0].sizes.tolist() == [40, 5, 20, 5] and bags[-1].coef is None


def test_the_largest_size_is_one_split():
    X, y = draw(SHAPE)
    curve, fitted = aj.learning_curve(ridge(2.0), X, y, test=TEST), linear_model.Ridge(2.0).fit(X[~TEST], y[~TEST])
    errors = (y[TEST] - fitted.predict(X[TEST])) ** 2
    assert curve.sizes[-1] == 60 and "60" in repr(curve)
    assert_allclose([curve.risks[-1], curve.se[-1]], [errors.mean(), errors.std(ddof=1) / 10**0.5])


@pytest.mark.parametrize("steps, blocks", [(0, 1), (1, 1), (0, 10)])
def test_the_bag_returned_is_the_one_that_was_scored(steps, blocks):
    (X, y), given = draw(SHAPE), extras(70)
    bag = aj.monotonize(LEAST_NORM, X, y, steps=steps, blocks=blocks, test=TEST, **given)
    errors, weights = ((y - bag.predict(X, given["offset"])) ** 2)[TEST], given["weights"][TEST]
    assert bag.size + bag.second_size <= 60 and bag.size == bag.curve.sizes[np.argmin(bag.curve.risks)]
    assert_allclose(bag.curve.risks.min(), np.average(errors, weights=weights) if blocks == 1 else np.median(errors))


def test_the_median_of_means_ignores_an_outlier_among_the_test_rows():
    X, y = draw(SHAPE)
    y[0] += 1e3
    worst = [aj.monotonize(LEAST_NORM, X, y, blocks=blocks, test=TEST).curve.risks[-1] for blocks in (1, 3)]
    assert worst[0] > 1e4 and worst[1] < 5


def test_selection_by_leave_one_out_uses_all_rows():
    X, y = draw(SHAPE)
    bag = aj.monotonize(LEAST_NORM, X, y)
    null = np.mean((y - (y.sum() - y) / 69) ** 2)
    assert bag.select == "loo" and "optimistic" in repr(bag) and abs(bag.size - 21) > 20**0.5
    assert_allclose(bag.curve.risks[np.array([0, -1])], [null, aj.alo(LEAST_NORM, X, y, uncertainty=False).value])


@pytest.mark.thorough
def test_mean_risks_follow_the_closed_forms():
    """One step with the best pair beats any single size, and a bag's risk is linear in 1 / bags."""
    model, truth, found = aj.Model(losses.Squared(), intercept=False), np.full(20, 2 / 20**0.5), []
    for seed in range(150):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(400, 20))
        y = X @ truth + rng.normal(size=400)
        two, ten = (aj.learning_curve(model, X, y, sizes=[10, 60], bags=bags, key=seed) for bags in (2, 10))
        found.append([two.extrapolate(1), two.extrapolate(10), ten.risks])
    single, predicted, bagged = np.mean(found, axis=0)
    assert_allclose(single, [1 + 4 * (1 - 10 / 20) + 10 / 9, 1 + 20 / 39], rtol=0.05)
    assert_allclose(predicted, bagged, rtol=0.04)


def test_a_pilot_extrapolates_to_the_whole_bag():
    X, y = draw(SHAPE)
    small, large = aj.monotonize(LEAST_NORM, X, y, bags=5), aj.monotonize(LEAST_NORM, X, y, bags=50, pilot=5)
    assert_allclose(large.curve.risks, small.curve.extrapolate(50))


def test_the_null_predictor_wins_where_every_fit_is_worse():
    X, y = draw(SHAPE)[0], 5 + np.random.default_rng(1).normal(size=70)
    for base in (LEAST_NORM, linear_model.LinearRegression()):
        bag = aj.monotonize(base, X, y, sizes=[19, 22], bags=1, test=TEST, **SQUARED)
        assert bag.size == 0 and np.allclose(bag.predict(X), y[~TEST].mean())


def test_classes_sorted_by_label():
    X, y = draw(SHAPE, "binary")
    X, y, model = X[np.argsort(y)], np.sort(y), ridge(1.0, losses.Logistic())
    peer = linear_model.LogisticRegression(tol=1e-10, max_iter=1000)
    ours, theirs = (aj.learning_curve(base, X, y, sizes=[2, 9, 50], metric=metrics.log_loss) for base in (model, peer))
    assert_allclose(ours.risks, theirs.risks, rtol=1e-5)
    by_area = aj.monotonize(model, X, y, metric=metrics.auc, bags=2, sizes=[2, 9, 50], test=TEST)
    assert_allclose(metrics.auc(y[TEST], by_area.predict(X[TEST])), by_area.curve.risks.max())
    voted = aj.monotonize(tree.DecisionTreeClassifier(random_state=0), X, y, metric=metrics.error_rate, test=TEST)
    assert_allclose(np.mean(voted.predict(X[TEST]) != y[TEST]), voted.curve.risks.min())


def test_a_size_that_fails_warns_in_a_curve_and_loses_in_a_choice():
    (X, y), base = draw(SHAPE), neighbors.KNeighborsRegressor(12)
    with pytest.warns(aj.ConvergenceWarning, match="1 of 2 sizes"):
        curve = aj.learning_curve(base, X, y, sizes=[5, 40], **SQUARED)
    assert np.isnan(curve.risks).tolist() == [True, False]
    assert aj.monotonize(base, X, y, sizes=[5, 40], bags=2, **SQUARED).size != 5


@pytest.mark.parametrize(
    "model, options",
    [
        (LEAST_NORM, {}),
        (LEAST_NORM, {"steps": 1}),
        (ridge(1.0, losses.Huber()), {"blocks": 3}),
        (aj.Model(losses.Squared(), penalties.Ridge(), kernel=kernels.Rbf(5.0)), {}),
        (linear_model.Ridge(), {"steps": 1, **SQUARED}),
    ],
)
def test_a_new_shape_compiles_nothing(model, options, caplog):
    def use(X, y):
        repr(aj.learning_curve(model, X, y, metric=lambda y, z: abs(y - z)))
        bag = aj.monotonize(model, X, y, bags=2, **options)
        return repr(bag), bag.predict(X[:5]), None if "blocks" in options else bag.curve.extrapolate()

    use(*draw(SHAPE))
    with jax.log_compiles():
        use(*draw((53, 11)))
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_a_bag_keeps_its_digits_where_jax_has_only_float32():
    X, y = draw(SHAPE)
    expected = aj.monotonize(LEAST_NORM, X, y, bags=2)
    with jax.enable_x64(False):
        bag = aj.monotonize(LEAST_NORM, X + 1e6, y, bags=2)
        predictions = bag.predict(X + 1e6)
    assert bag.size == expected.size and predictions.dtype == bag.coef.dtype == np.float32
    assert_allclose(predictions, expected.predict(X), atol=1e-5)


def test_a_large_sparse_x_gives_the_dense_curve():
    X = sparse.random_array((6000, 200), density=0.02, rng=np.random.default_rng(0))
    y = X @ np.ones(200)
    found, expected = (aj.learning_curve(ridge(), each, y, sizes=[50, 500]).risks for each in (X, X.toarray()))
    assert_allclose(found, expected)


def test_curves_under_transformations():
    X, y = draw(SHAPE)

    def risks(strength, key=0):
        return aj.learning_curve(ridge(strength), X, y, sizes=[10, 40], bags=2, key=key).risks

    assert_allclose(jax.jit(jax.vmap(risks))(jnp.array([0.0, 2.0]), jnp.arange(2)), [risks(0.0, 0), risks(2.0, 1)])
    assert_allclose(jax.jacrev(risks)(2.0), (risks(2 + 1e-5) - risks(2 - 1e-5)) / 2e-5, rtol=1e-6)
    assert not np.allclose(risks(2.0, 0), risks(2.0, 1))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"sizes": [0, 5]}, "at least 1"),
        ({"sizes": [0.5]}, "whole numbers"),
        ({"sizes": [71]}, "only 70 rows"),
        ({"sizes": [65], "test": 0.2}, "14 of the 70 are kept"),
        ({"blocks": 30}, "only 17 test rows"),
        ({"bags": 0}, "bags is 0"),
        ({"steps": 2}, "0 or 1"),
        ({"select": "cv"}, "'loo' or 'holdout'"),
        ({"select": "loo", "steps": 1}, "steps=0"),
        ({"pilot": 3, "metric": metrics.absolute_error}, "squared error"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        aj.monotonize(LEAST_NORM, *draw(SHAPE), **options)


def test_bad_bases_and_data_are_named():
    X, y = draw(SHAPE, "binary")
    for base, name in [(ridge(1.0, losses.Logistic()), "Logistic"), (tree.DecisionTreeClassifier(), "DecisionTree")]:
        with pytest.raises(ValueError, match=f"residuals.*{name}"):
            aj.monotonize(base, X, y, steps=1, metric=metrics.error_rate)
    with pytest.raises(ValueError, match="too few to split"):
        aj.learning_curve(LEAST_NORM, X[:3], y[:3])


@pytest.mark.thorough
def test_repeated_rows_in_float32_keep_their_leave_one_out_risks():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(35, 20)).astype(np.float32)[rng.integers(0, 35, 60)]
    y, sizes = (X[:, :4].sum(axis=1) + rng.normal(size=60)).astype(np.float32), [15, 28, 29, 30, 50]
    precise = aj.monotonize(LEAST_NORM, X, y, bags=1, sizes=sizes).curve.risks
    with jax.enable_x64(False):
        risks = np.asarray(aj.monotonize(LEAST_NORM, X, y, bags=1, sizes=sizes).curve.risks)
    assert_allclose(risks, precise, rtol=0.02)


def test_only_a_mean_squared_error_of_a_mean_is_extrapolated():
    X, y = draw(SHAPE)
    with pytest.raises(ValueError, match="blocks=1"):
        aj.monotonize(LEAST_NORM, X, y, pilot=5, blocks=5)
    voted = aj.learning_curve(tree.DecisionTreeClassifier(), X, y > 0, bags=2, sizes=[20], **SQUARED)
    with pytest.raises(ValueError, match="regression"):
        voted.extrapolate(50)


def test_poor_test_rows_draw_a_warning():
    X, y = draw(SHAPE)
    with pytest.warns(aj.ReliabilityWarning, match="only 2 test rows"):
        aj.monotonize(linear_model.Ridge(), X, y, sizes=[10, 68], bags=1, **SQUARED)
    with pytest.warns(aj.ReliabilityWarning, match="Only 35 of the 70 rows are distinct"):
        aj.monotonize(LEAST_NORM, np.r_[X[:35], X[:35]], np.r_[y[:35], y[:35]], bags=1)
    with pytest.raises(ValueError, match="have no weight"):
        aj.learning_curve(LEAST_NORM, X, y, sizes=[40], weights=np.arange(70) % 2)


def test_a_random_estimator_follows_the_key_and_its_bag_pickles():
    (X, y), random_tree = draw(SHAPE), tree.ExtraTreeRegressor()
    first, second = (aj.monotonize(random_tree, X, y, sizes=[50], bags=5, **SQUARED) for _ in range(2))
    assert_allclose(first.curve.risks, second.curve.risks)
    assert_allclose(pickle.loads(pickle.dumps(first)).predict(X), second.predict(X))


def test_a_linear_estimator_has_coefficients_when_the_null_predictor_wins():
    X, y = draw(SHAPE)[0], np.random.default_rng(5).normal(size=70)
    bag = aj.monotonize(linear_model.LinearRegression(), X, y, sizes=[20, 21], bags=1, **SQUARED)
    assert bag.size == 0 and bag.coef.shape == (20,)
    assert_allclose(X @ bag.coef + bag.intercept, bag.predict(X))
