"""Each picture draws the numbers that it is given, and marks the right ones."""

import dataclasses
import io

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw, ridge

import alojax as aj
from alojax import plot

X, y = draw()
NAN = np.nan


@pytest.fixture(autouse=True)
def every_figure_renders():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), format="svg")
    plt.close("all")


def drawn(ax):
    return {line.get_label(): np.asarray(line.get_xydata()).tolist() for line in ax.lines}


def made_up_path(**changes):
    arrays = {
        "strengths": [10, 1000, 0, 100, 1],
        "risks": [2, 5, NAN, 2.4, 3],
        "coefs": [[1, -2, 0], [0, 0, 0], [NAN] * 3, [0, -1, 0], [2, -2, 5]],
        "intercepts": [0, 0, NAN, 0, 0],
        "df": [3, 1, NAN, 2, 4],
        "se": [0.5, NAN, NAN, NAN, 1],
    }
    status, reliable = jnp.array([0, 0, 2, 0, 0]), jnp.array([1, 1, 0, 1, 0], bool)
    fields = {name: jnp.array(values, float) for name, values in arrays.items()}
    path = aj.Path(**fields, status=status, reliable=reliable, best=ridge(10), one_se=ridge(100))
    return dataclasses.replace(path, **changes)


def test_a_risk_curve_marks_its_choices_and_doubts():
    given = plt.subplots()[1]
    assert plot.risk(made_up_path(), ax=given) is given
    lines = drawn(given)
    assert lines["best: 10"] == [[10, 2]] and lines["one-SE choice: 100"] == [[100, 2.4]]
    assert lines["unreliable"] == [[1, 3]] and [x for x, _ in lines["failed"]] == [0]
    assert_allclose(given.collections[0].get_segments(), [[[1, 2], [1, 4]], [[10, 1.5], [10, 2.5]]])
    assert [label.get_text() for label in given.figure.axes[-1].get_xticklabels()] == ["4.0", "3.0", "2.0", "1.0"]
    assert "best: 1, unreliable" in drawn(plot.risk(made_up_path(best=ridge(1), one_se=None, se=None)))


def test_degrees_of_freedom_stand_over_their_strengths_down_to_zero():
    ax = plot.risk(aj.path(ridge(), *draw(), strengths=[0, 0.1, 1, 10, 1000]))
    points = [(strength, 0) for strength in (0, 1, 1000)]
    assert_allclose(ax.figure.axes[-1].transData.transform(points)[:, 0], ax.transData.transform(points)[:, 0])


def test_a_path_where_all_failed_is_still_drawn():
    lost = jnp.full(5, NAN)
    path = made_up_path(risks=lost, df=lost, coefs=jnp.full((5, 3), NAN), se=None, best=ridge(NAN), one_se=None)
    assert len(drawn(plot.risk(path))["failed"]) == 5 and plot.coefficients(path).get_legend() is None


def test_the_largest_coefficients_get_their_columns_names():
    ax = plot.coefficients(made_up_path(columns=("_age", "$ per $", "dose")), labelled=2)
    assert [text.get_text() for text in ax.get_legend().texts] == [r"\$ per \$", " _age", "best", "one-SE choice"]
    assert drawn(ax)[" _age"][1:] == [[1, 2], [10, 1], [100, 0], [1000, 0]]
    stacked = made_up_path(coefs=made_up_path().coefs[..., None] * jnp.array([1, 3]))
    assert "coef 1, output 1" in drawn(plot.coefficients(stacked, labelled=1))


def test_error_bars_are_those_of_alo_at_each_strength():
    frame = pd.DataFrame(X).add_prefix("x")
    path = aj.path(ridge(), frame, y, strengths=[1, 10, 100], uncertainty="all")
    reach = [np.ptp(bar[:, 1]) / 2 for bar in plot.risk(path).collections[0].get_segments()]
    assert_allclose(reach, [aj.alo(ridge(strength), X, y).se for strength in (1, 10, 100)], rtol=1e-6)
    assert "x0" in drawn(plot.coefficients(path))


@pytest.mark.parametrize("sign, cells, best", [(1, [[1, 5], [3, NAN]], [0, 0]), (-1, [[2, 5], [4, NAN]], [1, 0])])
def test_a_heat_map_shows_the_best_of_what_it_hides(sign, cells, best):
    settings = dict(zip(("a", "b", "c"), np.indices((2, 2, 2), float).reshape(3, -1), strict=True))
    risks = jnp.array([2, 1, 3, 4, NAN, 5, NAN, NAN])
    grid = aj.Grid(risks, risks, 2 * jnp.isnan(risks), (risks < 5), ridge(), settings, sign)
    ax = plot.grid(grid)
    assert_array_equal(ax.images[0].get_array().filled(NAN), cells)
    assert drawn(ax) == {"best": [best], "unreliable": [[1, 0]], "failed": [[1, 1]]}
    assert plot.grid(grid, x="c").get_ylabel() == "a"
    with pytest.raises(ValueError, match=r"varies \['a', 'b', 'c'\]"):
        plot.grid(grid, x="length")


def test_a_history_marks_the_choice():
    tuned = aj.tune(ridge(), X, y)
    lines = list(drawn(plot.history(tuned)).values())
    assert_array_equal(np.transpose(lines[0]), [tuned.history["strength"], tuned.history["risk"]])
    assert_allclose(lines[-1], [[tuned.model.penalty.strength, tuned.risk.value]])
    risks = float(tuned.risk.value) + np.array([1, -0.5, 0, NAN])
    joint = dataclasses.replace(tuned, history={"risk": risks, "refitted": np.array([0, 0, 7, 0])})
    *_, checked, failed, chosen = drawn(plot.history(joint)).values()
    assert checked == chosen == [[3, risks[2]]] and failed[0][0] == 4


def test_an_outlier_is_named_for_its_influence():
    risk = aj.alo(ridge(), X, y + 50 * (np.arange(60) == 17))
    ax = plot.influence(risk, labelled=1, names=pd.Index([f"patient {row}" for row in range(60)]))
    assert [text.get_text() for text in ax.texts] == ["patient 17"]
    assert_allclose(ax.lines[0].get_ydata(), risk.influence)
    with pytest.raises(ValueError, match=r"2 entries.*60 rows"):
        plot.influence(risk, names="ab")
    with pytest.raises(ValueError, match="black box"):
        plot.influence(dataclasses.replace(risk, influence=None))


@pytest.mark.parametrize("greater, profile", [(False, [3, 2, 2, 2, 1]), (True, [3, 3, 3, 900, 900])])
def test_a_monotonized_profile_never_gets_worse(greater, profile):
    curve = aj.Curve(jnp.array([50, 10, 20, 30, 40]), jnp.array([1, 3, 2, NAN, 900]), jnp.ones(5), None, 1, greater)
    ax = plot.learning_curve(aj.Monotonized(20, 0, curve, "loo", None, None, None, (), None))
    assert [risk for _, risk in drawn(ax)["monotonized"]] == profile
    assert drawn(ax)["chosen: 20 rows"] == [[20, 2]] and ax.get_yscale() == "log"


@pytest.mark.parametrize("name", plot.__all__)
def test_a_wrong_result_names_the_right_call(name):
    with pytest.raises(ValueError, match=f"plot.{name} got a Model.*Pass the result of"):
        getattr(plot, name)(ridge())
    assert not plt.get_fignums()
