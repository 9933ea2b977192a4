"""A result shares no memory with its caller's arrays."""

import warnings

import jax
import numpy as np
import pytest
from reference import draw
from sklearn.linear_model import Ridge

import alojax as aj
from alojax import kernels, losses, metrics, penalties
from alojax import sklearn as estimators

RIDGE = aj.Model(losses.Squared(), penalties.Ridge(1.0))
KERNEL = aj.Model(losses.Squared(), penalties.Ridge(1.0), kernel=kernels.Rbf())


def aligned(values, dtype):
    """JAX on a CPU takes an array without a copy only if it starts at a multiple of 64 bytes."""
    values = np.asarray(values, dtype)
    memory = np.zeros(values.nbytes + 64, np.uint8)
    found = memory[-memory.ctypes.data % 64 :][: values.nbytes].view(dtype).reshape(values.shape)
    found[...] = values
    return found


def arrays_in(value, seen, place="result"):
    """With their places. It follows static fields and private attributes too."""
    if id(value) in seen or isinstance(value, type):
        return
    seen[id(value)] = value
    if isinstance(value, np.ndarray | jax.Array):
        yield place, np.asarray(value)
    elif isinstance(value, tuple | list | dict):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from arrays_in(part, seen, f"{place}.{key}")
    elif type(value).__module__.startswith("alojax") and hasattr(value, "__dict__"):
        yield from arrays_in(vars(value), seen, place)


def by_row(a):
    return {"weights": a["weights"], "offset": a["offset"]}


def with_factors(a):
    return aj.Model(losses.Squared(), penalties.Ridge(1.0, factors=a["factors"]))


CALLS = {
    "fit with a kernel": lambda a: aj.fit(KERNEL, a["X"], a["y"], **by_row(a)),
    "alo": lambda a: aj.alo(RIDGE, a["X"], a["y"], groups=a["groups"], **by_row(a)),
    "alo with a kernel": lambda a: aj.alo(KERNEL, a["X"], a["y"], **by_row(a)),
    "kfold": lambda a: aj.kfold(RIDGE, a["X"], a["y"], folds=a["groups"], **by_row(a)),
    "kfold with a kernel": lambda a: aj.kfold(KERNEL, a["X"], a["y"], groups=a["groups"]),
    "kfold of a black box": lambda a: aj.kfold(Ridge(), a["X"], a["y"], weights=a["weights"], metric=metrics.r2),
    "holdout": lambda a: aj.holdout(RIDGE, a["X"], a["y"], test=a["test"], **by_row(a)),
    "path": lambda a: aj.path(with_factors(a), a["X"], a["y"], strengths=a["strengths"], **by_row(a)),
    "tune": lambda a: aj.tune(with_factors(a), a["X"], a["y"], groups=a["groups"], **by_row(a)),
    "tune with a kernel": lambda a: aj.tune(KERNEL, a["X"], a["y"], **by_row(a)),
    "tune_each": lambda a: aj.tune_each(with_factors(a), a["X"], a["Y"], strengths=a["strengths"]),
    "tune_each with a kernel": lambda a: aj.tune_each(KERNEL, a["X"], a["Y"], weights=a["weights"]),
    "monotonize": lambda a: aj.monotonize(with_factors(a), a["X"], a["y"], groups=a["groups"], weights=a["weights"]),
    "monotonize with a kernel": lambda a: aj.monotonize(KERNEL, a["X"], a["y"]),
    "RidgeALO": lambda a: estimators.RidgeALO(a["strengths"]).fit(a["X"], a["y"], a["weights"], a["groups"]),
    "per target": lambda a: estimators.RidgeALO(a["strengths"], alpha_per_target=True).fit(a["X"], a["Y"]),
    "ALORegressor": lambda a: estimators.ALORegressor(kernel=kernels.Rbf()).fit(a["X"], a["y"], offset=a["offset"]),
    "ALOClassifier": lambda a: estimators.ALOClassifier(kernel=kernels.Rbf()).fit(a["X"], a["test"]),
    "MonotonizedRegressor": lambda a: estimators.MonotonizedRegressor(KERNEL).fit(a["X"], a["y"]),
}


@pytest.mark.parametrize(("x64", "dtype"), [(True, np.float64), (False, np.float64), (False, np.float32)])
@pytest.mark.parametrize("call", CALLS)
def test_a_result_shares_no_array_with_its_caller(call, x64, dtype):
    X, y = draw()
    rows = np.arange(len(y))
    given = {"X": X, "y": y, "Y": np.stack([y, y**2], 1), "weights": 1 + rows % 3, "offset": np.cos(rows)}
    given |= {"strengths": [100, 10, 1, 0.1], "factors": 1 + np.arange(X.shape[1])}
    given = {name: aligned(values, dtype) for name, values in given.items()}
    given |= {"groups": aligned(rows % 10, np.int64 if x64 else np.int32), "test": aligned(rows % 3 == 0, bool)}
    with jax.enable_x64(x64), warnings.catch_warnings(action="ignore"):
        result = CALLS[call](given)
    if hasattr(result, "get_params"):  # By scikit-learn's rules, an estimator holds its very settings.
        result = {name: value for name, value in vars(result).items() if name not in result.get_params()}
    held = list(arrays_in(result, {}))
    assert held
    assert not [(place, name) for place, array in held for name in given if np.shares_memory(array, given[name])]
