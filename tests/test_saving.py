"""Saved models load. The files in stored/ were written by a release, and are never written again."""

import copy
import functools
import io
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, lasso, ridge
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVR

import alojax as aj
import alojax.sklearn
from alojax import kernels, losses, metrics, penalties
from alojax._pickles import LogHazard, LogTime

STORED = Path(__file__).parent / "stored"


def models(release):
    if release == "0.2":
        several = losses.Custom(two_squares, outputs=2)
        return [
            aj.Model(losses.Pinball(0.3), penalties.GroupLasso(2.0, np.arange(8) // 4, 0.1) + penalties.Ridge()),
            aj.Model(several, penalties.NuclearNorm(5.0, (8, 2))),
        ]
    return [
        aj.Model(losses.Huber(2.0), penalties.ElasticNet(3.0, 0.7, [0, 2], groups=np.arange(8) // 4)),
        aj.Model(losses.Squared(), penalties.Ridge(0.1), kernel=kernels.Rbf(3.0)),
        aj.Model(squared, penalties.Quadratic(2.0, np.eye(8)), intercept=False),
    ]


def squared(y, z):
    return (y - z) ** 2


def two_squares(y, z):
    return (y - z[0]) ** 2 + (y**2 - z[1]) ** 2


def sum_of_squares(coef):
    return (coef**2).sum()


def distance(theta, row):
    return ((theta - row) ** 2).sum()


def learn_mean(X, y, weights):
    return functools.partial(constant, weights @ y / weights.sum())


def constant(level, X):
    return level + 0 * X[:, 0]


def parts():
    """Every loss, penalty, kernel and metric of release 0.2, as it stored them."""
    return [
        losses.Squared(),
        losses.Logistic(),
        losses.Poisson(),
        losses.Gamma(),
        losses.Tweedie(1.4),
        losses.NegativeBinomial(2.0),
        losses.Huber(2.0),
        losses.SquaredHinge(),
        losses.Multinomial(3),
        losses.Hinge(),
        losses.Absolute(),
        losses.Pinball(0.3),
        losses.EpsilonInsensitive(0.2),
        losses.Custom(squared),
        penalties.Ridge(2.0),
        penalties.Lasso(2.0, np.arange(8.0)),
        penalties.ElasticNet(2.0, 0.3),
        penalties.MinL1(),
        penalties.Quadratic(2.0, np.eye(8)),
        penalties.Custom(2.0, sum_of_squares),
        penalties.GroupLasso(2.0, np.arange(8) // 4),
        penalties.GeneralizedLasso(2.0, np.eye(8)[:2]),
        penalties.FusedLasso(2.0),
        penalties.Slope(2.0, np.linspace(2, 1, 8)),
        penalties.MaxNorm(2.0),
        penalties.NuclearNorm(2.0, (4, 2)),
        penalties.Box(0.0, 1.0),
        penalties.Lasso() + penalties.FusedLasso(),
        kernels.Rbf(3.0),
        kernels.Matern(3.0, 2.5),
        kernels.Polynomial(3, 2.0),
        metrics.squared_error,
        metrics.absolute_error,
        metrics.log_loss,
        metrics.brier,
        metrics.error_rate,
        metrics.auc,
        metrics.r2,
    ]


def stored_searches():
    return pickle.loads((STORED / "0.2-searches.pickle").read_bytes())


def reloaded(value):
    """Through a pickle, which may name no private module of this package but one, and none of JAX's or Equinox's."""
    modules = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    found = Recording(io.BytesIO(pickle.dumps(value))).load()
    private = {module for module in modules if module.startswith(("alojax", "jax", "equinox")) and "._" in module}
    assert private <= {"alojax._pickles"}
    return found


@pytest.mark.parametrize("release", ["0.1", "0.2"])
@pytest.mark.parametrize("suffix", ["pickle", "eqx"])
def test_what_a_release_saved_still_loads(release, suffix):
    (X, y), fresh = draw(), draw(seed=1)[0]
    with open(STORED / f"{release}.{suffix}", "rb") as file:
        like = [(model, eqx.filter_eval_shape(aj.fit, model, X, y)) for model in models(release)]
        pairs = pickle.load(file) if suffix == "pickle" else eqx.tree_deserialise_leaves(file, like)
    for (model, fit), expected in zip(pairs, models(release), strict=True):
        assert eqx.tree_equal(model, expected)
        assert_allclose(fit.predict(fresh), aj.fit(model, X, y).predict(fresh), rtol=1e-6)


def test_the_results_of_a_release_still_work():
    stored = pickle.loads((STORED / "0.2-results.pickle").read_bytes())
    (X, y), counts = draw(), draw(kind="count")[1]
    risk, fresh = stored["poisson"], aj.alo(ridge(1.0, losses.Poisson()), X, counts)
    assert_allclose([risk.value, risk.se, *risk.interval()], [fresh.value, fresh.se, *fresh.interval()])
    assert_allclose(risk.score(losses.Poisson()), fresh.value / 2)
    assert_allclose(risk.fit.predict(X), fresh.fit.predict(X))
    with pytest.raises(ValueError, match="does not know its loss"):
        risk.fit.predict_mean(X)
    assert stored["tuned"].fit.columns == tuple(f"x{column}" for column in range(8))
    assert_allclose(stored["tuned"].fit.predict(X), aj.fit(stored["tuned"].model, X, y).predict(X))
    assert_allclose(stored["tuned"].fit.predict_mean(X), stored["tuned"].fit.predict(X))
    assert_allclose(stored["path"].risks, aj.path(lasso(), X, y, strengths=[10, 1]).risks)
    assert_allclose(stored["bag"].predict(X), aj.monotonize(ridge(), X, y, bags=2).predict(X))
    assert all(repr(result) for result in stored.values())


def test_a_risk_that_a_release_saved_as_arrays_still_loads():
    fresh = aj.alo(ridge(1.0, losses.Huber(2.0)), *draw(), metric=metrics.absolute_error)
    loaded = eqx.tree_deserialise_leaves(STORED / "0.2-risk.eqx", jax.tree.map(jnp.zeros_like, fresh))
    assert_allclose(
        [loaded.value, loaded.se, loaded.score(metrics.r2)], [fresh.value, fresh.se, fresh.score(metrics.r2)]
    )


def test_the_risks_of_a_users_loss_that_a_release_saved_as_arrays_still_load():
    fresh = risks_of_own_losses()
    loaded = eqx.tree_deserialise_leaves(STORED / "0.2-own-loss.eqx", jax.tree.map(jnp.zeros_like, fresh))
    for old, new in zip(loaded, fresh, strict=True):
        assert_allclose([old.value, *old.predictions.ravel()], [new.value, *new.predictions.ravel()], rtol=1e-5)


def risks_of_own_losses():
    X, y = draw()
    pair = losses.Custom(lambda y, z: squared(y, z[0]) + squared(-y, z[1]), outputs=2)
    return [
        aj.alo(ridge(1.0, squared), X, y),
        aj.kfold(ridge(1.0, squared), X, y, folds=np.arange(60) % 3),
        aj.alo(ridge(1.0, pair), X, y),
    ]


def test_the_estimators_of_a_release_still_predict():
    stored, X = pickle.loads((STORED / "0.2-estimators.pickle").read_bytes()), draw()[0]
    for estimator, expected in stored.values():
        assert_allclose(estimator.predict(X[:5]), expected)
        assert repr(clone(estimator)) == repr(estimator)


def test_a_tuned_model_and_its_fit_hold_no_training_data():
    X, y = draw()
    tuned, file = aj.tune(ridge(), X, y), io.BytesIO()
    eqx.tree_serialise_leaves(file, (tuned.model, tuned.fit))
    for saved in (file.getvalue(), pickle.dumps((tuned.model, tuned.fit))):
        assert np.asarray(tuned.fit.coef).tobytes() in saved
        assert not any(number.tobytes() in saved for number in np.c_[X, y].ravel())
    assert repr(pickle.loads(pickle.dumps(tuned))) == repr(tuned)


def test_every_part_of_a_model_that_a_release_saved_is_the_same():
    for part, expected in zip(stored_searches()["parts"], parts(), strict=True):
        assert eqx.tree_equal(part, expected)


def test_the_searches_of_a_release_still_work():
    stored, (X, y) = stored_searches(), draw()
    grid, fresh = stored["grid"], aj.grid(aj.product(ridge(), strength=[1.0, 10.0]), X, y)
    # That release did not record the metric's name.
    assert repr(grid) == repr(fresh).replace(" by squared_error", "") and eqx.tree_equal(grid.best, fresh.best)
    tuned, risk = stored["tuned"], aj.alo(stored["tuned"].model, X, y)
    assert_allclose([tuned.risk.value, tuned.risk.se], [risk.value, risk.se])
    assert_allclose(tuned.fit.predict_mean(X), risk.fit.predict(X))
    assert all(repr(result) for result in stored.values())


def test_the_comparisons_of_a_release_still_work():
    stored, (X, y), classes = stored_searches(), draw(), draw(kind="binary")[1]
    assert_allclose(stored["difference"].interval(), aj.compare(ridge(1.0), ridge(10.0), X, y).interval())
    assert_allclose(stored["variances"].ratio, aj.cv_variance(stored["m_estimator"], X, folds=5).ratio)
    box, fresh = stored["box"], aj.kfold(LogisticRegression(), X, classes, metric=metrics.log_loss)
    assert_allclose([box.se, box.score(metrics.brier)], [fresh.se, fresh.score(metrics.brier)])


def test_the_bags_of_a_release_still_predict():
    stored, (X, y) = stored_searches(), draw()
    for bag, expected in [*stored["bags"].values(), *stored["estimators"]]:
        assert_allclose(bag.predict(X[:5]), expected)
    curve = aj.learning_curve(Ridge(), X, y, metric=metrics.squared_error, sizes=[20, 40], bags=2)
    assert_allclose(stored["curve"].extrapolate(), curve.extrapolate())


@pytest.mark.parametrize("file", sorted(file.name for file in STORED.glob("*.pickle")))
def test_what_a_release_saved_is_saved_again_under_lasting_names(file):
    stored = pickle.loads((STORED / file).read_bytes())
    assert repr(reloaded(stored)) == repr(stored)


def bag_of(base, X, y, metric=metrics.squared_error):
    return aj.monotonize(base, X, y, metric=metric, sizes=[40], bags=2)


def stratified_fit(X, y):
    return aj.fit(ridge(3.0, losses.Cox(strata=True)), X, np.c_[np.exp(-y / 2), np.arange(60) % 4 > 0, X[:, 7] > 1])


NEW = {
    "strata": stratified_fit,
    "parts": lambda X, y: [*parts(), metrics.deviance, metrics.Pooled(squared), aj.Status.OK],
    "named": lambda X, y: aj.fit(aj.Model(squared, penalties.Ridge(1.0, dict.fromkeys(range(8), 1.0))), X, y),
    "kernel": lambda X, y: aj.alo(aj.Model(losses.Huber(), penalties.Ridge(), kernel=kernels.Polynomial()), X, y),
    "links": lambda X, y: [
        aj.fit(ridge(5.0, loss), X, y > 0)
        for loss in (losses.Logistic(), losses.Poisson(), losses.Hinge(), losses.Custom(squared, mean=abs))
    ],
    "functions": lambda X, y: [
        aj.fit(ridge(5.0, losses.Custom(exponential, mean=jnp.exp)), X, y > 0),
        aj.fit(aj.Model(squared, penalties.Ridge(), kernel=laplacian), X, y),
    ],
    "metric": lambda X, y: aj.alo(ridge(1.0, losses.Huber()), X, y, metric=metrics.absolute_error),
    "searches": lambda X, y: [aj.tune(ridge(), X, y), aj.path(ridge(), X, y), aj.grid([ridge(), lasso()], X, y)],
    "comparisons": lambda X, y: [aj.compare(ridge(), lasso(), X, y), aj.cv_variance(ridge(), X, y)],
    "bags": lambda X, y: [
        bag_of(ridge(), X, y),
        bag_of(Ridge(), X, y),
        bag_of(DummyRegressor(strategy="constant", constant=99), X, y),
        bag_of(SVR(kernel="precomputed"), X @ X.T, y),
        bag_of(LogisticRegression(), X, y > 0, metrics.error_rate),
    ],
    "estimators": lambda X, y: [
        alojax.sklearn.RidgeALO(scoring=metrics.absolute_error).fit(X, y),
        alojax.sklearn.ALORegressor(kernel=kernels.Rbf(3.0)).fit(X, y),
        alojax.sklearn.LogisticRegressionALO(alphas=[5.0], class_weight="balanced").fit(X, y > 0),
        alojax.sklearn.MonotonizedRegressor(bags=2).fit(X, y),
    ],
}


def results_of_release_3():
    """What 0.3.pickle holds, beside the `answers_of` each."""
    (X, y), counts = draw(), draw(kind="count")[1]
    survival, targets = np.c_[np.exp(-y / 2), np.arange(60) % 4 > 0], np.c_[y, X[:, 5] + y]
    smooth = penalties.Quadratic(3.0, np.eye(3), columns=range(3)) + penalties.Ridge()
    return [
        aj.fit(aj.Model(losses.Binomial(), penalties.Lasso(), standardize=True), X, np.c_[counts, 2 + 0 * y]),
        aj.alo(ridge(3.0, losses.Cox()), X, survival),
        aj.loo(ridge(3.0, losses.Weibull()), X, survival),
        aj.alo(ridge(3.0, losses.Ordinal(3)), X, np.digitize(y, [-1, 1])),
        aj.alo(ridge(3.0, losses.NegativeBinomial(None)), X, counts),
        aj.alo(ridge(), X, y, neighbors=2),
        aj.alo(ridge(3.0, losses.Logistic()), X, y > 0).rescore(metrics.auc),
        aj.tune(lasso(), X, y, rule="1se"),
        aj.tune(aj.Model(losses.Squared(), smooth), X, y),
        aj.tune_each(ridge(), X, targets, uncertainty=True),
        aj.nested(ridge(), X, y, folds=3),
        alojax.sklearn.RidgeALO(alpha_per_target=True).fit(X, targets),
        alojax.sklearn.RidgeClassifierALO().fit(X, np.digitize(y, [-1, 1])),
        alojax.sklearn.ALORegressor(losses.Weibull()).fit(X, survival),
    ]


def results_of_release_4():
    """What 0.4.pickle holds, beside the `answers_of` each. They are of the kinds that 0.3.pickle lacks."""
    (X, y), runs, bands = draw(), np.arange(60) // 10, np.arange(8) // 4
    banded = aj.Model(losses.Squared(), penalties.Ridge(groups=bands))
    targets = y[:, None] + np.random.default_rng(0).normal(size=(60, 12))
    present = np.random.default_rng(1).random(targets.shape) > 0.1
    classes = np.arange(120) % 40
    return [
        *arrays_of_release_4(),
        aj.tune(aj.Model(losses.Squared(), penalties.Mcp(), standardize=True), X, y),
        aj.tune(ridge(1.0, losses.Multinomial(40)), draw((120, 8))[0] + draw((40, 8), seed=2)[0][classes], classes),
        aj.tune_each(ridge(), X, targets.astype(np.float32), groups=runs),
        aj.tune_each(ridge(), X, targets[:, :3], groups=runs, uncertainty=True),
        aj.tune_each(ridge(), X, np.where(present, targets, np.nan)[:, :3], weights=1.0 * present[:, :3]),
        aj.tune_each(banded, X, targets[:, :3], groups=runs, over="factors"),
        aj.tune_each(lasso(), X, targets[:, :3]),
        alojax.sklearn.RidgeALO(bands=bands, alpha_per_target=True).fit(X, targets[:, :3]),
        alojax.sklearn.ALOClassifier(losses.Ordinal(3)).fit(X, np.digitize(y, [-1, 1])),
        alojax.sklearn.RidgeClassifierALO().fit(X, 1 * (targets[:, :3] > 0)),
    ]


def arrays_of_release_4():
    """What 0.4.eqx holds."""
    X, y = draw()
    spells = np.c_[np.exp(-y / 2) * (np.arange(60) % 3) / 4, np.exp(-y / 2), np.arange(60) % 4 > 0]
    return [
        aj.alo(ridge(3.0, losses.Cox()), X, spells),
        aj.fit(aj.Model(losses.Squared(), penalties.Scad(10.0)), X, y),
        aj.loo(ridge(3.0, losses.Multinomial(3)), X, np.digitize(y, [-1, 1])),
        aj.alo(ridge(), X, y, metric=metrics.correlation),
    ]


def answers_of(result):
    """Numbers that a user can get from it, in one vector."""
    X, found = draw(seed=1)[0][:5], []
    if isinstance(result, aj.TunedEach):
        found += map(answers_of, result)
    if isinstance(result, aj.Tuned):
        found.append(answers_of(result.risk))
    if isinstance(result, aj.Risk):
        found += [result.value, *([] if result._variance is None else result.interval())]
        found += [] if result.fit is None else [answers_of(result.fit)]
    if isinstance(result, aj.Fit):
        found += [] if result.shared is None else [result.shared]
        found += [result.survival(X, [0.5, 2])] if isinstance(result._link, LogHazard | LogTime) else []
    found += [result.predict(X)] if hasattr(result, "predict") else []
    return np.concatenate([np.ravel(each) for each in found])


@pytest.mark.parametrize("release", ["0.3", "0.4"])
def test_the_results_of_a_release_give_the_same_answers(release):
    results, answers, others = pickle.loads((STORED / f"{release}.pickle").read_bytes())
    for result, expected in zip(results, answers, strict=True):
        assert_allclose(answers_of(result), expected)
    assert all(map(repr, others.values()))


def test_results_can_be_printed_in_the_encoding_of_windows():
    results = pickle.loads((STORED / "0.3.pickle").read_bytes())[0]
    for result in (*results, *NEW["searches"](*draw()), *NEW["bags"](*draw())):
        assert repr(result).encode("cp1252")


def exponential(y, z):
    return jnp.exp(z) - y * z


def normal(y, z, shared):
    return ((y - z) / jnp.exp(shared[0])) ** 2 / 2 + shared[0]


def laplacian(a, b):
    return jnp.exp(-0.25 * jnp.abs(a - b).sum())


def arrays_of_release_3(kind):
    """What 0.3-{kind}.eqx holds."""
    (X, y), counts = draw(), draw(kind="count")[1]
    survival = np.c_[np.exp(-y / 2).round(1), np.arange(60) % 4 > 0]
    if kind == "cox":
        return [aj.fit(ridge(3.0, losses.Cox()), X, survival), aj.alo(ridge(3.0, losses.Cox("breslow")), X, survival)]
    if kind == "risk":
        return [
            aj.alo(ridge(3.0, losses.Logistic()), X, y > 0, metric=metrics.brier),
            aj.alo(ridge(3.0), X, y, groups=np.arange(60) // 2),
            aj.kfold(ridge(3.0, losses.Poisson()), X, counts, folds=np.arange(60) % 3),
            aj.loo(ridge(3.0, losses.Weibull()), X, survival + np.array([0.1, 0])),
        ]
    own = [
        ridge(30.0, losses.Custom(exponential, mean=jnp.exp)),
        ridge(30.0, losses.Custom(normal, shared=np.zeros(1), mean=lambda z, shared: 2.0 * z + shared[0])),
        aj.Model(squared, penalties.Custom(2.0, sum_of_squares)),
        aj.Model(squared, penalties.Ridge(30.0), kernel=laplacian),
    ]
    return [part for model in own for part in (model, aj.fit(model, X, counts), aj.loo(model, X, counts))]


@pytest.mark.parametrize("kind", ["cox", "risk", "custom"])
def test_what_release_3_saved_as_arrays_loads_whole(kind):
    fresh, X = arrays_of_release_3(kind), draw(seed=1)[0][:5]
    with open(STORED / f"0.3-{kind}.eqx", "rb") as file:
        loaded = eqx.tree_deserialise_leaves(file, jax.tree.map(jnp.zeros_like, fresh))
        assert not file.read()
    for old, new in zip(loaded, fresh, strict=True):
        if isinstance(old, aj.Model):
            assert eqx.tree_equal(old, new)
            continue
        assert_allclose(answers_of(old), answers_of(new), rtol=1e-6)
        if kind == "custom" and isinstance(old, aj.Fit):
            assert_allclose(old.predict_mean(X), new.predict_mean(X), rtol=1e-6)


def test_what_release_4_saved_as_arrays_loads_whole():
    fresh = arrays_of_release_4()
    with open(STORED / "0.4.eqx", "rb") as file:
        loaded = eqx.tree_deserialise_leaves(file, jax.tree.map(jnp.zeros_like, fresh))
        assert not file.read()
    for old, new in zip(loaded, fresh, strict=True):
        assert_allclose(answers_of(old), answers_of(new), rtol=1e-6)


def test_the_stratified_cox_fit_of_release_4_gives_the_same_curves():
    old, X = pickle.loads((STORED / "0.4.pickle").read_bytes())[2]["strata"], draw(seed=1)[0][:4]
    curves = [fit.survival(X, [0.5, 2], strata=[0, 1, 1, 0]) for fit in (old, stratified_fit(*draw()))]
    assert_allclose(*curves, rtol=1e-6)


@pytest.mark.parametrize("kind", NEW)
def test_a_new_pickle_names_only_lasting_modules(kind):
    saved = NEW[kind](*draw())
    loaded = reloaded(saved)
    assert repr(loaded) == repr(saved)
    assert jax.tree.map(type, jax.tree.leaves(loaded)) == jax.tree.map(type, jax.tree.leaves(saved))


@pytest.mark.thorough
def test_a_bag_of_jax_black_boxes_is_saved_too():
    X, y = draw()
    bag = bag_of(learn_mean, X, y)
    assert_allclose(reloaded(bag).predict(X), bag.predict(X))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, reloaded])
@pytest.mark.parametrize("x64", [True, False])
def test_a_copy_has_the_same_arrays(duplicate, x64):
    with jax.enable_x64(x64):
        risk = aj.alo(ridge(), *draw())
        assert eqx.tree_equal(duplicate(risk), risk, typematch=True)
