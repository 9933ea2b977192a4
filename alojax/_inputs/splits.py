"""Conversion of the arguments ``groups``, ``folds`` and ``test`` to `Sets`, with errors that name the cause."""

import heapq
import numbers
from collections.abc import Iterable, Sequence, Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from .._backend.arrays import Array, put, xp
from .._backend.compilation import compiled
from .._backend.random import as_key, permutation, random_bits
from .._data.frames import is_missing
from .._data.status import InsufficientData
from .._data.types import ArrayLike, Key, MatrixLike, Numbers
from .neighbors import Neighbors, in_local_order, neighborhoods
from .sets import Sets, from_labels, single_rows

_BLOCKS = 10
"""The blocks of time in a standard error. Fewer would make it noisier, and more would be more correlated."""


class Split(NamedTuple):
    """Sets, with the noun and the names by which messages refer to them."""

    sets: Sets
    noun: str
    names: np.ndarray

    def describe(self, index: int) -> str:
        return f"{self.noun} {self.names.tolist()[index]!r}" if self.sets.count > 1 else "the test set"


def by_row_or_group(groups: Split | None, rows: int) -> Split:
    """The split that leaves out one group at a time or, without groups, one row."""
    return groups or Split(single_rows(rows), "row", np.arange(rows))


def as_groups(groups: ArrayLike | Neighbors | None, rows: int) -> Split | None:
    """One set per distinct label, or per neighborhood."""
    if isinstance(groups, Neighbors):
        sets, owners = neighborhoods(groups, rows)
        return Split(sets, "the neighborhood of row", owners) if sets.overlap > 1 else None
    return None if groups is None else _by_label("groups", "group", groups, rows)


def as_folds(folds: Any, y: Array, weights: Array, groups: Split | None, key: Key, classes: bool) -> Split:
    """Folds from a count, labels or a list of splits. A count is stratified by y if it holds classes."""
    rows = len(y)
    if folds is None or isinstance(folds, type):
        raise ValueError(f"folds is {folds!r}, and must be a count, a label per row, or a splitter such as KFold(5).")
    if isinstance(folds, numbers.Number | str) or getattr(folds, "shape", None) == ():
        return _by_count(folds, y, weights, groups, key, classes)
    listed = isinstance(folds, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in folds
    )
    return _keeping_groups(_by_pairs(folds, rows) if listed else _by_label("folds", "fold", folds, rows), groups)


def is_splitter(folds: object) -> bool:
    """Whether ``folds`` has the interface of a scikit-learn splitter."""
    return hasattr(folds, "split") and not isinstance(folds, str | type)


def listed_folds(folds: Any, X: MatrixLike, y: Any, groups: Any) -> Any:
    """``folds``, with a splitter or an iterator expanded to a list. A splitter gets X, y and the groups unconverted."""
    if is_splitter(folds):
        groups = None if isinstance(groups, Neighbors) else groups
        y, groups = (np.ravel(each) if np.shape(each)[1:] == (1,) else each for each in (_unless_traced(y), groups))
        return list(folds.split(X, y, groups))
    return list(folds) if isinstance(folds, Iterable) and not isinstance(folds, Sized) else folds


def _unless_traced(value: Any) -> Any:
    return None if isinstance(value, Tracer) else value


def as_test_set(test: Numbers, y: Array, weights: Array, groups: Split | None, key: Key, classes: bool) -> Split:
    """One set, from a mask or a share. A share is stratified as folds are."""
    rows, given = len(y), concrete("test", test)
    if given.ndim:
        if given.dtype != bool or given.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"test is an array of {given.dtype} with shape {given.shape}, and must be a share or a boolean mask "
                f"of the {rows} rows. For row numbers, pass np.isin(np.arange({rows}), numbers)."
            )
        if given.all() or not given.any():
            raise ValueError(f"test marks {given.sum()} of {rows} rows. Leave some rows to train on, and some to test.")
        mask = given.ravel()
        return _keeping_groups(_named(np.where(mask, 0, -1), in_time_order=_precedes(~mask, mask)), groups)
    if given.dtype.kind != "f" or not 0 < given < 1:
        raise ValueError(f"test is {test!r}, and must be a share between 0 and 1 or a boolean mask of the rows.")
    if groups is not None and groups.sets.overlap:
        places = np.argsort(in_local_order(groups.sets))
        return _keeping_groups(_named(np.where(places >= min((1 - given) * rows, rows - 1), 0, -1)), groups)
    if groups is not None:
        order, sizes = _shuffled_groups(groups, key)
        count = int(np.argmin(abs(np.cumsum(sizes[order])[:-1] - given * rows))) + 1
        return _named(np.where(np.isin(groups.sets.labels, order[:count]), 0, -1))
    if rows < 2:
        raise ValueError("X has 1 row, which cannot be split. Give at least 2.")
    size = int(np.clip(np.ceil(round(float(given) * rows, 6)), 1, rows - 1))
    return Split(_stratified_test_set(as_key(key), y, weights, size, classes), "fold", np.arange(1))


def require_rows(split: Split, y: Array, weights: Array, frequency: bool, classes: bool) -> None:
    """Raise if no test row has weight, or if a fit would have no weighted row, or none of one of the ``classes``."""
    if any(isinstance(array, Tracer) for array in (y, weights, split.sets.labels)):
        return
    sets, y, weights = split.sets, np.asarray(y), np.asarray(weights)
    if not weights[np.asarray(sets.labels) < sets.count].any():
        raise InsufficientData("Every test row has the weight 0. Test on rows that have weight.")

    def leaving(rows: np.ndarray) -> np.ndarray:
        """How many of the marked rows each set's fit lacks entirely."""
        staying = rows & (weights > 1) if frequency and sets.single else np.zeros_like(rows)
        gone = np.bincount(np.asarray(sets.labels), rows & ~staying, sets.count + 1)[:-1]
        if sets.overlap:
            gone = np.concatenate([np.append(rows, False)[bucket].sum(axis=1) for bucket in sets.members])
        return gone + (0 if sets.unused is None else np.count_nonzero(np.asarray(sets.unused) & rows, axis=1))

    weighted = weights > 0
    present, sizes = np.unique(y[weighted] if classes else (), return_counts=True)
    rare = present[sizes <= leaving(weighted).max()]  # no set could hold all of a larger class
    needs = [("every row of positive weight", weighted)]
    needs += [(f"every row of class {label:g}", weighted & (y == label)) for label in rare]
    for what, rows in needs:
        if ((gone := leaving(rows)) == rows.sum()).any():
            if rows.sum() == 1:
                remedy = "There is only one, and two are needed. Collect more, or merge or drop it."
            else:
                remedy = "Spread those rows over several folds, or collect more of them."
            raise InsufficientData(
                f"The fit without {split.describe(int(np.argmax(gone)))} would lack {what}. {remedy}"
            )


def concrete(name: str, value: object) -> np.ndarray:
    """``value`` as a NumPy array. Raises if it is traced."""
    if isinstance(value, Tracer):
        raise ValueError(f"{name} fixes array shapes, so it cannot be traced. Close over it instead of passing it in.")
    return np.asarray(value)


def _by_label(name: str, noun: str, given: ArrayLike, rows: int) -> Split:
    labels = concrete(name, given)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {labels.shape}, but X has {rows} rows. Give one label per row.")
    if missing := [row for row, label in enumerate(np.asarray(given, object).ravel()) if is_missing(label)]:
        raise ValueError(f"{name} has a missing label at row {missing[0]}. Give every row a {noun}, or drop the row.")
    names, codes = _numbered(labels.ravel())
    if len(names) < 2:
        raise ValueError(f"{name} puts all rows in one {noun}, which leaves none to train on. Give at least two.")
    sets, order = from_labels(codes)
    return Split(sets, noun, names[order])


def _numbered(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.unique(labels, return_inverse=True)``, also for objects of mixed types, which NumPy cannot sort."""
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    names = sorted(set(labels), key=lambda name: (0, name) if isinstance(name, numbers.Real) else (1, str(name)))
    place = {name: at for at, name in enumerate(names)}
    return np.fromiter(names, object, len(names)), np.array([place[label] for label in labels])


def _named(labels: np.ndarray, unused: np.ndarray | None = None, in_time_order: bool = False) -> Split:
    sets, order = from_labels(labels, unused)
    blocks = min(_BLOCKS, int((labels >= 0).sum())) if in_time_order else 0
    return Split(sets.replace(blocks=blocks), "fold", order)


def _precedes(train: np.ndarray, test: np.ndarray) -> bool:
    """Whether every training row comes before the first test row."""
    return not train[np.argmax(test) :].any()


def _by_pairs(pairs: Sequence[Sequence[ArrayLike]], rows: int) -> Split:
    """Folds from pairs (training rows, test rows), as a scikit-learn splitter gives them."""
    labels, skipped, in_time_order = np.full(rows, -1), {}, True
    for fold, pair in enumerate(pairs):
        train, test = np.zeros((2, rows), bool)
        for mask, index in zip((train, test), map(np.asarray, pair), strict=True):
            index = np.flatnonzero(index) if index.dtype == bool and index.shape == (rows,) else index
            mask[:] = np.isin(np.arange(rows), index)
            if index.ndim != 1 or mask.sum() != len(index):
                raise ValueError(
                    f"Fold {fold} must be a pair (training rows, test rows), each of distinct numbers from 0 to "
                    f"{rows - 1}. To repeat rows, as a bootstrap does, give holdout their counts as weights."
                )
        if not test.any() or (train & test).any():
            raise ValueError(f"Fold {fold} has no test rows, or trains on some of them. Give it rows of its own.")
        if (again := test & (labels >= 0)).any():
            raise ValueError(
                f"Row {np.argmax(again)} is tested by both fold {labels[np.argmax(again)]} and fold {fold}, but a risk "
                "has one prediction per row. Call kfold once per repeat, or holdout once per split, and average."
            )
        labels[test] = fold
        in_time_order &= _precedes(train, test)
        if not (train | test).all():
            skipped[fold] = ~(train | test)
    if not len(pairs):
        raise ValueError("folds holds no splits. Give a count, a label per row or a splitter.")
    unused = np.array([skipped.get(fold, np.zeros(rows, bool)) for fold in range(len(pairs))]) if skipped else None
    return _named(labels, unused, in_time_order)


def _by_count(folds: object, y: Array, weights: Array, groups: Split | None, key: Key, classes: bool) -> Split:
    """That many random folds, which keep groups whole or, without groups, are stratified."""
    most, what = (len(y), "rows") if groups is None else (groups.sets.count, "groups")
    given = concrete("folds", folds)
    if given.dtype.kind not in "iu" or not 2 <= given <= most:
        raise ValueError(
            f"folds is {folds!r}, and as a count must be a whole number from 2 to the number of {what}, {most}. "
            "To leave out one at a time, call loo."
        )
    count = int(given)
    if groups is None:
        return Split(_stratified_folds(as_key(key), y, weights, count, classes), "fold", np.arange(count))
    if groups.sets.overlap:
        return _keeping_groups(_named(np.argsort(in_local_order(groups.sets)) * count // most), groups)
    # Largest first, each group joins the fold that has fewest rows.
    order, sizes = _shuffled_groups(groups, key)
    loads, fold_of = [(0, fold) for fold in range(count)], np.zeros(most, int)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        load, fold = loads[0]
        fold_of[group] = fold
        heapq.heapreplace(loads, (load + int(sizes[group]), fold))
    return _named(fold_of[np.asarray(groups.sets.labels)])


def _keeping_groups(split: Split, groups: Split | None) -> Split:
    """Raise if a group spans two folds. For neighborhoods, drop the test rows' neighbors from each training set."""
    if groups is not None and groups.sets.overlap:
        own = np.asarray(split.sets.labels) == np.arange(split.sets.count)[:, None]
        near = np.zeros((len(own), own.shape[1] + 1), bool)
        for bucket in groups.sets.members:
            folds, places = np.nonzero(own[:, bucket[:, 0]])
            near[folds[:, None], bucket[places]] = True
        unused = near[:, :-1] & ~own
        unused |= False if split.sets.unused is None else split.sets.unused
        return split._replace(sets=split.sets.replace(unused=unused))
    if groups is not None:
        pairs = np.unique(np.column_stack([groups.sets.labels, split.sets.labels]), axis=0)
        if len(pairs) > groups.sets.count:
            raise ValueError(
                f"The rows of {groups.describe(int(np.argmax(np.bincount(pairs[:, 0]))))} are not held out together. "
                "Give a count or a share, or a splitter that takes groups, such as GroupKFold."
            )
    return split


def _shuffled_groups(groups: Split, key: Key) -> tuple[np.ndarray, np.ndarray]:
    with jax.ensure_compile_time_eval():
        order = permutation(as_key(key), groups.sets.count)
    return concrete("With groups, key", order), np.bincount(np.asarray(groups.sets.labels))


@compiled
def shuffled(key: Array, y: Array, weights: Array, classes: bool) -> Array:
    """A random order of the rows in which every prefix has the classes in proportion. Rows of weight 0 come last."""
    order = _shuffled_by_stratum(key, y, weights, classes)
    strata = _strata(y, weights, classes)[order]
    start, end = (xp.searchsorted(strata, strata, side=side) for side in ("left", "right"))
    return order[xp.argsort(xp.where(strata < xp.inf, (xp.arange(len(y)) - start) / (end - start), 1), stable=True)]


def _strata(y: Array, weights: Array, classes: bool) -> Array:
    """Each row's stratum for sampling: its class or event indicator, 0 if y has neither, and infinity at weight 0.

    A y of only 0 and 1 counts as classes. Two columns count as (time, event) unless the first is only 0 and 1. More
    columns are not stratified.
    """
    if y.ndim == 2:
        y = y[:, 1] * ((y[:, 0] != 0) & (y[:, 0] != 1)).any() if y.shape[1] == 2 else xp.zeros(len(y))
    return xp.where(weights > 0, xp.where(classes | ((y == 0) | (y == 1)).all(), y, 0), xp.inf)


def _shuffled_by_stratum(key: Array, y: Array, weights: Array, classes: bool) -> Array:
    """The rows in random order within each class, and those of no weight last."""
    draws = random_bits(key, len(y))
    return xp.lexsort((draws, _strata(y, weights, classes))).astype(xp.int32)


@compiled
def _stratified_folds(key: Array, y: Array, weights: Array, count: int, classes: bool) -> Sets:
    order, rows = _shuffled_by_stratum(key, y, weights, classes), len(y)
    labels = put(xp.zeros(rows, np.int32), order, np.arange(rows, dtype=np.int32) % count)
    members = xp.pad(order, (0, -rows % count), constant_values=rows).reshape(-1, count).T
    return Sets(labels, (members[:, np.random.default_rng(0).permutation(members.shape[1])],), count)


@compiled
def _stratified_test_set(key: Array, y: Array, weights: Array, size: int, classes: bool) -> Sets:
    members = _shuffled_by_stratum(key, y, weights, classes)[((np.arange(size) + 0.5) * len(y) / size).astype(int)]
    return Sets(put(xp.ones(len(y), np.int32), members, 0), (members[None],), 1, complete=False)
