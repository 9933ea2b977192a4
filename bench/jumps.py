"""Descent on a lasso's strength, with and without ``jumps``, beside `tune`, for docs/gradients.md."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.preprocessing import PolynomialFeatures, scale

import alojax as aj
from alojax import losses, penalties

SEEDS, STEPS, ROWS = range(100, 110), 50, 200
STARTS = (1 / 8, 4)
"""In units of the tuned strength."""


def simulated(binary):
    def draw(rng):
        X = rng.standard_t(6, (ROWS + 5000, 100))
        z = X[:, :8].sum(axis=1)
        return X, 1.0 * (z > rng.logistic(size=len(z))) if binary else z + 2 * rng.normal(size=len(z))

    return draw


def shuffled(load, degree):
    X, y = load(return_X_y=True)
    X = scale(PolynomialFeatures(degree, include_bias=False).fit_transform(scale(X)))
    return lambda rng: (X[order := rng.permutation(len(y))], 1.0 * y[order])


CASES = {
    "squared, simulated, 100 columns": (losses.Squared(), simulated(binary=False)),
    "logistic, simulated, 100 columns": (losses.Logistic(), simulated(binary=True)),
    "squared, diabetes with products, 65 columns": (losses.Squared(), shuffled(load_diabetes, 2)),
    "logistic, breast cancer, 30 columns": (losses.Logistic(), shuffled(load_breast_cancer, 1)),
}


def lasso(loss, log_strength):
    return aj.Model(loss, penalties.Lasso(jnp.exp(log_strength)))


@jax.jit(static_argnames="jumps")
def slope(position, loss, X, y, jumps):
    return jax.grad(lambda at: aj.alo(lasso(loss, at), X, y, jumps=jumps, uncertainty=False).value)(position)


def descend(position, loss, X, y, jumps):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.2, STEPS))
    state = optimizer.init(position)
    for _ in range(STEPS):
        update, state = optimizer.update(slope(position, loss, X, y, jumps), state)
        position += jnp.nan_to_num(update)
    return position


def ratios(loss, X, y, jumps):
    """From each start: the strength at the end and its loss on fresh rows, over those of `tune`."""

    def fresh_loss(model):
        return jax.vmap(loss)(y[ROWS:], aj.fit(model, X[:ROWS], y[:ROWS]).predict(X[ROWS:])).mean()

    tuned = aj.tune(lasso(loss, 0.0), X[:ROWS], y[:ROWS], uncertainty=False).model
    best = jnp.log(tuned.penalty.strength)
    ends = [descend(best + np.log(start), loss, X[:ROWS], y[:ROWS], jumps) for start in STARTS]
    return [(np.exp(end - best), fresh_loss(lasso(loss, end)) / fresh_loss(tuned)) for end in ends]


def main():
    jax.config.update("jax_enable_x64", True)
    print("| data | with jumps: strength | fresh loss | without: strength | fresh loss |\n" + "|---" * 5 + "|")
    for name, (loss, draw) in CASES.items():
        cells = []
        for jumps in (True, False):
            found = np.concatenate([ratios(loss, *draw(np.random.default_rng(seed)), jumps) for seed in SEEDS])
            (strength, fresh), worst = np.median(found, axis=0), found[:, 1].max()
            cells += [f"{strength:.2g}", f"{fresh:.3f}, at most {worst:.2f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
