"""The columns of `Risk.table`, and the checks of whether predictions can be read as means of y."""

import numpy as np

from ..._backend.arrays import Array
from ..._data.names import numbered_columns
from ..._model.links import Inferred, Labels, Link, LogHazard, Logit, Margin
from ..._model.loss import Loss


def require_means(link: Link | None) -> Link:
    """Return the link, or raise if predictions on its scale cannot be converted to means."""
    if link is None:
        raise ValueError("This risk does not know its loss, as none that alojax 0.2 stored does. Estimate it again.")
    if isinstance(link, Labels):
        raise ValueError(
            "This risk holds a classifier's labels, and no probabilities. Estimate it again with metrics.log_loss."
        )
    return link


def has_mean(link: Link | None) -> bool:
    """Whether predictions on this scale give the mean of y."""
    if isinstance(link, Inferred):
        return link.scale is not None
    return not isinstance(link, Margin | LogHazard | Labels | None)


def are_class_probabilities(y: Array, means: Array) -> bool:
    """Whether ``y`` holds classes, and each row of the ``means`` is NaN or a distribution over them."""
    if y.ndim != 1 or means.ndim != 2 or not np.isin(y, np.arange(means.shape[1])).all():
        return False
    return not (np.any(means < 0) or np.any(np.abs(means.sum(axis=1) - 1) > 1e-4))


def reads_label(column: str) -> bool:
    """Whether this column of `Risk.table` depends on the row's own label."""
    return not column.startswith(("row", "mean", "prediction", "class", "leverage"))


def row_table(
    link: Link | None, loss: Loss | None, y: np.ndarray, z: np.ndarray, means: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The columns of `Risk.table` that hold the labels and their linear predictions ``z``."""
    rows, missing = np.arange(len(y)), np.isnan(z.reshape(len(z), -1)).any(axis=1)
    labels = numbered_columns("y", y)
    if loss is not None and loss.label_columns is not None:
        labels = dict(zip(loss.label_columns.layout_of(y).names, labels.values(), strict=True))
    predicted = numbered_columns("prediction", z) if means is None else numbered_columns("mean", means)

    if means is not None and are_class_probabilities(y, means):
        likeliest, predicted = means.argmax(axis=1), {"probability": means[rows, y.astype(int)]}
    elif isinstance(link, Logit | Margin) and y.ndim == z.ndim == 1:
        likeliest = z > 0
    elif isinstance(link, Labels):
        likeliest, predicted = z, {}
    else:
        return {"row": rows} | labels | predicted
    classes = np.where(missing, np.nan, likeliest) if missing.any() else likeliest.astype(int)
    return {"row": rows, "y": y.astype(int), "class": classes} | predicted
