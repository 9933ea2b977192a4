"""Time `tune_each` beside scikit-learn and himalaya, with peak memory. Patterns on the command line pick cases.

Each tool runs in a fresh process, so ours is a first call. A peer gets the faster of one BLAS thread and all. One that
loops is timed on 20 problems spread over the batch, and scaled up. Risks are on fresh rows, for those 20 problems.
Memory is how far the process's peak rises above what it held with the data loaded.
"""

import argparse
import functools
import json
import re
import resource
import subprocess
import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
import real_data
from sklearn import linear_model
from threadpoolctl import threadpool_limits

SAMPLED, FRESH_ROWS, RUNS = 20, 2000, 10
ALPHAS = np.logspace(0, 6, 25)


class Case(NamedTuple):
    """Real columns come from ``source``. Responses are always simulated, with signals from weak to strong.

    A ``tenfold`` case is also run with ten times the problems, and each peer's threads as they were best before.
    """

    kind: str
    rows: int
    columns: int
    problems: int
    source: str | None = None
    bands: int = 0
    tenfold: bool = False


CASES = {
    "ridge": Case("ridge", 1000, 200, 2000, tenfold=True),
    "ridge by runs": Case("runs", 1000, 200, 2000, tenfold=True),
    "two bands by runs": Case("bands", 400, 120, 300, bands=2, tenfold=True),
    "ten bands by runs": Case("bands", 500, 100, 300, bands=10),
    "lasso": Case("lasso", 400, 200, 200),
    "ridge logistic": Case("logistic", 1000, 50, 200),
    "five bands, logistic": Case("logistic", 400, 30, 200, bands=5),
    "ridge, houses": Case("ridge", 2000, 265, 2000, "houses"),
    "ridge logistic, caravans": Case("logistic", 1000, 85, 200, "caravans"),
}
PEERS = {"ridge": ["RidgeCV", "himalaya"], "lasso": ["LassoCV"], "logistic": ["LogisticRegressionCV"]}
PEERS |= {"runs": ["himalaya"], "bands": ["himalaya"]}


def in_parts(count, parts):
    """A label for each of so many rows or columns, in consecutive parts."""
    return np.arange(count) * parts // count


def draw(case, seed=0):
    """X and Y, and fresh rows with the responses of the sampled problems."""
    rng, rows = np.random.default_rng(seed), case.rows + FRESH_ROWS
    X = rng.normal(size=(rows, case.columns)) if case.source is None else real_data.load(case.source, rows)[0]
    coef = rng.normal(size=(X.shape[1], case.problems))
    if case.kind == "lasso":
        coef *= rng.random(coef.shape).argsort(axis=0) < len(coef) // 10
    if case.bands:
        coef *= rng.lognormal(size=(case.bands, case.problems))[in_parts(len(coef), case.bands)]
    coef *= np.logspace(-0.7, 0.5, case.problems) / np.linalg.norm(coef, axis=0)

    def responses(X, coef):
        Y = X @ coef
        for y in Y:  # by rows, so as not to raise the peak
            y[:] = y > rng.logistic(size=len(y)) if case.kind == "logistic" else y + rng.normal(size=len(y))
        return Y

    X, new = X[: case.rows], X[case.rows :]
    return X, responses(X, coef), new, responses(new, coef[:, sampled(case.problems)])


def sampled(problems):
    return np.linspace(0, problems - 1, SAMPLED).astype(int)


def by_alojax(case, X, Y, in_a_loop):
    import alojax as aj

    kind = case.kind
    loss = aj.losses.Logistic() if kind == "logistic" else aj.losses.Squared()
    bands = in_parts(X.shape[1], case.bands) if case.bands else None
    model = aj.Model(loss, aj.penalties.Lasso() if kind == "lasso" else aj.penalties.Ridge(groups=bands))
    runs = in_parts(len(X), RUNS) if kind in ("runs", "bands") else None
    given = {"groups": runs, "over": "factors" if case.bands else None, "uncertainty": False}
    if in_a_loop:
        fits = [aj.tune(model, X, y, **given).fit for y in Y.T]
        return [fit.coef for fit in fits], [fit.intercept for fit in fits]
    found = aj.tune_each(model, X, Y, **given)
    return found.coefs, found.intercepts


def banded_ridge(bands, X, Y):
    """With 20 ratios of two bands, or its default of 100 random mixes of more."""
    from himalaya.ridge import GroupRidgeCV

    share = 1 / (1 + np.geomspace(1e-2, 1e2, 20))
    mixes = np.c_[share, 1 - share] if bands == 2 else 100
    options = {"n_iter": mixes, "alphas": ALPHAS, "n_alphas_batch": 5, "progress_bar": False}
    groups = in_parts(X.shape[1], bands)
    peer = GroupRidgeCV(groups, solver_params=options, fit_intercept=True, cv=RUNS, random_state=0).fit(X, Y)
    return peer.coef_.T, peer.intercept_


def tool_named(name, case):
    """A function from X and Y to coefficients and intercepts, and whether it is a loop."""
    kind = case.kind
    if name in ("alojax", "tune"):
        import jax

        import alojax  # noqa: F401

        jax.config.update("jax_enable_x64", True)
        return lambda X, Y: by_alojax(case, X, Y, name == "tune"), name == "tune"
    if name == "RidgeCV":
        peer = linear_model.RidgeCV(ALPHAS, alpha_per_target=True)
        return lambda X, Y: (peer.fit(X, Y).coef_, peer.intercept_), False
    if name == "himalaya":
        from himalaya.ridge import RidgeCV

        if kind == "bands":
            return lambda X, Y: banded_ridge(case.bands, X, Y), False
        peer = RidgeCV(
            ALPHAS, fit_intercept=True, cv=RUNS, solver_params={"n_targets_batch": 1000, "n_alphas_batch": 5}
        )
        return lambda X, Y: (peer.fit(X, Y).coef_.T, peer.intercept_), False
    logistic = linear_model.LogisticRegressionCV(cv=10, scoring="neg_log_loss")
    peer = linear_model.LassoCV(cv=10) if kind == "lasso" else logistic

    def loop(X, Y):
        fits = np.array([np.append(peer.fit(X, y).coef_, peer.intercept_) for y in Y.T])
        return fits[:, :-1], fits[:, -1]

    return loop, True


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def measure(case, name, threads):
    warnings.simplefilter("ignore")
    (X, Y, new, fresh), (tool, loops), some = draw(case), tool_named(name, case), sampled(case.problems)
    held, start = peak_megabytes(), time.perf_counter()
    with threadpool_limits(threads):
        coefs, intercepts = (np.asarray(part) for part in tool(X, Y[:, some] if loops else Y))
    seconds = (time.perf_counter() - start) * (case.problems / SAMPLED if loops else 1)
    z = new @ coefs.T + intercepts if loops else new @ coefs[some].T + intercepts[some]
    risk = np.mean(np.logaddexp(0, z) - fresh * z if case.kind == "logistic" else (fresh - z) ** 2)
    return seconds, peak_megabytes() - held, float(risk)


@functools.cache
def in_a_process(*job):
    return json.loads(subprocess.check_output([sys.executable, __file__, "--job", json.dumps(job)]))


def rows_of(case, tool):
    """For the case and perhaps its tenfold: the number of problems, and what `measure` gives."""
    if tool == "himalaya" and case.kind == "runs":  # It leaves runs out in either case.
        case = case._replace(kind="ridge")
    choices = [None] if tool in ("alojax", "tune") else [1, None]
    threads = min(choices, key=lambda threads: in_a_process(case, tool, threads))
    for times in (1, 10) if case.tenfold else (1,):
        yield case.problems * times, *in_a_process(case._replace(problems=case.problems * times), tool, threads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--tools", nargs="+", help="run only these, such as alojax")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return print(json.dumps(measure(Case(*options.job[0]), *options.job[1:])))
    print("| case | problems | tool | seconds | peak MB | fresh risk |\n" + "|---" * 6 + "|")
    for name, case in CASES.items():
        if options.words and not any(re.search(word, name) for word in options.words):
            continue
        peers = ["tune"] if case.kind == "logistic" and case.bands else PEERS[case.kind]
        for tool in ("alojax", *peers):
            if options.tools and tool not in options.tools:
                continue
            for problems, seconds, megabytes, risk in rows_of(case, tool):
                label = f"{name}, {case.rows}×{case.columns} | {problems} | {tool}"
                print(f"| {label} | {seconds:.3g} | {megabytes:.0f} | {risk:.4f} |", flush=True)


if __name__ == "__main__":
    main()
