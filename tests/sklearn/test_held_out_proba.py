"""The classifiers' held-out probabilities, against a refit without each row."""

import numpy as np
import pandas as pd
import pytest
from classifier_cases import BINARY, THREE, X, peers_held_out
from pytest import approx

from alojax import losses
from alojax.sklearn import ALOClassifier, LogisticRegressionALO


@pytest.mark.parametrize("y", [BINARY, THREE], ids=["binary", "three"])
def test_classifiers_keep_their_held_out_probabilities(y):
    names, right = np.array(["c", "b", "a"])[y], peers_held_out(y.max() + 1)[:, ::-1]
    assert LogisticRegressionALO(Cs=[1e-4, 0.5], tol=0).fit(X, names).held_out_proba_ == approx(right, abs=1e-6)
    tuned = LogisticRegressionALO().fit(X, names)
    assert -np.log(tuned.held_out_proba_[names[:, None] == tuned.classes_]).mean() == approx(tuned.risk_)


def test_held_out_probabilities_follow_the_sorted_classes_of_an_ordinal_loss():
    names = pd.Categorical.from_codes(THREE, ["low", "middle", "high"], ordered=True)
    tuned = ALOClassifier(losses.Ordinal(3)).fit(X, names)
    assert -np.log(tuned.held_out_proba_[np.asarray(names)[:, None] == tuned.classes_]).mean() == approx(tuned.risk_)
    assert not hasattr(tuned.set_params(loss=losses.SquaredHinge()).fit(X, BINARY), "held_out_proba_")
