"""Small problems with classes, and their held-out probabilities from scikit-learn's refits."""

import functools

import numpy as np
from sklearn import linear_model, model_selection

import alojax as aj
from alojax import losses, penalties

ROWS = 59
rng = np.random.default_rng(0)
X, NEW = np.split(rng.normal(size=(ROWS + 40, 3)), [ROWS])
LATENT = 1.5 * X[:, 0] + rng.logistic(size=ROWS)
BINARY, THREE, COUNTS = 1 * (LATENT > 0), np.digitize(LATENT, [-1, 1]), rng.poisson(np.exp(X[:, 0] / 2))
PEER = linear_model.LogisticRegression(C=0.5, tol=1e-10)


def ridge(loss):
    return aj.Model(loss, penalties.Ridge(2.0))


def softmax_or_logistic(y):
    return ridge(losses.Logistic() if y.max() == 1 else losses.Multinomial(3))


@functools.cache
def peers_held_out(classes):
    y, splitter = BINARY if classes == 2 else THREE, model_selection.LeaveOneOut()
    return model_selection.cross_val_predict(PEER, X, y, cv=splitter, method="predict_proba")
