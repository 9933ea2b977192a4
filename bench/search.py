"""Searching many hyperparameters: a gradient's cost, `tune` beside Optuna and himalaya, sparse penalties, optimism.

The part ``peers`` needs ``pip install optuna himalaya``.
"""

import argparse
import time
import warnings
from functools import partial

import jax
import numpy as np
from cases import Case, Population
from sklearn import linear_model, model_selection
from threadpoolctl import threadpool_limits

import alojax as aj
from alojax import losses, penalties

SEEDS = 3


def timed(call, *args):
    start = time.perf_counter()
    found = jax.block_until_ready(call(*args))
    return found, time.perf_counter() - start


def risk(model, X, y):
    return aj.alo(model, X, y, uncertainty=False).value


def gradients():
    print(
        "| data | hyperparameters | risk, s | risk and gradient, in risks | working memory, in risks |\n"
        + "|---" * 5
        + "|"
    )
    for rows, columns, counts in ((2000, 200, (1, 20, 200)), (4000, 1000, (1000,)), (300, 10_000, (1, 10_000))):
        data = Population(Case(rows, columns, 50, True, False, 0, 0, 0), 0)
        for count in counts:
            penalty = penalties.Ridge(columns / 4, groups=np.arange(columns) % count)
            arguments = jax.device_put((aj.Model(losses.Logistic(), penalty), data.X, data.y))
            calls = [jax.jit(call).lower(*arguments).compile() for call in (risk, jax.value_and_grad(risk))]
            alone, both = np.median([[timed(call, *arguments)[1] for call in calls] for _ in range(7)], axis=0)
            memory = np.divide(*(call.memory_analysis().temp_size_in_bytes for call in calls[::-1]))
            print(f"| {rows}×{columns} | {count} | {alone:.3f} | {both / alone:.2f} | {memory:.1f} |", flush=True)


def banded(groups, binary, seed):
    """The scale of each group's coefficients is drawn log-uniformly over two decades."""
    data, labels = Population(Case(2000, 200, 200, binary, False, 0, 0, 0), seed), np.arange(200) * groups // 200
    data.plant(data.coef * data.rng.permutation(np.logspace(-2, 0, groups))[labels])
    return data, labels


def ours(X, y, labels, binary, over=lambda model: model.penalty.factors):
    model = aj.Model(losses.Logistic() if binary else losses.Squared(), penalties.Ridge(groups=labels))
    fit = aj.tune(model, X, y, over=over).fit
    return np.asarray(fit.coef), np.asarray(fit.intercept)


def by_optuna(X, y, labels, binary):
    import optuna

    def scales(strengths):
        return np.array(list(strengths))[labels] ** -0.5

    def objective(trial):
        scaled = X * scales(trial.suggest_float(str(group), 0.1, 1e5, log=True) for group in range(labels.max() + 1))
        return -model_selection.cross_val_score(estimator, scaled, y, cv=5, scoring="neg_log_loss").mean()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    estimator, study = (
        linear_model.LogisticRegression(),
        optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)),
    )
    with threadpool_limits(1):
        study.optimize(objective, n_trials=200)
    best = scales(study.best_params.values())
    return estimator.fit(X * best, y).coef_ * best, estimator.intercept_


def by_himalaya(X, y, labels, binary):
    from himalaya.ridge import GroupRidgeCV

    options = {"n_iter": 100, "alphas": np.logspace(-2, 4, 13), "progress_bar": False}
    estimator = GroupRidgeCV(labels, solver_params=options, fit_intercept=True, cv=5, random_state=0)
    with threadpool_limits(1):
        return estimator.fit(X, y).coef_, estimator.intercept_


def peers():
    print("| loss | groups | tool | seconds | over alojax | first call, s | risk on fresh rows |\n" + "|---" * 7 + "|")
    for binary, peer in ((True, by_optuna), (False, by_himalaya)):
        for groups in (2, 20, 200):
            data, labels = banded(groups, binary, 0)
            first = timed(ours, data.X, data.y, labels, binary)[1]
            tools = {"alojax": ours, "alojax, one strength": partial(ours, over=None), peer.__name__[3:]: peer}
            found = np.zeros((SEEDS, len(tools), 2))
            for seed, (slot, tool) in ((seed, each) for seed in range(SEEDS) for each in enumerate(tools.values())):
                data, labels = banded(groups, binary, seed + 1)
                model, seconds = timed(tool, data.X, data.y, labels, binary)
                found[seed, slot] = seconds, data.fresh_risk(*model)
            times, risks = np.median(found[..., 0], axis=0), found[..., 1].mean(axis=0)
            for name, seconds, fresh in zip(tools, times, risks, strict=True):
                setting = f"{'logistic' if binary else 'squared'} | {groups}" if name == "alojax" else " | "
                ratio = f" | {first:.1f}" if name == "alojax" else f"{seconds / times[0]:.3g}× | "
                print(f"| {setting} | {name} | {seconds:.3g} | {ratio} | {fresh:.4f} |", flush=True)


def sparse():
    """Each tuned model's true risk over that of the same model at its best single strength."""
    searches = {
        "elastic net: strength and mix": (penalties.ElasticNet(), lambda m: (m.penalty.strength, m.penalty.l1_ratio)),
        "lasso: 4 groups": (penalties.Lasso(groups=np.arange(100) // 25), lambda model: model.penalty.factors),
        "lasso: 20 groups": (penalties.Lasso(groups=np.arange(100) // 5), lambda model: model.penalty.factors),
        "lasso: 100 columns": (penalties.Lasso(), lambda model: model.penalty.factors),
    }
    signals, replicates = (5, 25, 100), 10
    print(f"| tuned | {' | '.join(f'{count} nonzero' for count in signals)} |\n" + "|---" * 4 + "|")
    for name, (penalty, over) in searches.items():
        ratios = np.zeros((len(signals), replicates))
        for slot, seed in np.ndindex(ratios.shape):
            rng, model = np.random.default_rng(seed), aj.Model(losses.Squared(), penalty)
            X, truth = rng.normal(size=(200, 100)), rng.normal(size=100) * (np.arange(100) < signals[slot])
            truth *= 1.5 / np.linalg.norm(truth)
            y = X @ truth + rng.normal(size=200)
            fits = (aj.tune(model, X, y, over=each, uncertainty=False).fit for each in (over, None))
            ratios[slot, seed] = np.divide(*(1 + np.sum((fit.coef - truth) ** 2) + fit.intercept**2 for fit in fits))
        cells = (f"{row.mean():.3f} ± {row.std(ddof=1) / replicates**0.5:.3f}" for row in ratios)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def optimism():
    """A tuned risk, with and without its correction, beside `nested` and the risk on fresh rows."""
    squared, logistic, replicates = losses.Squared(), losses.Logistic(), 20
    settings = [(squared, 150, 60, groups) for groups in (4, 12, 60)]
    settings += [(logistic, 300, 60, 30), (squared, 60, 200, 200)]
    print("| loss | data | penalties | tuned | with `optimism` | `nested`, 5 folds | fresh rows |\n" + "|---" * 7 + "|")
    for loss, rows, columns, groups in settings:
        model, found = aj.Model(loss, penalties.Ridge(groups=np.arange(columns) * groups // columns)), []
        for seed in range(replicates):
            rng = np.random.default_rng(seed)
            truth = rng.normal(size=columns) * np.repeat([2.4, 1.2, 0.4, 0], columns // 4) / columns**0.5
            X = rng.normal(size=(rows + 20_000, columns))
            y = (
                X @ truth + rng.normal(size=len(X))
                if loss is squared
                else 1.0 * (2 * X @ truth > rng.logistic(size=len(X)))
            )
            search = {"X": X[:rows], "y": y[:rows], "over": lambda model: model.penalty.factors, "steps": 50}
            best, honest = aj.tune(model, **search), aj.nested(model, **search, folds=5, uncertainty=False)
            fresh = loss.metric_scale * loss(y[rows:], best.fit.predict(X[rows:])).mean()
            found.append([best.risk.value, best.risk.value + best.optimism, honest.value, fresh])
        cells = (f"{each.mean():.2f} ± {each.std(ddof=1) / replicates**0.5:.2f}" for each in np.array(found).T)
        print(f"| {type(loss).__name__.lower()} | {rows}×{columns} | {groups} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gradients, peers, sparse, optimism)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    parts[parser.parse_args().part]()
