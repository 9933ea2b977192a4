"""pandas, polars and Arrow frames give the results of arrays, with their columns' names."""

import datetime
import decimal
import functools
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw, lasso, ridge
from scipy.sparse import coo_array
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsRegressor

import alojax as aj
from alojax import losses, metrics

X, y = draw()
X = np.c_[X[:, :2] > 1, np.round(3 * X[:, 2:])]
NAMES = ("smoker", "insured", "age", "visits", "dose", "price", "site", "größe")
PLAIN = pd.DataFrame(X, columns=NAMES)
PANDAS = PLAIN.astype({"smoker": bool, "insured": "boolean", "age": "Int64", "dose": "Float32"})
PANDAS["price"] = [decimal.Decimal(value) for value in PLAIN["price"]]
POLARS = pl.DataFrame(X, NAMES).cast(
    {"smoker": pl.Boolean, "age": pl.Int8, "dose": pl.Float32, "price": pl.Decimal(9, 2)}
)
ARROW = POLARS.to_arrow()
both = pytest.mark.parametrize("frame", [PANDAS, POLARS], ids=["pandas", "polars"])
every = pytest.mark.parametrize("frame", [PANDAS, POLARS, ARROW], ids=["pandas", "polars", "arrow"])


def with_column(frame, name, values, dtype=None):
    if isinstance(frame, pl.DataFrame):
        return frame.with_columns(pl.Series(name, values))
    return frame.assign(**{name: pd.Series(values, dtype=dtype)})


@pytest.mark.parametrize(
    "frame, series",
    [(PANDAS, pd.Series), (POLARS, pl.Series), (ARROW, lambda values: pa.chunked_array([values]))],
    ids=["pandas", "polars", "arrow"],
)
def test_a_frame_gives_the_result_of_its_numbers_and_names_it(frame, series):
    risk, expected = aj.alo(ridge(), frame, series(y), weights=series([True] * 60)), aj.alo(ridge(), X, y)
    assert risk.value == expected.value and risk.fit.columns == NAMES and expected.fit.columns is None
    assert_array_equal(risk.fit.predict(frame), expected.fit.predict(X))
    assert_array_equal(risk.fit.predict(X), expected.fit.predict(frame))
    values = np.append(expected.fit.coef, expected.fit.intercept)
    assert dict(pd.DataFrame(risk.fit.table()).values) == dict(zip([*NAMES, "intercept"], values, strict=True))
    assert f"largest: {NAMES[np.argmax(abs(expected.fit.coef))]} " in repr(risk.fit)
    assert pickle.loads(pickle.dumps(risk)).fit.columns == NAMES


@both
@pytest.mark.parametrize(
    "values, dtype, message",
    [
        ([1] * 4 + [None] * 56, "Int64", "nan at row 4, column 'age', and 55 more.*missing"),
        ([True] * 59 + [None], "boolean", "nan at row 59, column 'age'"),
        ([1.0] * 59 + [np.inf], None, "inf at row 59, column 'age'"),
        ([None] + ["10115"] * 59, None, r"column 'age' holds text \('10115' at row 1\).*Encode"),
        (["2020_1"] * 60, object, r"column 'age' holds text \('2020_1' at row 0\)"),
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


@pytest.mark.parametrize(
    "frame",
    [
        PANDAS.astype({"site": "category"}),
        POLARS.with_columns(pl.col("site").cast(pl.String).cast(pl.Categorical)),
        ARROW.set_column(6, "site", ARROW["site"].dictionary_encode()),
    ],
    ids=["pandas", "polars", "arrow"],
)
def test_a_declared_category_is_not_an_amount(frame):
    for call in (lambda: aj.fit(ridge(), frame, y), lambda: aj.alo(ridge(), X, y).fit.predict(frame)):
        with pytest.raises(ValueError, match="column 'site' is declared to hold categories"):
            call()


def test_y_may_be_categories_only_where_it_holds_classes():
    labels, model = pd.Series(1 * (y > 0), dtype="category"), ridge(1.0, losses.Logistic())
    assert aj.alo(model, X, labels).value == aj.alo(model, X, y > 0).value
    with pytest.raises(ValueError, match="y is declared to hold categories"):
        aj.alo(ridge(), X, labels)


@pytest.mark.parametrize("kind", [list, np.array, functools.partial(np.array, dtype=object)])
def test_text_outside_a_frame_is_not_read_as_a_number(kind):
    with pytest.raises(ValueError, match="X holds text"):
        aj.fit(ridge(), kind([[1.0, "2020_1"]] * 60), y)


@every
def test_a_frame_with_no_rows_says_so(frame):
    with pytest.raises(ValueError, match="X has no rows"):
        aj.fit(ridge(), frame[:0], y[:0])
    assert aj.alo(ridge(), frame, y).fit.predict(frame[:0]).shape == (0,)


@every
def test_columns_are_found_by_name(frame):
    fit, backwards = aj.alo(ridge(), frame, y).fit, list(NAMES[::-1])
    for other in (PANDAS[backwards], POLARS[backwards], ARROW.select(backwards), pd.DataFrame(X)):
        assert_allclose(fit.predict(other), X @ fit.coef + fit.intercept)
    with pytest.raises(ValueError, match="lacks 'smoker' and has 'id' besides"):
        fit.predict(PLAIN.rename(columns={"smoker": "id"}))


def test_default_labels_are_names_too_and_repeated_ones_are_not():
    fit = aj.alo(ridge(), pd.DataFrame(X), y).fit
    assert_array_equal(fit.predict(pd.DataFrame(X).iloc[:, ::-1]), fit.predict(X))
    repeated = pd.DataFrame(X, columns=list("aabbccdd"))
    fit = aj.alo(ridge(), repeated, y).fit
    assert_array_equal(fit.predict(repeated), fit.predict(X))
    with pytest.raises(ValueError, match="labels that repeat, in another order"):
        fit.predict(repeated.iloc[:, ::-1])


@pytest.mark.parametrize(
    "call, name",
    [
        (lambda other: aj.alo(ridge(), PLAIN, other), "y"),
        (lambda other: aj.tune(ridge(), PLAIN, y, weights=abs(other)), "weights"),
        (lambda other: aj.loo(ridge(), X, pd.Series(y), groups=other > 0), "groups"),
        (lambda other: aj.kfold(ridge(), PLAIN, y, folds=other > 0), "folds"),
        (lambda other: aj.path(ridge(), PLAIN, y, estimator=functools.partial(aj.holdout, test=other > 0)), "test"),
        (lambda other: aj.compare(ridge(), ridge(), PLAIN, y, X_b=other.to_frame()), "X_b"),
        (lambda other: aj.alo(ridge(), X, y).fit.predict(PLAIN, other), "offset"),
        (lambda other: aj.shard_rows(PLAIN, other), "y"),
        (lambda other: metrics.r2(pd.Series(y), other), "z"),
    ],
)
def test_the_same_rows_in_another_order_are_refused(call, name):
    with pytest.raises(ValueError, match=f"index of {name} has the labels of .* in another order"):
        call(pd.Series(y).sort_values())


def test_rows_with_other_labels_are_matched_by_position():
    assert aj.alo(ridge(), PLAIN.set_axis(range(100, 160)), pd.Series(y)).value == aj.alo(ridge(), X, y).value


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
        assert_array_equal(result.predict(PLAIN.iloc[:, ::-1]), result.predict(PLAIN))


def test_an_empty_file_says_so_whatever_types_its_columns_were_given():
    frame = pl.read_csv(b"a,b\n")
    with pytest.raises(ValueError, match="X has no rows"):
        aj.tune(ridge(), frame[:, :1], frame["b"])


def test_a_nested_search_gives_a_splitter_the_rows_of_a_sparse_matrix():
    estimator = functools.partial(aj.kfold, folds=KFold(3))
    dense, sparse = (aj.nested(ridge(), each, y, folds=2, estimator=estimator) for each in (X, coo_array(X)))
    assert_allclose(sparse.value, dense.value)
