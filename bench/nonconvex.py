"""Print the figures of docs/nonconvex.md.

speed: a tuned MCP beside skglm with 10 folds. Each tool runs in a fresh process on one thread, and is timed by its CPU
seconds, without imports. skglm goes down 50 strengths with warm starts, to 5% of the largest on wide data and 0.5% on
tall data, and then follows that path on all rows. Real data are split anew for each seed, with a third to test on.

honesty: the risks that are reported, beside refits from scratch by `fit`, in units of the variance of y.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings

import numpy as np
import real_data

FOLDS, STRENGTHS, GAMMA = 10, 50, 3.0
SIMULATED = {"wide": (200, 400, 8), "large": (1000, 2000, 20), "tall": (20000, 100, 20), "noise": (100, 300, 0)}
"""Rows, columns, and how many of those matter."""
CASES = ["wide", "large", "tall", "wide, logistic", "houses"]


def draw(case, seed):
    """X, y, and how many rows to tune on. Simulated columns have a variance of 1 and a correlation of 0.2."""
    name, _, is_binary = case.partition(", ")
    if name not in SIMULATED:
        X, y = real_data.load(name, seed=seed)
        return X, y, 2 * len(y) // 3
    (rows, columns, active), rng = SIMULATED[name], np.random.default_rng(seed)
    rows *= 2 if is_binary else 1
    X = 0.8**0.5 * rng.normal(size=(rows + 4000, columns)) + 0.2**0.5 * rng.normal(size=(rows + 4000, 1))
    z = X[:, :active] @ np.resize([1, -0.6, 0.4, -0.8], active)
    return X, 1.0 * (z + rng.logistic(size=len(z)) > 0) if is_binary else z + rng.normal(size=len(z)), rows


def risk_of(y, z, is_binary):
    return np.mean(np.logaddexp(0, z) - y * z if is_binary else (y - z) ** 2)


def our_model(is_binary, strength=1.0, gamma=GAMMA):
    import alojax as aj

    return aj.Model(aj.losses.Logistic() if is_binary else aj.losses.Squared(), aj.penalties.Mcp(strength, gamma))


def by_alojax(is_binary):
    import jax

    import alojax as aj

    jax.config.update("jax_enable_x64", True)

    def tuned(X, y):
        fit = aj.tune(our_model(is_binary), X, y).fit
        return np.append(fit.coef, fit.intercept)

    return tuned


def by_skglm(is_binary):
    from skglm.datafits import Logistic, Quadratic
    from skglm.penalties import MCPenalty
    from skglm.solvers import AndersonCD
    from sklearn.model_selection import KFold

    def path(X, y, alphas):
        X, y = np.asfortranarray(X), 2 * y - 1 if is_binary else y
        solver, loss, penalty = AndersonCD(), Logistic() if is_binary else Quadratic(), MCPenalty(1.0, GAMMA)
        found, theta = [], np.zeros(X.shape[1] + 1)
        for penalty.alpha in alphas:
            theta = solver.solve(X, y, loss, penalty, theta.copy(), X @ theta[:-1] + theta[-1])[0]
            found.append(theta)
        return np.array(found).T

    def tuned(X, y):
        least = 0.05 if X.shape[1] >= len(X) else 0.005
        alphas = abs(X.T @ (y - y.mean())).max() / len(y) * np.geomspace(1, least, STRENGTHS)
        risks = np.zeros(STRENGTHS)
        for train, test in KFold(FOLDS, shuffle=True, random_state=0).split(X):
            thetas = path(X[train], y[train], alphas)
            risks += [risk_of(y[test], X[test] @ theta[:-1] + theta[-1], is_binary) for theta in thetas.T]
        return path(X, y, alphas[: np.nanargmin(risks) + 1])[:, -1]

    return tuned


TOOLS = {"alojax": by_alojax, "skglm": by_skglm}


def work(tool, case, seeds):
    """Print the seconds and the risk on fresh rows for each seed."""
    tuned, found = TOOLS[tool](is_binary := "logistic" in case), []
    for seed in range(seeds):
        (X, y, rows), start = draw(case, seed), time.process_time()
        theta = tuned(X[:rows], y[:rows])
        found.append([time.process_time() - start, risk_of(y[rows:], X[rows:] @ theta[:-1] + theta[-1], is_binary)])
    print(json.dumps(found))


def speed(cases, seeds, tools):
    one_thread = os.environ | dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")
    print("| data | tool | first call, s | later calls, s | risk on fresh rows |\n|---|---|---|---|---|")
    for case in cases:
        X, _, rows = draw(case, 0)
        for tool in tools:
            command = [sys.executable, __file__, "work", "--tools", tool, "--cases", case, "--seeds", str(seeds)]
            output = subprocess.run(command, env=one_thread, check=True, stdout=subprocess.PIPE).stdout
            seconds, risks = np.array(json.loads(output)).T
            label = f"{case}, {rows}×{X.shape[1]}" * (tool == tools[0])
            later = np.median(seconds[1:]) if seeds > 1 else np.nan
            print(f"| {label} | {tool} | {seconds[0]:.2f} | {later:.2f} | {risks.mean():.4g} |", flush=True)


def from_scratch(strength, X, y):
    """Leave-one-out by `fit`. Without a row, this gamma gives the same penalty as the full data's."""
    import alojax as aj

    model = our_model(False, strength, GAMMA * (len(y) - 1) / len(y))
    fits = (aj.fit(model, np.delete(X, row, 0), np.delete(y, row)) for row in range(len(y)))
    return np.mean((y - [fit.predict(X[[row]])[0] for row, fit in enumerate(fits)]) ** 2)


def honesty(seeds):
    import jax

    import alojax as aj

    jax.config.update("jax_enable_x64", True)
    print("| data | strength | `alo` | `reliable` | checked | from scratch |\n|---|---|---|---|---|---|")
    for case in ("noise", "salaries"):
        found = []
        for seed in range(seeds):
            X, y, rows = draw(case, seed)
            X, y = X[:rows], y[:rows] / y[:rows].std()
            tuned = aj.tune(our_model(False), X, y)
            best = float(tuned.model.penalty.strength)
            for strength in (best, best / 2):
                step = aj.alo(model := our_model(False, strength), X, y)
                checked = tuned.risk if strength == best else aj.loo(model, X, y, tol=0.01)
                found.append([step.value, step.reliable, checked.value, from_scratch(strength, X, y)])
        means = np.nanmean(np.array(found, float).reshape(seeds, 2, -1), axis=0)
        for label, (step, reliable, *risks) in zip(("tuned", "half of that"), means, strict=True):
            cells = [f"{case}, {rows}×{X.shape[1]}" * (label == "tuned"), label, f"{step:.3f}", f"{reliable:.0%}"]
            print("|", " | ".join(cells + [f"{risk:.3f}" for risk in risks]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["speed", "honesty", "work"])
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--tools", nargs="+", default=list(TOOLS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.table == "speed":
        speed(arguments.cases, arguments.seeds, arguments.tools)
    elif arguments.table == "honesty":
        honesty(arguments.seeds)
    else:
        work(arguments.tools[0], arguments.cases[0], arguments.seeds)


if __name__ == "__main__":
    main()
