"""ALO, its flag, `loo(tol=0.01)` and `tune`'s choice against exact leave-one-out, for docs/accuracy.md."""

import argparse
import itertools
import warnings
from typing import NamedTuple

import jax
import numpy as np
import studies

import alojax as aj

FINE, EVERY = 33, 4
"""Exact risks are computed at so many strengths, and the estimators at one in so many."""


class Outcome(NamedTuple):
    """For each strength: the relative errors of ALO and of `tol=0.01`, and the flag. And what `tune` loses."""

    plain: np.ndarray
    repaired: np.ndarray
    flagged: np.ndarray
    regret: float
    misreport: float


def exact_risks(study):
    """Over the range of an automatic path, and a decade beyond it."""
    top, bottom = np.asarray(aj.path(study.model(), **study.given, strengths=2, uncertainty=False).strengths)
    strengths = np.geomspace(0.99 * top, bottom / 10, FINE)
    return strengths, np.array([exact_risk(study, study.model(strength)) for strength in strengths])


def exact_risk(study, model):
    return float(aj.loo(model, **study.given, uncertainty=False).value)


def measure(study, strengths, exact):
    def error(risk, truth):
        return np.nan_to_num(abs(float(risk.value) / truth - 1), nan=np.inf)

    found = []
    for strength, truth in zip(strengths[1::EVERY], exact[1::EVERY], strict=True):
        if np.isfinite(truth):
            given = {"model": study.model(strength), **study.given, "uncertainty": False}
            plain = aj.alo(**given)
            found.append((error(plain, truth), error(aj.loo(**given, tol=0.01), truth), not plain.reliable))
    tuned = aj.tune(study.model(), **study.given, uncertainty=False)
    truth = exact_risk(study, tuned.model) if np.isfinite(tuned.risk.value) else np.inf
    return Outcome(*np.reshape(found, (-1, 3)).T, truth / np.nanmin(exact) - 1, error(tuned.risk, truth))


def report(name, outcomes):
    plain, repaired, flagged, regret, misreport = (np.hstack(column) for column in zip(*outcomes, strict=True))
    cells = [f"{flagged[rows].sum():.0f} of {rows.sum()}" for rows in (plain > 0.1, plain < 0.02)]
    cells += [f"{np.sum(repaired <= 0.01)} of {len(repaired)}", f"{repaired.max():.1%}"]
    cells += [f"{np.sum(regret <= 0.05)} of {len(regret)}", f"{np.sum(misreport <= 0.01)} of {len(regret)}"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the synthetic data")
    everything = itertools.chain(studies.synthetic(parser.parse_args().seed), studies.real())
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", UserWarning)

    print(
        "| data | flagged, of errors above 10% | flagged, of errors below 2% | `tol=0.01` within 1% | its worst error "
        "| choice within 5% | its risk within 1% |\n" + "|---" * 7 + "|"
    )
    found = []
    for name, alike in itertools.groupby(everything, lambda study: study.data):
        own = [(study, measure(study, *exact_risks(study))) for study in alike]
        report(name, [outcome for _, outcome in own])
        found += own
    for name, unseen in (("**used to calibrate**", False), ("**kept out**", True)):
        report(name, [outcome for study, outcome in found if study.unseen == unseen])


if __name__ == "__main__":
    main()
