"""The outcome of a search."""

import dataclasses
import math
from typing import Any, Self

import equinox as eqx
import numpy as np

from .._backend.arrays import Array
from .._data.stored import replaced
from .._data.types import MatrixLike, Numbers
from .._inputs.entry import Call, Result
from .._model.model import Model, loss_of
from .._risk.results.risk import Risk
from .._solvers.fit import Fit

_LIMITS = {
    "strongest": "none of the strengths tried predicts better than leaving the penalized columns out",
    "weakest": "none of the strengths tried predicts better than the weakest whose risk could be computed",
}
_MANY = 10


def describe_limit(limit: str, rule: str, given: bool = False) -> str:
    """What it means for the chosen strength to be at that end of its range, or of the ``given`` strengths."""
    if given:
        return f"it is the {limit} of the strengths given, and a better one may lie beyond them"
    return _LIMITS[limit] + ", by a standard error" * (rule == "1se" and limit == "strongest")


class Tuned(Result):
    """The outcome of a search.

    Attributes
    ----------
    model
        The chosen model.
    risk
        Its risk. As the least of many estimates it is optimistic, the more so the more was tuned.
    history
        Arrays with an entry for each model tried: ``"risk"``, ``"df"``, ``"refitted"`` (a count of rows) and either
        ``"strength"``, strongest first, or with ``over`` ``"values"``, the picked leaves flattened and joined, in the
        order tried. Under the rule ``"min"``, a risk lower than the chosen one is a value of ALO that nearby refits did
        not bear out.
    limit
        ``"strongest"`` or ``"weakest"`` if one strength was tuned and is at that end of its range, or of the strengths
        that were given. Otherwise None.
    converged
        False if the optimizer was still gaining when it ran out of ``steps``.
    optimism
        After a search over many hyperparameters, an estimate of what to add to ``risk.value`` for the true risk of
        ``model``. It is negative if greater is better, and 0 if the search kept its start. None for one strength, for
        an unguarded search by values, or with ``uncertainty=False``.
    rule
        ``"min"`` or ``"1se"``, as given to `tune`.
    parts
        If the penalty is a sum, a table with a row for each part that has a strength: a description, ``"part"``; its
        ``"strength"``, times the sum's; and ``"df"``, the degrees of freedom of the columns that it penalizes. Those
        are NaN beyond 2,000 columns, or if outputs are coupled.
    """

    model: Model
    risk: Risk
    history: dict[str, np.ndarray]
    limit: str | None = eqx.field(static=True, default=None)
    converged: bool = eqx.field(static=True, default=True)
    optimism: Array | None = None
    rule: str = eqx.field(static=True, default="min")
    parts: dict[str, np.ndarray] | None = None
    _given: bool = eqx.field(static=True, default=False)
    """Whether it was chosen among given strengths."""

    @property
    def fit(self) -> Fit:
        """The fit of ``model`` on all rows."""
        assert self.risk.fit is not None
        return self.risk.fit

    @property
    def by_folds(self) -> bool:
        """Whether ``risk`` is that of 10 folds, because leave-one-out cost too much under a penalty such as `Mcp`."""
        return bool(self.risk._folds)

    def predict(self, X: MatrixLike, offset: Numbers | None = None) -> Array:
        """The linear predictions of ``fit``, before any link function."""
        return self.fit.predict(X, offset)

    def predict_mean(self, X: MatrixLike, offset: Numbers | None = None) -> Array:
        """The means of y that ``fit`` predicts, such as rates or probabilities."""
        return self.fit.predict_mean(X, offset)

    def survival(self, X: MatrixLike, times: Numbers, offset: Numbers | None = None, *, strata: Any = None) -> Array:
        """(rows, times): the survival curves that ``fit`` predicts, under ``Cox`` or ``Weibull``."""
        return self.fit.survival(X, times, offset, strata=strata)

    def _made_by(self, call: Call) -> Self:
        # The search may have changed the model that the call was given.
        return replaced(self, risk=self.risk._made_by(call._replace(model=self.model)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        risk, link = state["risk"], loss_of(state["model"]).link
        if risk._link is None:  # as release 0.2 stored it
            risk = dataclasses.replace(risk, _link=link, fit=dataclasses.replace(risk.fit, _link=link))
        super().__setstate__(state | {"risk": risk})

    def __repr__(self) -> str:
        tried, count = self.history["values"].shape if "values" in self.history else (len(self.history["risk"]), 0)
        what = f"{count} hyperparameter{'s' * (count > 1)} in {tried} trials" if count else f"over {tried} strengths"
        lines = [f"Tuned {what}: {self.model}", *self._on_parts(), repr(self.risk), repr(self.fit)]
        if self.rule == "1se":
            lines.append("The penalty is the strongest whose risk is within one standard error of the least.")
        if self.limit is not None:
            lines.append(f"At the {self.limit} limit: {describe_limit(self.limit, self.rule, self._given)}.")
        if not self.converged:
            lines.append("The optimizer ran out of steps while it was still gaining.")
        return "\n  ".join([*lines, *self._on_optimism(count)])

    def _on_parts(self) -> list[str]:
        """The lines of the printed table of ``parts``."""
        if self.parts is None:
            return []
        width = max(map(len, self.parts["part"]))
        rows = zip(self.parts["part"], self.parts["strength"], self.parts["df"], strict=True)
        header = f"  {'part':{width}}{'strength':>12}{'df':>9}"
        return [header, *(f"  {part:{width}}{strength:12.4g}{df:9.2f}" for part, strength, df in rows)]

    def _has_given_factors(self, count: int) -> bool:
        """Whether the penalty has unequal factors that were not among the ``count`` values tuned.

        They may come from y.
        """
        parts = () if self.model.penalty is None else self.model.penalty.summands
        factors = [np.asarray(each) for part in parts if (each := getattr(part, "factors", None)) is not None]
        return any(each.size > count and (each != each.flat[0]).any() for each in factors)

    def _on_optimism(self, count: int) -> list[str]:
        """The printed remark on the risk's optimism, after ``count`` values were tuned, or 0 for one strength."""
        if self._has_given_factors(count) and not self.risk.status:
            return [
                "The risk is optimistic, and far more so if the factors were computed from y. In that case, give "
                "nested a function that builds the model."
            ]
        if self.optimism is None or math.isnan(self.optimism):
            if count >= _MANY:
                return [f"The risk is optimistic, since {count} values were fitted to it. nested allows for that."]
        elif size := abs(float(self.optimism)):
            corrected = float(self.risk.value) + float(self.optimism)
            return [f"The search made the risk optimistic by about {size:.2g}. Corrected, it is {corrected:.6g}."]
        slight = "The risk is slightly optimistic, being the least of many. nested allows for that."
        return [slight] * (self.rule == "min" and not self.risk.status)
