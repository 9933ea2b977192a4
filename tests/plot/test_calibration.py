"""The calibration plot draws the means of its bins."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from classifier_cases import (
    COUNTS,
    LATENT,
    ROWS,
    THREE,
    X,
    peers_held_out,
    ridge,
)
from pytest import approx

import alojax as aj
from alojax import losses, plot


@pytest.fixture
def ax():
    plt.switch_backend("agg")
    yield plt.subplots()[1]
    plt.close("all")


def points(ax):
    return next(line for line in ax.lines if line.get_label() == "held out").get_xydata()


def test_calibration_draws_the_means_of_its_bins(ax):
    weights, targets = 1 + np.arange(ROWS) % 3, np.c_[COUNTS, LATENT]
    risk = aj.alo(ridge(losses.Squared()), X, targets, weights=weights)
    right = [np.average(each[:, 1], weights=weights) for each in (risk.means, targets)]
    assert points(plot.calibration(risk, ax=ax, bins=1, output=1)) == approx(np.array([right]))
    with pytest.raises(ValueError, match="2 targets"):
        plot.calibration(risk)
    with pytest.raises(ValueError, match="below 2"):
        plot.calibration(risk, output=2)

    risk, chances = aj.loo(ridge(losses.Multinomial(3)), X, THREE), peers_held_out(3)
    right = [chances.max(axis=1).mean(), (chances.argmax(axis=1) == THREE).mean()]
    assert points(plot.calibration(risk, bins=1)) == approx(np.array([right]), abs=1e-6)
    assert len(drawn := points(plot.calibration(risk, bins=3, output=2))) == 3 and (np.diff(drawn, axis=0) > 0).all()
    with pytest.raises(ValueError, match="Censored"):
        plot.calibration(aj.alo(ridge(losses.Cox()), X, np.c_[np.exp(LATENT), np.ones(ROWS)]))


def test_calibration_keeps_rows_of_the_same_x_together(ax):
    level = np.arange(600) % 2
    y = np.random.default_rng(0).random(600) < 0.3 + 0.4 * level
    shares = np.array([y[level == each].mean() for each in (0, 1)])
    risk = aj.alo(aj.Model(losses.Logistic()), level[:, None], y)
    assert points(plot.calibration(risk, ax=ax)) == approx(np.c_[shares, shares], abs=1e-3)
    table = aj.alo(aj.Model(losses.Binomial()), [[0], [0], [1], [1]], [[3, 7], [3, 7], [14, 6], [7, 3]])
    assert points(plot.calibration(table)) == approx(np.array([[0.3, 0.3], [0.7, 0.7]]), abs=1e-6)
