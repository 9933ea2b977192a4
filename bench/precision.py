"""Compare risks in float32 with those in float64 on real data, as a device without float64 computes them.

Prints a Markdown table, and exits with 1 on a miss. Takes .npz files, or folders of them, with arrays ``X``, ``y`` and
perhaps ``offset``. Each is tried as it is and standardized, with ridge and lasso penalties, at strengths that span the
range that a search covers. A miss is a float32 risk that is more than 0.1% off and yet ``reliable``.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import alojax as aj
from alojax import losses, penalties

TOLERANCE, STRENGTHS = 1e-3, 13


def loss_for(y):
    if set(np.unique(y)) == {0, 1}:
        return losses.Logistic()
    return losses.Poisson() if y.min() == 0 and (y == y.round()).all() else losses.Squared()


def one_by_one(estimator):
    def risks(model, strengths, *data, **given):
        models = (aj.Model(model.loss, type(model.penalty)(strength)) for strength in strengths)
        return np.array(
            [
                (risk.value, risk.reliable)
                for risk in (estimator(each, *data, uncertainty=False, **given) for each in models)
            ]
        ).T

    return risks


def by_path(model, strengths, *data, **given):
    found = aj.path(model, *data, strengths=strengths, tol=None, uncertainty=False, **given)
    return np.array([found.risks, found.reliable])


def by_grid(model, strengths, *data, **given):
    found = aj.grid(aj.product(model, strength=strengths), *data, **given)
    return np.array([found.risks, found.reliable])


CALLS = {"path": by_path, "grid": by_grid, "alo": one_by_one(aj.alo), "kfold": one_by_one(aj.kfold)}


def compare(model, X, y, offset, calls):
    """For each call and strength: a name, the relative difference, and whether float32 and float64 are flagged."""
    with jax.enable_x64(True):
        automatic = aj.path(model, X, y, offset=offset, strengths=STRENGTHS, tol=None, uncertainty=False)
        # At the very first of a lasso's strengths a column ties, and ALO jumps there.
        strengths = 0.99 * np.asarray(automatic.strengths)
        exact = {
            call: CALLS["path" if call != "kfold" else call](model, strengths, X, y, offset=offset) for call in calls
        }
    as_on_a_tpu = mock.patch("alojax._backend.choice.has_float64", lambda device: False)
    with jax.enable_x64(False), mock.patch.dict(os.environ, ALOJAX_STRATEGY="batched"), as_on_a_tpu:
        for call in calls:
            risks, reliable = CALLS[call](model, strengths, X, y, offset=offset)
            for row in zip(strengths, abs(risks / exact[call][0] - 1), reliable == 0, exact[call][1] == 0, strict=True):
                yield f"{call} at {row[0]:.4g}", *row[1:]


def report(file, calls):
    """Print a data set's rows, and return its misses."""
    stored, misses = np.load(file), []
    X, y, offset = stored["X"], stored["y"].astype(float), stored.get("offset")
    for penalty in (penalties.Ridge(), penalties.Lasso()):
        model, rows = aj.Model(loss_for(y), penalty), []
        for form, columns in (("raw", X), ("standardized", (X - X.mean(0)) / X.std(0))):
            rows += [(f"{form}, {name}", *rest) for name, *rest in compare(model, columns, y, offset, calls)]
        names, differences, flagged, anyway = map(np.array, zip(*rows, strict=True))
        missed, title = (
            ~flagged & ~(differences < TOLERANCE),
            f"{file.stem} {len(X)}×{X.shape[1]} | {type(penalty).__name__}",
        )
        counts = (np.count_nonzero(mask) for mask in (~flagged & ~missed, flagged & anyway, flagged & ~anyway, missed))
        print(f"| {title} | {' | '.join(map(str, counts))} | {differences[~flagged].max(initial=0):.0e} |", flush=True)
        misses += [f"{title}, {name}: {off:.1e}" for name, off in zip(names[missed], differences[missed], strict=True)]
    jax.clear_caches()
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=["path", "alo"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| data | penalty | within 0.1% | flagged in both | flagged in float32 alone | missed | worst unflagged |")
    print("|---" * 7 + "|")
    files = [file for given in options.data for file in (sorted(given.glob("*.npz")) if given.is_dir() else [given])]
    sys.exit("\n".join(miss for file in files for miss in report(file, options.calls)) or 0)


if __name__ == "__main__":
    main()
