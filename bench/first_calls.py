"""What a user waits for on real data: the first call in a fresh process, beside scikit-learn with 10 folds.

Imports are not timed. scikit-learn gets the faster of one thread and all. "Next" is our call on another shape.
"""

import subprocess
import sys
import time
import warnings

import jax
import numpy as np
import real_data
from sklearn import linear_model, model_selection, svm
from threadpoolctl import threadpool_limits

import alojax as aj
from alojax import losses, penalties


def logistic_cv(**options):
    return linear_model.LogisticRegressionCV(cv=10, scoring="neg_log_loss", **options)


def search(estimator, name):
    return model_selection.GridSearchCV(estimator, {name: np.logspace(-3, 1, 10)}, cv=10)


NEWTON = {"solver": "newton-cholesky"}
CASES = {
    "ridge": (
        "houses",
        losses.Squared(),
        penalties.Ridge(),
        linear_model.RidgeCV(np.logspace(-3, 5, 100), gcv_mode="svd"),
    ),
    "lasso": ("salaries", losses.Squared(), penalties.Lasso(), linear_model.LassoCV(cv=10)),
    "ridge logistic": ("caravans", losses.Logistic(), penalties.Ridge(), logistic_cv(**NEWTON)),
    "lasso logistic": (
        "cell lines",
        losses.Logistic(),
        penalties.Lasso(),
        logistic_cv(solver="liblinear", l1_ratios=[1]),
    ),
    "multinomial": ("digits", losses.Multinomial(10), penalties.Ridge(), logistic_cv()),
    "Poisson": (
        "doctor visits",
        losses.Poisson(),
        penalties.Ridge(),
        search(linear_model.PoissonRegressor(**NEWTON), "alpha"),
    ),
    "SVM": ("breast cancer", losses.Hinge(), penalties.Ridge(), search(svm.SVC(kernel="linear"), "C")),
    "quantile lasso": (
        "diabetes",
        losses.Pinball(0.8),
        penalties.Lasso(),
        search(linear_model.QuantileRegressor(quantile=0.8), "alpha"),
    ),
}


def seconds(call, *arguments, threads=None):
    with threadpool_limits(threads):
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start


def measure(name):
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    source, loss, penalty, peer = CASES[name]
    X, y = real_data.load(source)
    first, later = (seconds(aj.tune, aj.Model(loss, penalty), X[skip:], y[skip:]) for skip in (0, 3))
    theirs = min(seconds(peer.fit, X, y, threads=threads) for threads in (1, None))
    print(f"| {name} | {source}, {len(y)}×{X.shape[1]} | {first:.2f} | {later:.2f} | {theirs:.2f} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        print("| model | data | first call, s | next, s | scikit-learn, s |\n" + "|---" * 5 + "|", flush=True)
        for case in CASES:
            subprocess.run([sys.executable, __file__, case], check=True)
