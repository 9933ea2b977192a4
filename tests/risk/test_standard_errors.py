"""Standard errors of risks and of their differences, against their definitions."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, halls_interval, ridge, ridge_solution, with_ones
from sklearn import linear_model, model_selection

import alojax as aj
from alojax import losses, metrics

LABELS = np.arange(60) % 4


def terms(X, y, strength, labels=None):
    """Ridge's held-out squared errors, their change when another row is dropped too, and each row's effect φ."""
    A, penalty, rows = with_ones(X), np.diag([strength] * X.shape[1] + [0]), len(y)
    residuals, D = np.zeros(rows), np.zeros((rows, rows))
    for row in range(rows):
        kept = np.arange(rows) != row if labels is None else labels != labels[row]
        inverse = np.linalg.inv(A[kept].T @ A[kept] + penalty)
        errors = A @ inverse @ A[kept].T @ y[kept] - y
        # By rows, the other row's force is its own held-out residual.
        forces = errors / (1 - np.sum(A @ inverse * A, axis=1) * kept) if labels is not None else None
        residuals[row], D[row] = errors[row], -2 * errors[row] * (A @ inverse @ A[row]) * kept
        D[row] *= 1 if forces is None else forces
    D *= residuals if labels is None else 1
    errors = A @ ridge_solution(X, y, strength * np.eye(X.shape[1])) - y
    return residuals**2, D, -errors * (A @ np.linalg.solve(A.T @ A + penalty, A.T @ (2 * errors)))


def standard_error(e, D):
    return np.sqrt((np.var(e, ddof=1) + max(np.sum(D * D.T), 0) / len(e)) / len(e))


@pytest.mark.parametrize(
    "estimator, labels", [(aj.alo, None), (aj.loo, None), (partial(aj.kfold, folds=LABELS), LABELS)]
)
def test_both_targets_and_differences(estimator, labels):
    X, y = draw()
    (e, D, phi), (other_e, other_D, _) = terms(X, y, 5.0, labels), terms(X[:, ::-1] ** 2, y, 0.5, labels)
    risk = estimator(ridge(5.0), X, y)
    assert_allclose(risk.se, standard_error(e, D))
    assert_allclose(risk.interval(0.8, "average"), halls_interval(e, standard_error(e + phi, D), 0.8))

    difference = aj.compare(ridge(5.0), ridge(0.5), X, y, X[:, ::-1] ** 2, estimator=estimator)
    assert_allclose(difference.value, np.mean(e - other_e))
    assert_allclose(difference.se, standard_error(e - other_e, D - other_D))


def test_one_split_has_no_pair_term():
    (X, y), test = draw(), LABELS == 0
    risk = aj.holdout(ridge(5.0), X, y, test=test)
    A, errors = with_ones(X), with_ones(X) @ ridge_solution(X[~test], y[~test], 5 * np.eye(8)) - y
    variance = np.var(errors[test] ** 2, ddof=1) / 15
    assert_allclose(risk.se, variance**0.5)
    hessian = A[~test].T @ A[~test] + np.diag([5.0] * 8 + [0])
    phi = -45 * errors[~test] * (A[~test] @ np.linalg.solve(hessian, A[test].T @ errors[test] * 2 / 15))
    expected = halls_interval(errors[test] ** 2, np.sqrt(variance + np.var(phi, ddof=1) / 45))
    assert_allclose(risk.interval(target="average"), expected)


def test_copies_in_a_group_add_no_certainty():
    X, y = draw()
    copied = aj.alo(ridge(15.0), np.tile(X, (3, 1)), np.tile(y, 3), groups=np.tile(np.arange(60), 3))
    e, D, _ = terms(X, y, 5.0)
    assert_allclose(copied.interval(), halls_interval(e, standard_error(e, D)))


def test_frequency_weights_count_as_rows():
    (X, y), counts = draw(), np.arange(60) % 3
    risk = aj.alo(ridge(5.0), X, y, weights=counts, frequency=True)
    assert_allclose(risk.se, standard_error(*terms(np.repeat(X, counts, 0), np.repeat(y, counts), 5.0)[:2]))


def test_intervals_cover_with_a_column_for_every_two_rows():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        X, coef = rng.normal(size=(100, 50)), np.full(50, 50**-0.5)
        risk = aj.alo(ridge(5.0), X, X @ coef + rng.normal(size=100))
        low, high = risk.interval()
        covered.append(low < 1 + np.sum((risk.fit.coef - coef) ** 2) + risk.fit.intercept**2 < high)
    assert 0.9 < np.mean(covered) < 0.98


def test_scoring_again_and_the_one_standard_error_rule():
    X, y = draw()
    risk = aj.alo(ridge(5.0), X, y)
    assert_allclose(risk.score(metrics.absolute_error), np.mean(terms(X, y, 5.0)[0] ** 0.5))

    strengths = np.geomspace(0.5, 200, 15)
    found = [terms(X, y, strength) for strength in strengths]
    e, D, _ = min(found, key=lambda each: each[0].mean())
    near = np.array([each[0].mean() for each in found]) <= e.mean() + standard_error(e, D)
    assert_allclose(aj.path(ridge(), X, y, strengths=strengths).one_se.penalty.strength, strengths[near].max())


def test_what_has_no_interval_says_so():
    X, y = draw()
    with pytest.raises(ValueError, match="uncertainty=False"):
        aj.alo(ridge(), X, y, uncertainty=False).interval()
    with pytest.raises(ValueError, match="'fitted' or 'average'"):
        aj.alo(ridge(), X, y).interval(target="mean")
    with pytest.raises(ValueError, match="different losses"):
        aj.compare(ridge(), ridge(1.0, losses.Huber()), X, y)
    with pytest.warns(aj.ReliabilityWarning, match="average target"):
        aj.alo(ridge(), X, y > 0, metric=metrics.error_rate).interval(target="average")


def test_large_tall_data_takes_the_quick_solver_and_the_full_fits_pair_term():
    (X, y), model, folds = draw((2500, 210), "binary"), ridge(5.0, losses.Logistic()), np.arange(2500) % 5
    risk = aj.kfold(model, X, y, folds=folds)
    peer = linear_model.LogisticRegression(C=1 / 5, solver="newton-cholesky", tol=1e-12)
    split = model_selection.PredefinedSplit(folds)
    expected = model_selection.cross_val_predict(peer, X, y, cv=split, method="decision_function")
    assert_allclose(risk.predictions, expected, atol=1e-6)
    # Empty columns change nothing, except that the data is no longer tall.
    by_fold = aj.kfold(model, np.pad(X, ((0, 0), (0, 110))), y, folds=folds)
    plain = risk.pointwise.std(ddof=1) / 50
    assert by_fold.se > 1.05 * plain and abs(risk.se / by_fold.se - 1) < 0.03


@pytest.mark.parametrize("strength", [0, 1e-8])
@pytest.mark.parametrize("seed", range(4))
def test_a_group_that_alone_determines_a_column_does_not_swamp_the_pair_term(strength, seed):
    (X, y), groups = draw(seed=seed), np.arange(60) % 6
    X[:, -1] = np.arange(60) == 0
    expected = aj.loo(ridge(1e-3), X, y, groups=groups).se
    assert_allclose(aj.loo(ridge(strength), X, y, groups=groups).se, expected, rtol=0.2)


def test_one_test_group_has_no_standard_error():
    with pytest.warns(aj.ReliabilityWarning, match="no standard error"):
        assert np.isnan(aj.holdout(ridge(), *draw(), groups=np.arange(60) % 4).se)
