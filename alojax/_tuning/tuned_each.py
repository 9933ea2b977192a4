"""The outcome of tuning many problems."""

import operator
from collections.abc import Hashable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from .._backend.arrays import Array, to_backend, xp
from .._backend.compilation import fetch
from .._data.arrays import as_array
from .._data.frames import is_list_of_frames
from .._data.names import in_order_of
from .._data.rows import masked
from .._data.status import Status
from .._data.stored import replaced
from .._data.types import MatrixLike, Numbers
from .._inputs.entry import Call, Named, result_method
from .._model.builtin_metric import Metric
from .._model.metric import MetricLike
from .._model.model import Model, with_strength
from .._model.targets import factors_by_target, of_target
from .._risk.results.metric_identity import by_metric
from .._risk.results.risk import Risk
from .._solvers.diagnosis.case import listed
from .._solvers.fit import Fit
from .batch.held_rows import BY_ROW, exact_predictions, rows_of, with_rows
from .batch.problems import as_stack, by_problem, require_one_each, take
from .leaves import leaves_of, with_leaves
from .strength.search import LIMITS
from .strength.stopping import lacks_comparison
from .tuned import Tuned


class TunedEach(Named):
    """The outcome of `tune_each`. ``result[k]`` is the `Tuned` of problem k, and iteration gives each in turn.

    k is a position or, if it is text, the label of a column of y. The result holds y, and X only under a kernel.

    For ridge with more than 32,768 entries in y, it holds only one more array of that size. So unless it was made with
    ``uncertainty=True``, its risks have no ``influence`` if rows left in sets, and no ``leverage`` either for bands.

    Attributes
    ----------
    strengths, risks, df, intercepts, status, reliable
        One entry per problem, with the meanings that they have in `Risk` and `Fit`. A problem that failed has NaN.
    coefs
        (problems, columns).
    se
        Each risk's standard error, or None without ``uncertainty=True``.
    names, columns
        The labels of y's columns and of X's, if those were data frames.
    """

    strengths: Array
    risks: Array
    se: Array | None
    df: Array | None
    coefs: Array
    intercepts: Array
    status: Array
    reliable: Array
    _model: Model
    _common: Risk
    """One problem's. It gives the others whatever is None in the stacked ones."""
    _stacked: dict[str, Any]
    """With a leading axis: ``"risk"``, ``"limit"``, and ``"history"``, which is padded with NaN.

    The risks lack the ``coefs``, and their arrays `BY_ROW` are as `HeldRows` gives them.
    Release 0.3 stored both in ``"risk"``. With ``over``, ``"leaves"`` has each picked leaf by its name. ``"missing"``
    may mark the labels that were NaN, in packed bits.
    """
    names: tuple[Hashable, ...] | None = eqx.field(static=True)
    _rule: str = eqx.field(static=True)
    _given: bool = eqx.field(static=True, default=False)
    """Whether the strengths were chosen among given ones."""

    def __len__(self) -> int:
        return len(self.strengths)

    def __iter__(self) -> Iterator[Tuned]:
        return map(self.__getitem__, range(len(self)))

    @result_method
    def __getitem__(self, problem: int | str) -> Tuned:
        if isinstance(problem, str):
            if problem not in (names := self.names or ()):
                raise KeyError(f"y had no column {problem!r}. Give one of its labels, or the problem's position.")
            problem = names.index(problem)
        problem = range(len(self))[operator.index(problem)]
        history, limit = take((self._stacked["history"], self._stacked["limit"]), problem)
        history = {name: values[~np.isnan(history["strength"])] for name, values in history.items()}
        history["refitted"] = history["refitted"].astype(int)
        model = of_target(self._model, problem) if factors_by_target(self._model) else self._model
        if picked := self._stacked.get("leaves"):
            del history["strength"]
            places = {leaf.position: picked[leaf.name][problem] for leaf in leaves_of(model) if leaf.name in picked}
            model = with_leaves(model, places)
        else:
            model = with_strength(model, float(self.strengths[problem]))
        risk = self._risk(problem)
        return Tuned(model, risk, history, LIMITS[limit], optimism=risk._optimism, rule=self._rule, _given=self._given)

    @result_method
    def predict(self, X: MatrixLike, offset: Numbers | None = None, *, by_band: bool = False) -> Array:
        """(rows, problems). The linear predictions, before any link function.

        X is one matrix for all or (problems, rows, columns), and the offset is for all or has a column per problem.
        With ``by_band`` the result is (bands, rows, problems): the columns of each of the penalty's ``groups``, in the
        sorted order of their labels, times their coefficients. With the ``intercepts`` these sum to the predictions.
        """
        if by_band:
            if offset is not None:
                raise ValueError("An offset belongs to no band. Leave it out, and add it to the sum of the parts.")
            return self._by_band(X)
        if (fit := self._as_outputs(X)) is None:
            return self._one_by_one("predict", X, offset)
        if offset is not None and np.ndim(offset) and np.shape(offset)[1:] in ((), (1,)):
            offset = np.repeat(np.reshape(as_array("offset", offset), (-1, 1)), len(self), axis=1)
        return fit._predictions(X, in_order_of(self.names, offset))

    @result_method
    def predict_mean(self, X: MatrixLike, offset: Numbers | None = None) -> Array:
        """Likewise the predicted means of y, such as rates or probabilities."""
        if (fit := self._as_outputs(X)) is None:
            return self._one_by_one("predict_mean", X, offset)
        assert fit._link is not None
        z = to_backend(self.predict(X, offset))
        return fit._link.snapshot(()).mean(z.ravel()).reshape(z.shape)

    @result_method
    def score(self, metric: MetricLike) -> Array:
        """Each problem's `Risk.score`: the risk of its held-out predictions by a metric, such as `metrics.correlation`.

        It is NaN for a problem that failed.
        """
        scores, pending = np.full(len(self), np.nan), np.asarray(self.status) == Status.OK
        if isinstance(metric, Metric) and metric.by_target is not None:
            for numbers, y, predictions, tested in exact_predictions(self._stacked):
                scores[numbers], pending[numbers] = (
                    metric.by_target(y, np.where(tested[:, None], predictions, 0), tested),
                    False,
                )
        for problem in np.flatnonzero(pending).tolist():
            scores[problem] = self._risk(problem).score(metric)
        return scores

    def table(self) -> dict[str, np.ndarray]:
        """Columns for ``pandas.DataFrame`` or the like, with a row per problem.

        With ``over`` there is one for each value that was tuned, such as ``factors[motion]`` for a band of that label.
        """
        numbers = {"strength": self.strengths, "risk": self.risks, "se": self.se, "df": self.df}
        for name, leaf in self._stacked.get("leaves", {}).items():
            labels = getattr(self._model.penalty, "labels", None) if name == "penalty.factors" else None
            for at in np.ndindex(leaf.shape[1:]):
                place = f"[{labels[at[0]]}]" if labels else str(list(at)) * bool(at)
                numbers[name.removeprefix("penalty.") + place] = leaf[:, *at]
        return {
            "problem": np.arange(len(self)) if self.names is None else np.fromiter(self.names, object),
            **{name: np.asarray(column) for name, column in numbers.items() if column is not None},
            "status": np.array([Status(code).name for code in np.asarray(self.status)]),
            "reliable": np.asarray(self.reliable),
            "limit": np.array(LIMITS)[self._stacked["limit"]],
        }

    def remarks(self) -> list[str]:
        """A sentence on each kind of problem whose result should not be taken at face value."""
        failed, limit = np.asarray(self.status) != Status.OK, self._stacked["limit"]
        beyond = " of the given strengths, beyond which a better one may lie"
        strongest, weakest = (beyond, beyond) if self._given else (", where the penalized columns do not help", "")
        history = self._stacked["history"]
        lone = ~failed & lacks_comparison(history["strength"], history["risk"], history["df"])
        kinds = {
            "failed, with NaN for a result": failed,
            "with a risk that is unreliable": ~failed & ~np.asarray(self.reliable),
            "whose risk failed at every other fit, so that nothing was compared": lone,
            f"at the strongest limit{strongest}": limit == LIMITS.index("strongest"),
            f"at the weakest limit{weakest}": limit == LIMITS.index("weakest"),
        }
        names = self.names or range(len(self))
        return [
            f"{mask.sum()} of {len(self)} {what}: {listed('problem', [names[at] for at in np.flatnonzero(mask)])}."
            for what, mask in kinds.items()
            if mask.any()
        ]

    def __repr__(self) -> str:
        lines, tuned = [f"Tuned {len(self)} problem{'s' * (len(self) > 1)}"], np.asarray(self.status) == Status.OK
        chosen = self._stacked.get("leaves") or {"strengths": self.strengths}
        for name, values in (
            (chosen | {f"risks{by_metric(self._common._metric)}": self.risks}).items() if tuned.any() else ()
        ):
            own = np.asarray(values)[tuned]
            low, median, high = own.min(), np.median(own), own.max()
            lines.append(f"{name} from {low:.4g} to {high:.4g}, median {median:.4g}")
        return "\n  ".join(lines + self.remarks())

    def _made_by(self, call: Call) -> Self:
        common, arrays = (
            self._common._made_by(call._replace(missing=None)),
            dict(jax.tree.leaves_with_path(self._stacked["risk"])),
        )
        stacked = jax.tree.map_with_path(lambda path, _: arrays.get(path), common)
        return replaced(self, columns=call.columns, _common=common, _stacked=self._stacked | {"risk": stacked})

    def _risk(self, problem: int) -> Risk:
        risk = self._without_rows(problem)
        if "blocks" not in self._stacked:
            return risk
        if (own := rows_of(self._stacked, problem)) is not None:
            risk, missing = with_rows(risk, own), self._stacked.get("missing")
            if missing is None:
                return risk
            own_missing = np.unpackbits(missing[problem], count=len(risk._tested)).astype(bool)
            return replaced(risk, pointwise=masked(risk.pointwise, own_missing), _missing=own_missing)
        blank = {name: array for name in BY_ROW[:-1] if (array := getattr(risk, name)) is not None}
        return replaced(
            risk, **{name: np.full_like(a, np.nan if a.dtype.kind == "f" else 0) for name, a in blank.items()}
        )

    def _without_rows(self, problem: int) -> Risk:
        """Its arrays `BY_ROW` are another problem's."""
        risk = eqx.combine(take(self._stacked["risk"], problem), self._common)
        return replaced(risk, fit=replaced(risk.fit, coef=self.coefs[problem]))

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_stacked": fetch(self._stacked)}

    def _as_outputs(self, X: MatrixLike) -> Fit | None:
        """One fit with an output per problem, if X is one matrix and the fits differ only in their coefficients."""
        fit, stacked = self._common.fit, self._stacked["risk"].fit
        assert fit is not None
        if as_stack(X) is not None or jax.tree.leaves(replaced(stacked, coef=None, intercept=None, status=None)):
            return None
        return replaced(fit, coef=self.coefs.T, intercept=self.intercepts)

    def _by_band(self, X: MatrixLike) -> Array:
        bands, fit = getattr(self._model.penalty, "groups", None), self._as_outputs(X)
        if bands is None or fit is None or fit._kernel is not None:
            raise ValueError("by_band needs a penalty with groups=, one X for all the problems, and no kernel.")
        fit = replaced(fit, intercept=xp.zeros_like(fit.intercept), _has_offset=False)
        masks = np.equal.outer(np.unique(bands), bands)[..., None]
        return xp.stack([replaced(fit, coef=fit.coef * mask)._predictions(X, None) for mask in masks])

    def _one_by_one(self, method: str, X: MatrixLike, offset: Numbers | None) -> Array:
        require_one_each(stack := as_stack(X), len(self))
        shape = (np.shape(X)[0] if stack is None else stack.shape[1], len(self))
        offsets = by_problem("offset", offset, shape, self.names)
        # Data frames stay as they are, to be read by the names of their columns.
        each: Any = [X] * len(self) if stack is None else X if is_list_of_frames(X) else stack
        predictions = [
            getattr(self._without_rows(at).fit, method)(each[at], offset if offsets is None else offsets[at])
            for at in range(len(self))
        ]
        return xp.stack(to_backend(predictions), axis=1)
