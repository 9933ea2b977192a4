"""The host backend: what it compiles, when it reads a user's function, and its precision where JAX's is float32."""

import contextlib
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from reference import counted, draw, lasso, ridge
from sklearn.linear_model import Ridge

import alojax as aj
import alojax.sklearn
from alojax import kernels, losses, metrics, penalties
from alojax._backend import random
from alojax._backend.choice import backend_for, running_on

SETTINGS = {"scale": 1.0}
SCALE = 1.0


@pytest.fixture(autouse=True)
def default_backend(monkeypatch):
    monkeypatch.delenv("ALOJAX_STRATEGY", raising=False)


@contextlib.contextmanager
def nothing_compiled():
    with counted() as counts:
        yield
    assert not counts.programs


def log_cosh(y, z):
    return jnp.logaddexp(z - y, y - z)


def quartic(y, z):
    return (y - z) ** 4


def squared_model(penalty=None, **options):
    return aj.Model(losses.Squared(), penalty, **options)


def labels(X):
    return np.arange(len(X)) % 7


def classes(y):
    return np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))


def targets(X, y):
    """As many as half the columns, so that their number changes with the shape."""
    return y[:, None] + X[:, : X.shape[1] // 2]


def second_differences(X):
    return np.diff(np.eye(X.shape[1]), 2, axis=0)


def with_duplicates(X):
    return np.c_[X, X[:, :2]]


def use(result, X, y):
    """Call what computes."""
    repr(result)
    result = getattr(result, "risk", result)
    if isinstance(result, aj.Risk):
        if result.se is not None:
            result.interval()
        result = result.fit
    if hasattr(result, "predict"):
        result.predict(X[3:], **({"offset": 0} if isinstance(result, aj.Fit) else {}))


PENALTIES = {
    "none": lambda X: None,
    "ridge": lambda X: penalties.Ridge(2.0, np.arange(X.shape[1])),
    "lasso": lambda X: penalties.Lasso(5.0),
    "elastic net": lambda X: penalties.ElasticNet(5.0, 0.5),
    "least l1": lambda X: penalties.MinL1(),
    "quadratic": lambda X: penalties.Quadratic(2.0, np.eye(X.shape[1])),
    "group lasso": lambda X: penalties.GroupLasso(5.0, np.arange(X.shape[1]) // 2),
    "generalized lasso": lambda X: penalties.GeneralizedLasso(2.0, second_differences(X)),
    "fused lasso": lambda X: penalties.FusedLasso(2.0),
    "slope": lambda X: penalties.Slope(2.0, np.linspace(2, 1, X.shape[1])),
    "max norm": lambda X: penalties.MaxNorm(5.0),
    "nuclear norm": lambda X: penalties.NuclearNorm(5.0, (X.shape[1] // 2, 2)),
    "box": lambda X: penalties.Box(0.0, 1.0),
    "sum": lambda X: penalties.Lasso(2.0) + penalties.FusedLasso(2.0) + penalties.Ridge(),
}
CALLS = {
    **{
        f"penalty: {name}": lambda X, y, penalty=penalty: aj.alo(squared_model(penalty(X)), X, y)
        for name, penalty in PENALTIES.items()
    },
    "logistic": lambda X, y: aj.alo(lasso(2.0, losses.Logistic()), X, y > 0, metric=metrics.brier),
    "poisson": lambda X, y: aj.fit(ridge(1.0, losses.Poisson()), X, abs(y).round()).predict_mean(X),
    "hinge": lambda X, y: aj.alo(ridge(5.0, losses.Hinge()), X, y > 0, metric=metrics.error_rate),
    "pinball": lambda X, y: aj.alo(lasso(2.0, losses.Pinball(0.3)), X, y),
    "own loss": lambda X, y: aj.alo(ridge(1.0, log_cosh), X, y, weights=labels(X), offset=X[:, 0]),
    "own metric": lambda X, y: aj.alo(ridge(), X, y, metric=quartic),
    "pooled metric": lambda X, y: aj.alo(ridge(1.0, losses.Logistic()), X, y > 0, metric=metrics.auc),
    "own pooled metric": lambda X, y: aj.alo(ridge(), X, y, metric=metrics.Pooled(lambda y, z: np.median(abs(y - z)))),
    "score": lambda X, y: [aj.alo(ridge(), X, y).score(each) for each in (metrics.r2, metrics.absolute_error, quartic)],
    "rbf": lambda X, y: aj.alo(squared_model(penalties.Ridge(), kernel=kernels.Rbf(3.0)), X, y),
    "matern": lambda X, y: aj.alo(squared_model(penalties.Ridge(), kernel=kernels.Matern(3.0)), X, y),
    "polynomial": lambda X, y: aj.alo(squared_model(penalties.Ridge(), kernel=kernels.Polynomial()), X, y),
    "groups": lambda X, y: aj.alo(lasso(), X, y, groups=labels(X)),
    "classes": lambda X, y: aj.alo(ridge(2.0, losses.Multinomial(3)), X, classes(y)),
    "targets": lambda X, y: aj.alo(ridge(), X, targets(X, y), metric=metrics.absolute_error),
    "dependent columns": lambda X, y: aj.alo(squared_model(), with_duplicates(X), y).se,
    "wide": lambda X, y: aj.alo(ridge(), X.T, X[0]).se,
    "sparse": lambda X, y: aj.alo(lasso(), scipy.sparse.csr_array(X * (X > 1)), y),
    "probes": lambda X, y: aj.alo(ridge(), X, y, probes=48),
    "classical": lambda X, y: [aj.gcv(ridge(), X, y), aj.jackknife(ridge(), X, y)],
    "loo": lambda X, y: aj.loo(ridge(1.0, log_cosh), X, y),
    "repair": lambda X, y: aj.loo(lasso(5.0), X, y, tol=0.01),
    "kfold": lambda X, y: aj.kfold(lasso(), X, y, folds=X.shape[1]),
    "holdout": lambda X, y: aj.holdout(ridge(), X, y),
    "black box": lambda X, y: aj.kfold(Ridge(), X, y, metric=metrics.squared_error),
    "compare": lambda X, y: aj.compare(ridge(), lasso(), X, y).interval(),
    "cv_variance": lambda X, y: aj.cv_variance(ridge(), X, y),
    "path": lambda X, y: aj.path(lasso(), X, y),
    "tune ridge": lambda X, y: aj.tune(ridge(), X, y),
    "tune own loss": lambda X, y: aj.tune(lasso(1.0, log_cosh), X, y),
    "grid": lambda X, y: aj.grid(aj.product(ridge(), strength=np.arange(1.0, X.shape[1])), X, y),
    "learning_curve": lambda X, y: aj.learning_curve(ridge(), X, y, bags=2),
    "monotonize": lambda X, y: aj.monotonize(squared_model(), X, y, bags=2),
    "estimator": lambda X, y: alojax.sklearn.LassoALO().fit(X, y),
}


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_new_shape_compiles_nothing(name):
    first, second = draw((60, 8)), draw((71, 10), seed=1)
    use(CALLS[name](*first), *first)
    with nothing_compiled():
        use(CALLS[name](*second), *second)


@pytest.mark.parametrize(
    "model",
    [
        squared_model(lambda coef: jnp.sum(jnp.cosh(coef))),
        squared_model(penalties.Ridge(), kernel=lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2) / 20)),
    ],
    ids=["penalty", "kernel"],
)
def test_a_function_of_all_columns_compiles_nothing_for_new_rows(model):
    first, second = draw((60, 8)), draw((71, 8), seed=1)
    use(aj.alo(model, *first), *first)
    with nothing_compiled():
        use(aj.alo(model, *second), *second)


def test_a_compilation_is_noticed():
    with pytest.raises(AssertionError), nothing_compiled():
        jax.jit(lambda x: x + 1)(0.0)


@pytest.mark.parametrize("kind", [float, np.float64, np.array, jax.device_put])
def test_a_new_lambda_compiles_nothing_and_has_its_own_numbers(kind):
    X, y = draw()

    def risk(scale):
        loss, penalty = lambda y, z: scale * (y - z) ** 2 / 2, lambda coef: scale * scale * coef @ coef / 2
        return aj.alo(aj.Model(loss, penalty), X, y, metric=lambda y, z: scale * (y - z) ** 2).value

    scales = [kind(each) for each in (2.0, 2.0, 7.0)]
    expected = [float(scale) * float(aj.alo(ridge(float(scale)), X, y).value) for scale in scales]
    risk(scales[0])
    with nothing_compiled():
        found = [risk(scale) for scale in scales]
    assert_allclose(found, expected)


def reads_a_global(y, z):
    return SCALE * (y - z) ** 2 / 2


def reads_a_dict(y, z):
    return SETTINGS["scale"] * (y - z) ** 2 / 2


@jax.custom_jvp
def half_square(residual):
    return residual**2 / 2


@half_square.defjvp
def half_square_jvp(primals, tangents):
    return half_square(*primals), SCALE * primals[0] * tangents[0]


def reads_it_in_a_rule(y, z):
    """Only its derivatives change, so the scale must be one that the solver's line search still accepts."""
    return half_square(y - z)


@pytest.mark.parametrize("strategy", ["", pytest.param("batched", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("loss", [reads_a_global, reads_a_dict, reads_it_in_a_rule])
def test_a_changed_global_takes_effect(loss, strategy, monkeypatch):
    (X, y), model, scales = draw(), ridge(1.0, loss), (1.0, 1.25)
    expected = [aj.fit(ridge(1 / scale), X, y).coef for scale in scales]
    monkeypatch.setenv("ALOJAX_STRATEGY", strategy)
    for scale, coef in zip(scales, expected, strict=True):
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setitem(SETTINGS, "scale", scale)
        assert_allclose(aj.fit(model, X, y).coef, coef, rtol=1e-6)


def test_without_x64_only_the_results_are_rounded():
    X, y = draw()
    exact = aj.alo(ridge(), X, y)
    with jax.enable_x64(False):
        risk = aj.alo(ridge(), X, y + 1e7)
        found = [risk.value, risk.se, *risk.interval(), risk.score(metrics.absolute_error)]
        restored = pickle.loads(pickle.dumps(risk)).score(metrics.absolute_error)
    assert risk.reliable and restored == found[-1]
    assert {leaf.dtype for leaf in jax.tree.leaves((risk, found)) if leaf.dtype.kind == "f"} == {np.dtype(np.float32)}
    assert_allclose(found, [exact.value, exact.se, *exact.interval(), exact.score(metrics.absolute_error)], rtol=1e-6)


@pytest.mark.parametrize(
    "fitted",
    [
        lambda X, y: aj.fit(ridge(), X, y),
        lambda X, y: aj.alo(ridge(), X, y).fit,
        lambda X, y: aj.tune(ridge(), X, y).fit,
        lambda X, y: aj.monotonize(ridge(), X, y, bags=2, sizes=[50]),
    ],
    ids=["fit", "alo", "tune", "monotonize"],
)
def test_without_x64_predictions_come_from_unrounded_coefficients(fitted):
    X, y = draw()
    with jax.enable_x64(False):
        found = fitted(X + 1e7, y).predict(X + 1e7)
    assert found.dtype == np.float32
    assert_allclose(found, fitted(X, y).predict(X), atol=1e-5)


def test_a_result_that_has_lost_its_unrounded_values_warns():
    X, y = draw()
    with jax.enable_x64(False):
        results = aj.alo(ridge(), X, y + 1e7), aj.fit(ridge(), X + 1e7, y), aj.alo(ridge(), X, y)
        risk, fit, ordinary = jax.tree.map(lambda leaf: leaf, results)
        with pytest.warns(aj.PrecisionWarning, match="rounds away"):
            risk.score(metrics.absolute_error)
        with pytest.warns(aj.PrecisionWarning, match="cancel"):
            fit.predict(X + 1e7)
        ordinary.score(metrics.absolute_error), ordinary.fit.predict(X)


@pytest.mark.parametrize("seed, count", [(0, 1), (7, 61), (2**40 + 3, 2000)])
def test_the_host_draws_what_jax_draws(seed, count):
    key = jax.random.key(seed)
    expected = (
        jax.random.key_data(key),
        jax.random.bits(key, (count,), np.uint32),
        jax.random.key_data(jax.random.fold_in(key, count)),
        jax.random.permutation(key, count),
    )
    with running_on(backend_for()), nothing_compiled():
        own = random.as_key(seed)
        found = own, random.random_bits(own, count), random.fold_in(own, count), random.permutation(own, count)
    for each, wanted in zip(found, expected, strict=True):
        assert_array_equal(each, wanted)


@pytest.mark.parametrize("x64", [True, False])
def test_no_call_changes_a_setting(x64):
    def settings():
        return dict(jax.config.values), np.geterr(), jnp.result_type(float), jax.sharding.get_abstract_mesh()

    class Watching(Ridge):
        def fit(self, X, y):
            assert settings()[0] == before[0]
            return super().fit(X, y)

    X, y = draw()
    with jax.enable_x64(x64), warnings.catch_warnings():
        warnings.simplefilter("ignore", aj.ReliabilityWarning)
        before = settings()
        for name in ("own loss", "kfold", "tune ridge", "monotonize", "estimator"):
            use(CALLS[name](X, y), X, y)
        aj.kfold(Watching(), X, y, metric=metrics.squared_error)
        with pytest.raises(ValueError, match="could not be traced"):
            aj.alo(ridge(1.0, lambda y, z: np.abs(y - z)), X, y)
        assert settings() == before
