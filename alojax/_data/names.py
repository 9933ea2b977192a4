"""Column names: on results, and on settings that have a value per column."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import numpy as np

from .._backend.arrays import Array
from .frames import columns_of, index_of, take_columns
from .stored import Stored, replaced
from .types import MatrixLike

R = TypeVar("R")
Columns = tuple[Hashable, ...]

_SHOWN = 3


class Names(NamedTuple):
    """The column labels of a setting. If ``ordered``, as a series is and a dict is not, it also has positions."""

    setting: str
    labels: Columns
    ordered: bool


class PerColumn(Stored):
    """A penalty or a kernel, some of whose settings have a value per column and may name those columns."""

    names: tuple[Names, ...] = eqx.field(static=True, default=(), repr=False, kw_only=True)

    def reordered(self, setting: str, order: np.ndarray) -> dict[str, object]:
        """The fields that change when a setting takes its values in this order."""
        value = getattr(self, setting)
        return {setting: tuple(value[at] for at in order) if isinstance(value, tuple) else value[..., order]}

    def following(self, columns: Columns | None) -> Self:
        """A copy with each named setting in the order of X's columns."""
        changed, kept = replaced(self), []
        for names in self.names:
            order = positions(names._replace(setting=f"{type(self).__name__}'s {names.setting}"), columns)
            if order is not None:
                vars(changed).update(changed.reordered(names.setting, order))
                names = Names(names.setting, tuple(names.labels[at] for at in order), True)
            kept.append(names)
        vars(changed)["names"] = tuple(kept)
        return changed


def names_in(**settings: object) -> tuple[Names, ...]:
    """The labels of those settings that are dicts, pandas series or data frames."""
    found = []
    for setting, value in settings.items():
        if isinstance(value, Mapping):
            found.append(Names(setting, tuple(value), False))
        elif (labels := columns_of(value) or index_of(value)) is not None:
            found.append(Names(setting, tuple(labels), True))
    return tuple(found)


def values_in(setting: Any) -> Any:
    """The values of a setting, without labels and with a sparse matrix made dense."""
    if hasattr(setting, "toarray"):
        return setting.toarray()
    if isinstance(setting, Mapping):
        return list(setting.values())
    return setting if columns_of(setting) is None and index_of(setting) is None else np.asarray(setting)


def positions(names: Names, wanted: Columns | None, owner: str = "X's columns") -> np.ndarray | None:
    """The index in ``names.labels`` of each wanted label, or None if the setting is to be matched by position."""
    labels = names.labels
    if names.ordered and (wanted is None or wanted == labels):
        return None
    wanted = tuple(range(len(labels))) if wanted is None else wanted
    if (order := _permutation(labels, wanted)) is not None:
        return order
    # Integer labels cannot be compared with text labels, so match by position.
    if names.ordered and (_are_positions(labels) or _are_numbers(labels) != _are_numbers(wanted)):
        return None
    raise ValueError(
        f"{names.setting} {_difference(labels, wanted)}, but must name {owner}, which are {_listed(wanted)}. Give a "
        "value for each by name, or an array in their order."
        + ' In a pipeline, set_output(transform="pandas") keeps the names.'
        * _are_positions(wanted)
    )


def following_columns(model: R, columns: Columns | None) -> R:
    """A model, or a part of one, with its named settings in the order of X's columns."""

    def is_named(part: object) -> bool:
        return isinstance(part, PerColumn) and bool(part.names)

    if not any(map(is_named, jax.tree.leaves(model, is_leaf=is_named))):
        return model
    return jax.tree.map(lambda part: part.following(columns) if is_named(part) else part, model, is_leaf=is_named)


def in_fitted_order(fitted: Columns | None, X: MatrixLike) -> MatrixLike:
    """X with its columns in the ``fitted`` order. Columns labelled 0, 1, 2, … are matched to names by position."""
    given = columns_of(X)
    if fitted is None or given is None or fitted == given:
        return X
    if (order := _permutation(given, fitted)) is not None:
        return take_columns(X, order.tolist())
    if _are_positions(fitted) or _are_positions(given):
        return X
    raise ValueError(
        f"X {_difference(given, fitted)}: the model was fitted on {_listed(fitted)}. "
        "Select those columns, as X[list(fit.columns)] does."
    )


def in_order_of(wanted: Columns | None, value: Any) -> Any:
    """A data frame with its columns reordered, if they are exactly the ``wanted`` ones. Otherwise ``value`` itself."""
    if wanted is None or (given := columns_of(value)) is None or (order := _permutation(given, wanted)) is None:
        return value
    return take_columns(value, order.tolist())


def coefficient_table(columns: Sequence[Hashable] | None, coef: Array, intercept: Array) -> dict[str, np.ndarray]:
    """A table with the keys ``"column"`` and ``"coef"``, or ``"coef_0"``, ``"coef_1"``, … for several outputs."""
    labels = [str(label) for label in (range(len(coef)) if columns is None else columns)]
    labels.append("(intercept)" if "intercept" in labels else "intercept")
    coef = np.concatenate([np.asarray(coef), np.asarray(intercept)[None]])
    return {"column": np.array(labels)} | numbered_columns("coef", coef)


def numbered_columns(name: str, values: Array) -> dict[str, np.ndarray]:
    """For a table: a vector under this name, or the columns of a matrix as ``name_0``, ``name_1`` and so on."""
    values = np.asarray(values)
    return {name: values} if values.ndim == 1 else {f"{name}_{index}": each for index, each in enumerate(values.T)}


def largest_coefficients(columns: Sequence[Hashable] | None, coef: Array) -> str:
    """Text for a repr that lists the columns with the largest coefficients, if the columns have names."""
    if columns is None or not np.any(coef):
        return ""
    rows = np.asarray(coef).reshape(len(columns), -1)
    peaks = rows[np.arange(len(rows)), abs(rows).argmax(axis=1)]
    order = np.argsort(-abs(peaks), kind="stable")[: min(_SHOWN, np.count_nonzero(peaks))]
    return "; largest: " + ", ".join(f"{columns[index]} {peaks[index]:+.3g}" for index in order)


def _permutation(labels: Columns, wanted: Columns) -> np.ndarray | None:
    """The positions that put distinct labels in the wanted order, if they are the same labels."""
    place = {label: at for at, label in enumerate(labels)}
    same = len(place) == len(labels) == len(wanted) and place.keys() == set(wanted)
    return np.array([place[label] for label in wanted]) if same else None


def _are_positions(labels: Columns) -> bool:
    return labels == tuple(range(len(labels)))


def _are_numbers(labels: Columns) -> bool:
    return all(isinstance(label, int | np.integer) for label in labels)


def _difference(labels: Columns, wanted: Columns) -> str:
    present, known = set(labels), set(wanted)
    missing, unknown = [each for each in wanted if each not in present], [each for each in labels if each not in known]
    found = [f"lacks {_listed(missing)}"] * bool(missing) + [f"has {_listed(unknown)} besides"] * bool(unknown)
    return " and ".join(found) or "has labels that repeat, in another order"


def _listed(labels: Sequence[Hashable]) -> str:
    more = len(labels) - _SHOWN
    return ", ".join(map(repr, labels[:_SHOWN])) + f" and {more} more" * (more > 0)
