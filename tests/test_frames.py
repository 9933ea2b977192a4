"""pandas and polars frames give the results of arrays, with their columns' names."""

import datetime
import decimal
import functools
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw, lasso, ridge
from sklearn.neighbors import KNeighborsRegressor

import alojax as aj
from alojax import metrics

X, y = draw()
X = np.c_[X[:, :2] > 1, np.round(3 * X[:, 2:])]
NAMES = ("smoker", "insured", "age", "visits", "dose", "price", "site", "größe")
PLAIN = pd.DataFrame(X, columns=NAMES)
PANDAS = PLAIN.astype({"smoker": bool, "insured": "boolean", "age": "Int64", "dose": "Float32", "site": "category"})
PANDAS["price"] = [decimal.Decimal(value) for value in PLAIN["price"]]
POLARS = pl.DataFrame(X, NAMES).cast(
    {"smoker": pl.Boolean, "age": pl.Int8, "dose": pl.Float32, "price": pl.Decimal(9, 2)}
)
both = pytest.mark.parametrize("frame", [PANDAS, POLARS], ids=["pandas", "polars"])


def with_column(frame, name, values, dtype=None):
    if isinstance(frame, pl.DataFrame):
        return frame.with_columns(pl.Series(name, values))
    return frame.assign(**{name: pd.Series(values, dtype=dtype)})


@both
def test_a_frame_gives_the_result_of_its_numbers_and_names_it(frame):
    series = pd.Series if frame is PANDAS else pl.Series
    risk, expected = aj.alo(ridge(), frame, series(y), weights=series([True] * 60)), aj.alo(ridge(), X, y)
    assert risk.value == expected.value and risk.fit.columns == NAMES and expected.fit.columns is None
    assert_array_equal(risk.fit.predict(frame), expected.fit.predict(X))
    assert_array_equal(risk.fit.predict(X), expected.fit.predict(frame))
    assert dict(pd.DataFrame(risk.fit.table()).values) == dict(zip(NAMES, np.asarray(expected.fit.coef), strict=True))
    assert f"largest: {NAMES[np.argmax(abs(expected.fit.coef))]} " in repr(risk.fit)
    assert pickle.loads(pickle.dumps(risk)).fit.columns == NAMES


@both
@pytest.mark.parametrize(
    "values, dtype, message",
    [
        ([1] * 4 + [None] * 56, "Int64", "nan at row 4, column 'age', and 55 more.*missing"),
        ([True] * 59 + [None], "boolean", "nan at row 59, column 'age'"),
        ([1.0] * 59 + [np.inf], None, "inf at row 59, column 'age'"),
        ([None] + ["10115", "n/a"] + ["7"] * 57, None, r"column 'age' holds text \('n/a' at row 2\).*Encode"),
        (["old"] * 60, "category", "column 'age' holds text"),
        ([datetime.datetime(2020, 1, 1)] * 60, None, "column 'age' holds dates"),
        ([datetime.timedelta(1)] * 60, None, "column 'age' holds durations"),
        ([[1, 2]] * 60, None, "column 'age' holds a (list|ndarray)"),
    ],
)
def test_a_bad_column_is_named(frame, values, dtype, message):
    with pytest.raises(ValueError, match=message):
        aj.fit(ridge(), with_column(frame, "age", values, dtype), y)


@both
def test_a_bad_response_is_named(frame):
    with pytest.raises(ValueError, match="y's column 'outcome' holds text"):
        aj.fit(ridge(), frame, with_column(frame, "outcome", ["well"] * 60)["outcome"])
    with pytest.raises(ValueError, match=r"y must be finite.*row 2"):
        aj.fit(ridge(), frame, with_column(frame, "outcome", [True, False, None] * 20, "boolean")["outcome"])


@both
def test_other_columns_are_refused(frame):
    fit = aj.alo(ridge(), frame, y).fit
    with pytest.raises(ValueError, match="another order: the model was fitted on 'smoker'"):
        fit.predict(frame[list(NAMES[::-1])])
    with pytest.raises(ValueError, match="lacks 'smoker' and has 'id' besides"):
        fit.predict(with_column(frame[list(NAMES[1:])], "id", range(60)))
    assert_array_equal(fit.predict(frame[list(NAMES[::-1])][list(fit.columns)]), fit.predict(pd.DataFrame(X)))
    with pytest.raises(ValueError, match="another order"):
        aj.alo(ridge(), pd.DataFrame(X), y).fit.predict(pd.DataFrame(X).iloc[:, ::-1])


def test_new_names_compile_nothing(caplog):
    aj.alo(ridge(), X, y).fit.predict(X)
    with jax.log_compiles():
        aj.alo(ridge(), PLAIN.add_suffix(" again"), y).fit.predict(X)
    assert not caplog.records


@pytest.mark.thorough
def test_a_frame_can_be_closed_over_under_any_transformation():
    def risk(strength, X):
        return aj.alo(ridge(strength), X, y)

    mapped = jax.jit(jax.vmap(lambda strength: risk(strength, PANDAS)))(np.array([1.0, 2.0]))
    assert mapped.fit.columns == NAMES and mapped.fit.predict(PANDAS).shape == (2, 60)
    assert_allclose(mapped.value[1], risk(2.0, X).value)
    slope = (risk(2.001, X).value - risk(1.999, X).value) / 0.002
    assert_allclose(jax.grad(lambda strength: risk(strength, POLARS).value)(2.0), slope, rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "call",
    [
        aj.fit,
        aj.loo,
        aj.holdout,
        aj.path,
        aj.nested,
        aj.monotonize,
        lambda model, X, y: aj.tune(lasso(), X=X, y=y),
        functools.partial(aj.tune, estimator=aj.kfold),
        functools.partial(aj.tune, over=lambda model: model.penalty.factors, steps=3),
        lambda model, X, y: aj.monotonize(KNeighborsRegressor(), X, y, bags=1, metric=metrics.squared_error),
    ],
)
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_every_result_keeps_the_names(call):
    result = call(ridge(), PLAIN, y)
    result = getattr(result, "fit", result)
    assert result.columns == NAMES
    if hasattr(result, "predict"):
        with pytest.raises(ValueError, match="another order"):
            result.predict(PLAIN.iloc[:, ::-1])
