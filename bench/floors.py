"""Each case beside its floor: the operations that it needs, over this machine's rate for a large matrix product.

With n rows, p columns and k active ones, a Gram matrix takes nk² operations, its factor and that factor's inverse
2k³/3, the leverages nk², and a pass over X 2np. A floor counts each only as often as no method of this kind can avoid.
It is far from attainable where the work is passes over X, which run at the speed of memory.
"""

import statistics
import warnings
from functools import partial

import jax
import numpy as np
from cases import CASES, Population
from costs import seconds
from refits import LASSO, SHAPES
from tools import our_model

import alojax as aj


def product_rate():
    """Float64 operations per second, by the faster of NumPy and XLA."""
    matrix = np.random.default_rng(0).normal(size=(2000, 2000))
    ways = [(np.matmul, matrix), (jax.jit(jax.numpy.matmul), jax.device_put(matrix))]
    return 2 * 2000**3 / min(seconds(call, each, each) for call, each in ways for _ in range(4))


def one_risk(n, k):
    return 2 * n * k**2 + 2 * k**3 / 3


def tuning(case, best):
    n, p, tried = case.rows, case.columns, best.history["df"]
    if case.binary:
        # A factor, leverages and three Newton steps of two passes each, at every strength.
        return sum(one_risk(n, k if case.sparse else p) + 12 * n * p for k in tried)
    if case.sparse:
        # Rank-one updates add up to one factor, and each column that enters takes a pass.
        return one_risk(n, k := np.count_nonzero(best.fit.coef)) + 2 * n * p * k
    # A Gram matrix, its eigenvectors, X in that basis, and two passes per strength.
    return 3 * n * p**2 + 4 * p**3 + 4 * n * p * len(tried)


def leaving_out(case, risk):
    """One fit with its leverages, and then every row's effect on every column's gradient."""
    n, p, k = case.rows, case.columns, np.count_nonzero(risk.fit.coef)
    return one_risk(n, k) + 4 * n * p * k


def every_size(case, curve):
    """A QR factorization of the first p rows, a rank-one update for each further one, and each size's test rows."""
    n, p = 860, case.columns
    return 4 * p**3 / 3 + 4 * (n - p) * p**2 + 2 * n * (case.rows - n) * p


def main():
    warnings.simplefilter("ignore")
    lines = [(name, case, partial(aj.tune, our_model(case)), tuning) for name, case in CASES.items()]
    exact = partial(aj.loo, aj.Model(aj.losses.Squared(), aj.penalties.Lasso(LASSO)))
    least_norm, test = aj.Model(aj.losses.Squared(), intercept=False), np.arange(1000) >= 860
    curve = partial(aj.learning_curve, least_norm, sizes=np.arange(1, 861), test=test)
    lines.append(("exact `loo`, lasso 800x400", CASES["lasso 800x400"], exact, leaving_out))
    lines.append(("every size, 860x400", SHAPES["every size, 860x400"], curve, every_size))
    rate = product_rate()
    print(f"Matrix products run at {rate / 1e9:.0f} GFLOP/s.\n")
    print("| case | GFLOP needed | floor, s | seconds | over the floor |\n" + "|---" * 5 + "|")
    for name, case, call, count in lines:
        first, *later = (Population(case, seed) for seed in range(4))
        needed = count(case, call(first.X, first.y))
        taken = statistics.median(seconds(call, data.X, data.y) for data in later)
        print(f"| {name} | {needed / 1e9:.3g} | {needed / rate:.2g} | {taken:.3g} | {taken * rate / needed:.1f}× |")


if __name__ == "__main__":
    main()
