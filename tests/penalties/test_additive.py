"""Additive models: a quadratic penalty on some columns, and the summary of a sum's parts."""

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import sparse
from scipy.linalg import block_diag
from scipy.special import expit
from sklearn.preprocessing import SplineTransformer

import alojax as aj
from alojax import losses
from alojax.penalties import GeneralizedLasso, Lasso, Quadratic, Ridge

rng = np.random.default_rng(0)
RAW = pd.DataFrame(rng.uniform(-1, 1, (300, 2)), columns=["wavy", "straight"])
X = SplineTransformer(n_knots=8).set_output(transform="pandas").fit_transform(RAW)
y = (np.sin(5 * RAW["wavy"]) + RAW["straight"] + rng.normal(size=300) / 3).to_numpy()
ROUGHNESS = np.diff(np.eye(10), 2, axis=0).T @ np.diff(np.eye(10), 2, axis=0)
SMOOTHS = Quadratic(1.0, ROUGHNESS, X.columns[:10]) + Quadratic(1.0, ROUGHNESS, range(10, 20))


def test_columns_are_positions_a_mask_or_labels():
    order, matrix = [3, 1, 2], np.array([[2.0, 1, 0], [1, 3, 0], [0, 0, 9]])
    padded, labels, mask = np.zeros((5, 5)), X.columns[order], np.isin(range(5), order)
    padded[np.ix_(order, order)] = matrix
    frame, labelled = X.iloc[:, :5], pd.DataFrame(matrix, labels, labels)
    centred = (frame - frame.mean()).to_numpy()
    expected = np.linalg.solve(centred.T @ centred + padded, centred.T @ y)
    for part, given in (
        (Quadratic(1.0, matrix, np.array(order)), frame.to_numpy()),
        (Quadratic(1.0, padded[1:4, 1:4], mask), frame),
        (Quadratic(1.0, matrix, labels), frame.iloc[:, ::-1]),
        (Quadratic(1.0, labelled, sorted(labels)), frame),
    ):
        coef = aj.fit(aj.Model(losses.Squared(), part), given, y).coef
        assert pd.Series(coef, getattr(given, "columns", frame.columns))[frame.columns].to_numpy() == approx(expected)


@pytest.mark.parametrize(
    "columns, message",
    [
        (range(9), "it is for 9 columns"),
        (range(11, 21), "is for column 20"),
        ([0] * 10, "distinct positions"),
        (range(-10, 0), "distinct positions"),
        (slice(10), "distinct positions"),
        (list("abcdefghij"), "include 'a'"),
    ],
)
def test_bad_columns_are_explained(columns, message):
    with pytest.raises(ValueError, match=message):
        aj.fit(aj.Model(losses.Squared(), Quadratic(1.0, ROUGHNESS, columns)), X, y)


@pytest.mark.parametrize("loss, labels", [(losses.Squared(), y), (losses.Logistic(), y > 0)])
def test_each_part_has_the_trace_of_its_smoother(loss, labels):
    tuned = aj.tune(aj.Model(loss, SMOOTHS), X, labels, over="parts")
    z, design = np.asarray(tuned.predict(X)), np.c_[X - X.mean(), np.ones(300)]
    gram = design.T * (1 if labels is y else expit(z) * expit(-z)) @ design
    penalty = block_diag(*(float(part.strength) * ROUGHNESS for part in tuned.model.penalty.parts), 0)
    df = np.diag(np.linalg.pinv(gram + penalty, 1e-13) @ gram)[:20].reshape(2, 10).sum(axis=1)
    assert tuned.parts["df"] == approx(df, abs=0.01) and df.sum() + 1 == approx(float(tuned.risk.df), abs=0.01)
    assert df[0] > 5 and df[1] < 3 and tuned.parts["strength"][1] > 10 * tuned.parts["strength"][0]
    assert "Quadratic on 10 columns, wavy_sp_0 to wavy_sp_9" in repr(tuned) and f"{df[0]:.1f}"[:2] in repr(tuned)
    assert aj.fit(tuned.model, X.to_numpy(), labels).coef == approx(np.asarray(tuned.fit.coef), abs=1e-5)


def test_a_lasso_beside_a_smooth_counts_its_active_columns():
    both = np.c_[X.iloc[:, :10], RAW["straight"], rng.normal(size=(300, 5))]
    penalty = Quadratic(0.1, ROUGHNESS, range(10)) + Lasso(10.0, np.arange(16) >= 10)
    tuned = aj.tune(aj.Model(losses.Squared(), penalty), both, y)
    assert tuned.parts["df"][1] == approx(np.count_nonzero(tuned.fit.coef[10:]), abs=1e-3)
    assert tuned.parts["strength"] == approx(float(tuned.model.penalty.strength) * np.array([0.1, 10]))


def test_the_parts_of_a_wide_ridge_for_two_targets():
    wide, first = np.random.default_rng(1).normal(size=(30, 40)), np.arange(40) < 10
    targets = np.c_[wide[:, :10].sum(axis=1), wide[:, 0]] + y[:30, None]
    tuned = aj.tune(aj.Model(losses.Squared(), Ridge(1.0, first) + Ridge(9.0, ~first)), wide, targets)
    gram = 30 * np.cov(wide.T, ddof=0)
    df = np.diag(np.linalg.solve(gram + np.diag(np.repeat(tuned.parts["strength"], [10, 30])), gram))
    assert tuned.parts["df"] == approx([df[first].sum(), df[~first].sum()])


@pytest.mark.thorough
def test_jax_differentiates_a_part_as_it_does_the_padded_matrix():
    def risk(matrix, columns):
        model = aj.Model(losses.Squared(), Quadratic(1.0, matrix, columns))
        return aj.alo(model, X.to_numpy()[:, 1:13], y, uncertainty=False).value

    part, whole = jax.grad(risk)(ROUGHNESS, range(2, 12)), jax.grad(risk)(block_diag(np.zeros((2, 2)), ROUGHNESS), None)
    assert np.asarray(part) == approx(np.asarray(whole)[2:, 2:])


def test_a_mask_with_labels_finds_its_columns():
    mask = pd.Series(np.arange(20) < 10, X.columns)
    right = aj.fit(aj.Model(losses.Squared(), Quadratic(5.0, np.eye(10), range(10)) + Ridge(0.1)), X, y).coef
    model = aj.Model(losses.Squared(), Quadratic(5.0, np.eye(10), mask) + Ridge(0.1))
    assert aj.fit(model, X.iloc[:, ::-1], y).coef[::-1] == approx(np.asarray(right))
    assert aj.fit(model, X.to_numpy(), y).coef == approx(np.asarray(right))


@pytest.mark.parametrize("penalty", [Quadratic, GeneralizedLasso])
def test_a_matrix_may_be_sparse(penalty):
    ours, right = (
        aj.fit(aj.Model(losses.Squared(), penalty(1.0, matrix)), X.iloc[:, :10], y).predict(X.iloc[:, :10])
        for matrix in (sparse.csr_array(ROUGHNESS), ROUGHNESS)
    )
    assert ours == approx(np.asarray(right))


def test_the_parts_of_a_sum_of_one():
    model = aj.Model(losses.Squared(), sum([Quadratic(1.0, ROUGHNESS, range(10))]))
    assert aj.tune(model, X.iloc[:, :10], y, over="parts").model == aj.tune(model, X.iloc[:, :10], y).model


def test_columns_that_are_not_adjacent_are_listed():
    penalty = Quadratic(1.0, np.eye(2), [0, 5]) + Quadratic(1.0, np.eye(4), [1, 2, 3, 7])
    parts = aj.tune(aj.Model(losses.Squared(), penalty), X.to_numpy()[:, :8], y).parts
    assert list(parts["part"]) == ["Quadratic on 2 columns: 0, 5", "Quadratic on 4 columns: 1, 2, 3, …"]
