"""GCV, the infinitesimal jackknife and SURE, against their closed forms."""

import numpy as np
import pytest
from reference import approx, draw, ridge, ridge_solution, with_ones

import alojax as aj
from alojax import losses

thorough = pytest.mark.thorough


def test_the_classical_estimates_have_their_closed_forms():
    X, y = draw()
    hat = with_ones(X) @ np.array([ridge_solution(X, unit, 3 * np.eye(8)) for unit in np.eye(60)]).T
    residuals, df, model = y - hat @ y, np.trace(hat), ridge(3.0)
    assert aj.gcv(model, X, y).value == approx(np.mean(residuals**2) / (1 - df / 60) ** 2)
    assert aj.jackknife(model, X, y).predictions == approx(y - residuals * (1 + np.diag(hat)))
    assert aj.sure(model, X, y, noise_variance=0.7).value == approx(np.mean(residuals**2) + 1.4 * df / 60)
    with pytest.raises(ValueError, match="squared loss and metric alone"):
        aj.sure(ridge(1.0, losses.Huber()), X, y, noise_variance=1)
    with pytest.warns(aj.ReliabilityWarning, match="far from ALO"):
        aj.jackknife(model, X, y, weights=np.arange(60) < 12)


@thorough
@pytest.mark.parametrize("estimator", [aj.gcv, aj.jackknife])
def test_the_classical_estimates_take_classes_and_repeated_rows(estimator):
    (X, y), counts = draw(kind="binary"), 1 + np.arange(60) % 3
    two = estimator(ridge(6.0, losses.Multinomial(2)), X, y, weights=counts, frequency=True)
    assert two.value == approx(estimator(ridge(3.0, losses.Logistic()), X.repeat(counts, 0), y.repeat(counts)).value)
