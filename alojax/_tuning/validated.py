"""One step for many hyperparameters under an ℓ1 penalty, as long as rows that played no part in it bear out.

ALO cannot see that the penalty of each column was itself fitted, and descent on it ends at hard thresholding, which
predicts worse than the lasso. So the slope is taken anew without each fold, and the folds choose the step's length.
"""

import numpy as np

from .._backend.compilation import compiled
from .._backend.progress import progress
from .._data.types import ArrayLike
from .._inputs.neighbors import Neighbors
from .._inputs.splits import Split, as_folds, as_groups
from .._risk.scoring import Scorer
from .objective import Objective
from .space import REACH

_FOLDS, _LENGTHS, _RESCALING = 10, (0.5, 1.0, 2.0, 4.0), 0.2


def validated_step(objective: Objective, start: np.ndarray, groups: ArrayLike | Neighbors | None) -> np.ndarray:
    """The position after the step, which is ``start`` unless the folds gain more than a standard error by it."""
    data, space = objective.data, objective.space
    split, scaling = as_groups(groups, len(data.y)), space.scaling()
    count = min(_FOLDS, len(data.y) if split is None else split.sets.count)
    sets = as_folds(count, data.y, data.weights, split, 0, False).sets
    labels, absent = np.asarray(sets.labels), np.asarray(sets.absent(np.arange(count)))
    folds = [objective.with_weights(data.weights * ~own) for own in absent]

    whole = objective.at(start)
    evaluations = [each.at(start, whole.solution) for each in folds]
    slopes = np.nan_to_num([each.slope for each in (whole, *evaluations)]) * (1 - space.mask("penalty.strength"))
    if not slopes[0].any():
        return start
    headings = np.clip(-slopes / abs(slopes[0]).max(), -1, 1)

    def held_out(length: float, scale: float) -> np.ndarray:
        bar.update(count)
        positions = (start + length * headings[1:] + scale * scaling).astype(start.dtype)
        z = np.array(
            [
                fold.predictions(position, near.solution)
                for fold, position, near in zip(folds, positions, evaluations, strict=True)
            ]
        )
        return np.asarray(_values(objective.estimator.scorer(), z[labels, np.arange(len(labels))]))

    with progress("tune", unit="fits") as bar:
        first = held_out(0, 0)
        best, scale = (first, 0.0, 0.0), 0.0
        for length in _LENGTHS:
            # With some columns freed, the others are best held back harder.
            values = held_out(length, scale)
            for stride in (_RESCALING, -_RESCALING) if scaling.any() else ():
                while abs(scale) < REACH and (trial := held_out(length, scale + stride)).sum() < values.sum():
                    values, scale = trial, scale + stride
            if not values.sum() < best[0].sum() + _error(values - first, split):
                break
            best = min(best, (values, length, scale), key=lambda found: found[0].sum())
    values, length, scale = best
    borne_out = (first - values).sum() > _error(values - first, split)
    return (start + borne_out * (length * headings[0] + scale * scaling)).astype(start.dtype)


def _error(differences: np.ndarray, split: Split | None) -> float:
    terms = differences if split is None else np.asarray(split.sets.sum_absent(differences * split.sets.shares()))
    return float(terms.std() * len(terms) ** 0.5)


_values = compiled(Scorer.values)
