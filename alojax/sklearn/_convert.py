"""From one of scikit-learn's estimators to the model that has the same solution."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import kernel_ridge, linear_model, svm
from sklearn.utils import check_array

from .. import Model, kernels, losses, penalties
from .._data.types import ArrayLike, JaxFunction, MatrixLike, Numbers, SklearnEstimator
from .._model.loss import Loss
from ..penalties._base import Penalty
from ._base import as_weights
from ._choice import elastic_net

_UNDERSTOOD = """
    C alpha class_weight coef0 degree epsilon fit_intercept gamma kernel l1_ratio link loss multi_class penalty positive
    power quantile solver
    alpha_per_target alphas break_ties cache_size copy_X cv decision_function_shape dual eps fit_path gcv_mode max_iter
    n_alphas n_jobs precompute probability random_state scoring selection shrinking solver_options store_cv_results tol
    verbose warm_start
""".split()  # noqa: SIM905
"""The parameters that are converted, and then those that do not affect the solution. Any other must be at its
default."""


def from_sklearn(
    estimator: SklearnEstimator,
    X: MatrixLike | None = None,
    y: ArrayLike | None = None,
    sample_weight: Numbers | None = None,
) -> Model:
    """The `alojax.Model` that has the same solution as a scikit-learn estimator.

    It takes ``LinearRegression``, ``Ridge``, ``Lasso``, ``LassoLars``, ``ElasticNet``, ``LogisticRegression``,
    ``PoissonRegressor``, ``GammaRegressor``, ``TweedieRegressor``, ``QuantileRegressor``, ``KernelRidge``, ``SVC``,
    ``SVR`` and ``LinearSVC``, and once fitted ``RidgeCV``, ``LassoCV`` and ``ElasticNetCV``. A classifier's model
    takes y as 0, 1, … in the sorted order of the labels.

    Parameters
    ----------
    X, y, sample_weight
        What would be passed to its ``fit``. X is needed if its loss is a mean, or its kernel's width depends on the
        data. Without y, an unfitted classifier is taken to have two classes.

    Raises
    ------
    ValueError
        Naming the estimator or the setting that has no equivalent.
    """
    if type(estimator) not in _CONVERTERS:
        raise ValueError(
            f"{type(estimator).__name__} has no equivalent Model. These have: "
            f"{', '.join(sorted(kind.__name__ for kind in _CONVERTERS))}. Any other can be passed to kfold or loo. "
            "For a Pipeline, convert its last step, and transform X by the others."
        )
    source = _Source(estimator, X, y, sample_weight)
    source.refuse("class_weight", source.get("class_weight"), "Pass the result of compute_sample_weight as weights.")
    for setting, default in type(estimator)().get_params().items():
        changed = setting not in _UNDERSTOOD and repr(source.get(setting)) != repr(default)
        source.refuse(setting, changed, "Leave it at its default.")
    return _CONVERTERS[type(estimator)](source)


class _Source:
    """A scikit-learn estimator's parameters, with the data on which some of their meanings depend."""

    def __init__(self, estimator: Any, X: MatrixLike | None, y: ArrayLike | None, weights: Numbers | None) -> None:
        self._estimator, self._X, self._y, self._weights = estimator, X, y, weights
        self.name = type(estimator).__name__

    def get(self, setting: str, default: Any = None) -> Any:
        """A parameter or, for an estimator such as ``RidgeCV`` that tunes it, the chosen value."""
        chosen = getattr(self._estimator, f"{setting}_", None) if self.name.endswith("CV") else None
        return getattr(self._estimator, setting, default) if chosen is None else chosen

    def number(self, setting: str) -> Any:
        if self.get(setting) is None:
            raise ValueError(f"{self.name} has not chosen its {setting} yet. Fit it first.")
        self.refuse(setting, np.size(self.get(setting)) != 1, "Convert it with one value at a time.")
        return float(np.ravel(self.get(setting))[0])

    def refuse(self, setting: str, unsupported: object, remedy: str) -> None:
        if unsupported:
            raise ValueError(f"{self.name}'s {setting}={self.get(setting)!r} has no equivalent in a Model. {remedy}")

    def X(self, reason: str) -> MatrixLike:
        if self._X is None:
            raise ValueError(f"{self.name}'s {reason}, so it needs the data. Call from_sklearn(estimator, X, y).")
        return self._X

    def summed_alpha(self) -> float:
        """``alpha · Σ weights``: the strength for a summed loss, where scikit-learn's is for a mean."""
        alpha, rows = self.number("alpha"), np.shape(self.X("alpha is per row"))[0]
        return alpha * as_weights(self._weights, rows).sum()

    def classes(self) -> int:
        return len(getattr(self._estimator, "classes_", (0, 1)) if self._y is None else np.unique(self._y))

    def model(self, loss: Loss, penalty: Penalty | None, kernel: JaxFunction | None = None) -> Model:
        if self.get("positive"):
            penalty = penalties.Box(lower=0) if penalty is None else penalty + penalties.Box(lower=0)
        return Model(loss, penalty, intercept=self.get("fit_intercept", True), kernel=kernel)


def _ridge(source: _Source) -> Model:
    return source.model(losses.Squared(), penalties.Ridge(source.number("alpha")))


def _elastic_net(source: _Source) -> Model:
    ratio = 1.0 if source.get("l1_ratio") is None else source.number("l1_ratio")
    return source.model(losses.Squared(), elastic_net(source.summed_alpha(), ratio))


def _logistic(source: _Source) -> Model:
    penalizes_intercept = source.get("solver") == "liblinear" and source.get("fit_intercept")
    source.refuse("solver", penalizes_intercept, "It penalizes the intercept. Use another, or fit_intercept=False.")
    # The older `penalty` overrules `l1_ratio` wherever scikit-learn still has it.
    kind, classes = source.get("penalty", "elasticnet"), source.classes()
    # From version 1.10 it has alpha, which is 1 / C.
    strength = 1 / source.number("C") if isinstance(source.get("C"), numbers.Real) else source.number("alpha")
    ratio = {"l1": 1.0, "l2": 0.0}.get(kind, source.get("l1_ratio") or 0.0)
    loss = losses.Logistic() if classes == 2 else losses.Multinomial(classes)
    return source.model(loss, elastic_net(strength, ratio) if strength and kind else None)


def _generalized(source: _Source, loss: Loss) -> Model:
    return source.model(loss, elastic_net(source.summed_alpha(), source.get("l1_ratio", 0.0)))


def _tweedie(source: _Source) -> Model:
    power = source.number("power")
    source.refuse("power", power != 0 and power < 1, "Write its deviance as a function (y, z).")
    usual = ("auto", "log" if power else "identity")
    source.refuse("link", source.get("link") not in usual, "Write its deviance as a function (y, z).")
    return _generalized(source, losses.Tweedie(power) if power else losses.Squared())


def _quantile(source: _Source) -> Model:
    strength = source.summed_alpha()
    return source.model(losses.Pinball(source.number("quantile")), penalties.Lasso(strength) if strength else None)


def _kernel_ridge(source: _Source) -> Model:
    kernel, scale = _kernel(source)
    return Model(losses.Squared(), penalties.Ridge(source.number("alpha") / scale), intercept=False, kernel=kernel)


def _svm(source: _Source, loss: Loss) -> Model:
    kernel, scale = _kernel(source)
    return source.model(loss, penalties.Ridge(1 / source.number("C") / scale), kernel)


def _linear_svm(source: _Source) -> Model:
    source.refuse("fit_intercept", source.get("fit_intercept"), "It is penalized. Use SVC(kernel='linear'), or False.")
    source.refuse("multi_class", source.get("multi_class") != "ovr", "Use 'ovr'.")
    loss = _binary(source, losses.Hinge() if source.get("loss") == "hinge" else losses.SquaredHinge())
    return source.model(loss, elastic_net(1 / source.number("C"), source.get("penalty") == "l1"))


def _binary(source: _Source, loss: Loss) -> Loss:
    if source.classes() != 2:
        raise ValueError(f"{source.name} fits several models for {source.classes()} classes. Convert it for two.")
    return loss


def _kernel(source: _Source) -> tuple[JaxFunction | None, float]:
    """The equivalent kernel k, or None for the linear one, and the c for which scikit-learn's kernel is ``c·k``."""
    kind, gamma = source.get("kernel"), source.get("gamma")
    source.refuse("kernel", kind not in ("linear", "rbf", "poly", "polynomial"), "Write it as a function of two rows.")
    if kind == "linear":
        return None, 1.0
    if not isinstance(gamma, numbers.Real):
        X = check_array(source.X(f"gamma={gamma!r} depends on the columns"), accept_sparse="csr", dtype=np.float64)
        variance = X.multiply(X).mean() - X.mean() ** 2 if sparse.issparse(X) else X.var()
        gamma = 1 / X.shape[1] if gamma != "scale" else 1 / (X.shape[1] * variance) if variance else 1.0
    if kind == "rbf":
        return kernels.Rbf((2 * gamma) ** -0.5), 1.0
    degree, constant = source.number("degree"), source.number("coef0")
    source.refuse("degree", degree % 1, "Use a whole number.")
    return kernels.Polynomial(int(degree), constant / gamma), gamma**degree


# By exact type: a subclass may solve another problem, as MultiTaskLasso does.
_CONVERTERS: dict[type, Callable[[_Source], Model]] = {
    linear_model.LinearRegression: lambda source: source.model(losses.Squared(), None),
    linear_model.Ridge: _ridge,
    linear_model.RidgeCV: _ridge,
    linear_model.Lasso: _elastic_net,
    linear_model.LassoCV: _elastic_net,
    linear_model.LassoLars: _elastic_net,
    linear_model.ElasticNet: _elastic_net,
    linear_model.ElasticNetCV: _elastic_net,
    linear_model.LogisticRegression: _logistic,
    linear_model.PoissonRegressor: lambda source: _generalized(source, losses.Poisson()),
    linear_model.GammaRegressor: lambda source: _generalized(source, losses.Gamma()),
    linear_model.TweedieRegressor: _tweedie,
    linear_model.QuantileRegressor: _quantile,
    kernel_ridge.KernelRidge: _kernel_ridge,
    svm.SVC: lambda source: _svm(source, _binary(source, losses.Hinge())),
    svm.SVR: lambda source: _svm(source, losses.EpsilonInsensitive(source.number("epsilon"))),
    svm.LinearSVC: _linear_svm,
}
