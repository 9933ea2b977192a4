"""ALO, its self-check, `loo(tol=0.01)` and 10-fold against exact leave-one-out, along 20-point paths."""

import argparse
import itertools
import time
import warnings
from functools import partial

import jax
import numpy as np
import studies

import alojax as aj

ESTIMATORS = [aj.loo, aj.alo, partial(aj.loo, tol=0.01), aj.kfold]


def measure(study):
    """For each strength: each estimator's risk and seconds, whether ALO is flagged, and the share refitted."""
    given = {"X": study.X, "y": study.y, "offset": study.offset, "uncertainty": False}
    found = []
    for strength in aj.path(study.model(), **given, strengths=20).strengths.tolist():
        risks, seconds = [], []
        for estimator in ESTIMATORS:
            start = time.perf_counter()
            risks.append(jax.block_until_ready(estimator(study.model(strength), **given)))
            seconds.append(time.perf_counter() - start)
        found.append([*(risk.value for risk in risks), *seconds, not risks[1].reliable, risks[2].refitted.mean()])
    found = np.array(found, float)
    found = found[np.isfinite(found[:, 0])]
    errors = np.nan_to_num(abs(found[:, 1:4] / found[:, :1] - 1), nan=np.inf)
    return np.c_[errors, found[:, 4:]]


def percent(share):
    return f"{100 * share:.{1 if share < 0.1 else 0}f}" if share < 10 else ">1000"


def report(name, found):
    errors = " | ".join(f"{percent(np.median(error))}, {percent(error.max())}" for error in found[:, :3].T)
    times = " / ".join(f"{seconds * 1e3:.0f}" for seconds in np.median(found[:, [4, 5, 6, 3]], axis=0))
    print(f"| {name} | {errors} | {100 * found[:, 8].mean():.0f} | {times} |", flush=True)


def rates(name, found):
    large, small, flagged = found[:, 0] > 0.1, found[:, 0] < 0.02, found[:, 7] > 0
    shares = (f"{flagged[rows].mean():.1%} of {rows.sum()}" for rows in (large, small))
    print(f"| {name} | {' | '.join(shares)} | {np.mean(found[:, 1] <= 0.01):.1%} of {len(found)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="holds NAME.npz, with X and y, for the real data in studies.py")
    folder = parser.parse_args().folder
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", UserWarning)

    print("| data, model | ALO | `tol=0.01` | 10-fold | refitted | ms: ALO / `tol` / 10-fold / exact |")
    print("|---" * 6 + "|")
    seen, unseen = [], []
    everything = itertools.chain(studies.real(folder) if folder else (), studies.synthetic())
    for name, alike in itertools.groupby(everything, lambda study: f"{study.data}, {study.kind}"):
        found = []
        for study in alike:
            found.append(measure(study))
            (unseen if study.unseen else seen).append(found[-1])
        report(name, np.concatenate(found))
        jax.clear_caches()

    print("\n| paths | flagged, of errors above 10% | flagged, of errors below 2% | `tol=0.01` within 1% |")
    print("|---" * 4 + "|")
    rates(f"{len(seen)} used to calibrate", np.concatenate(seen))
    rates(f"{len(unseen)} kept out", np.concatenate(unseen))


if __name__ == "__main__":
    main()
