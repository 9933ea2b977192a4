"""The cost of a gradient of the risk, beside a twin that is written by hand in JAX for that model alone.

A twin has no checks, and its Newton method takes a fixed number of full steps. Both sides are compiled, and the
script fails unless their risks and gradients agree.
"""

import argparse
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import alojax as aj
from alojax import kernels, losses, penalties

NEWTON_STEPS, REPEATS = 7, 7
"""So many steps bring each twin to the solution."""


def squared(y, z):
    return (y - z) ** 2 / 2


def logistic(y, z):
    return jax.nn.softplus(z) - y * z


def poisson(y, z):
    return jnp.exp(z) - y * z + jax.scipy.special.xlogy(y, y) - y


def multinomial(y, z):
    return jax.nn.logsumexp(z) - z @ jax.nn.one_hot(y, len(z))


def derivatives(loss, y, z):
    return jax.vmap(jax.grad(loss, 1))(y, z), jax.vmap(jax.hessian(loss, 1))(y, z)


def with_ones(X):
    return jnp.c_[X, jnp.ones(len(X))]


def converged(step, start):
    """Newton's method. Only its last step is differentiated, which gives the implicit derivative."""
    return step(jax.lax.stop_gradient(jax.lax.fori_loop(0, NEWTON_STEPS - 1, lambda _, x: step(x), start)))


def ridge_twin(diagonal, X, y):
    A = with_ones(X)
    S = A @ jnp.linalg.inv(A.T @ A + jnp.diag(jnp.append(diagonal, 0)))
    return jnp.mean(((y - S @ (A.T @ y)).T / (1 - jnp.sum(S * A, axis=1))) ** 2) * (y.size / len(y))


def glm_twin(loss, diagonal, X, y):
    A, diagonal = with_ones(X), jnp.append(diagonal, 0)

    def step(coef):
        g, d = derivatives(loss, y, A @ coef)
        hessian = jax.lax.stop_gradient((A.T * d) @ A + jnp.diag(diagonal))
        return coef - jnp.linalg.solve(hessian, A.T @ g + diagonal * coef)

    z = A @ converged(step, jnp.zeros(A.shape[1]))
    g, d = derivatives(loss, y, z)
    q = jnp.sum(A @ jnp.linalg.inv((A.T * d) @ A + jnp.diag(diagonal)) * A, axis=1)
    return jnp.mean(loss(y, z + q * g / (1 - d * q)))


def multinomial_twin(diagonal, X, y, classes=4):
    A, diagonal = with_ones(X), jnp.append(diagonal, 1e-9)
    size = A.shape[1] * classes

    def hessian(d):
        return jnp.einsum("ia,ikl,ib->akbl", A, d, A).reshape(size, size) + jnp.diag(jnp.repeat(diagonal, classes))

    def step(coef):
        g, d = derivatives(multinomial, y, A @ coef)
        gradient = (A.T @ g + diagonal[:, None] * coef).ravel()
        return coef - jnp.linalg.solve(jax.lax.stop_gradient(hessian(d)), gradient).reshape(coef.shape)

    z = A @ converged(step, jnp.zeros((A.shape[1], classes)))
    g, d = derivatives(multinomial, y, z)
    q = jnp.einsum("ia,akbl,ib->ikl", A, jnp.linalg.inv(hessian(d)).reshape(2 * (A.shape[1], classes)), A)
    return jnp.mean(
        jax.vmap(multinomial)(y, z + (q @ jnp.linalg.solve(jnp.eye(classes) - d @ q, g[..., None]))[..., 0])
    )


def bordered(matrix, column):
    """With the intercept's column, and the row that makes the dual coefficients sum to 0."""
    return jnp.block([[matrix, column[:, None]], [jnp.ones((1, len(matrix))), jnp.zeros((1, 1))]])


def dual_ridge_twin(K, y):
    inverse = jnp.linalg.inv(bordered(K + jnp.eye(len(K)), jnp.ones(len(K))))[:-1, :-1]
    return jnp.mean((inverse @ y / jnp.diag(inverse)) ** 2)


def dual_glm_twin(loss, K, y):
    A = with_ones(K)

    def jacobian(d):
        return bordered(d[:, None] * K + jnp.eye(len(K)), d)

    def step(coef):
        g, d = derivatives(loss, y, A @ coef)
        return coef - jnp.linalg.solve(jax.lax.stop_gradient(jacobian(d)), jnp.append(g + coef[:-1], coef[:-1].sum()))

    z = A @ converged(step, jnp.zeros(A.shape[1]))
    g, d = derivatives(loss, y, z)
    slack = jnp.diag(jnp.linalg.inv(jacobian(d)))[:-1]
    return jnp.mean(loss(y, z + (1 / slack - 1) * g / d))


def rbf(values, X):
    """The last value is the strength, and the others are lengths."""
    scaled = X / values[:-1]
    norms = jnp.sum(scaled**2, axis=1)
    return jnp.exp(scaled @ scaled.T - norms / 2 - norms[:, None] / 2) / values[-1]


def cases():
    """A name, the data's shape and kind, the hyperparameters, the model with them, and its twin."""

    def linear(loss):
        return lambda values: aj.Model(loss, penalties.Ridge(1.0, values))

    def kernel(loss):
        return lambda values: aj.Model(loss, penalties.Ridge(values[-1]), kernel=kernels.Rbf(values[:-1]))

    def of_wide(twin):
        return lambda values, X, y: twin((X / values) @ X.T, y)

    def of_kernel(twin):
        return lambda values, X, y: twin(rbf(values, X), y)

    square, logit, tall, flat, few = losses.Squared(), losses.Logistic(), (2000, 200), (300, 3000), (600, 8)
    factors, many, lengths = np.full(200, 50.0), np.full(3000, 500.0), np.append(np.full(8, 3.0), 0.3)
    dual_logistic = partial(dual_glm_twin, logistic)
    return [
        ("ridge", tall, "amounts", factors, linear(square), ridge_twin),
        ("ridge, 10 targets", tall, "targets", factors, linear(square), ridge_twin),
        ("logistic", tall, "binary", factors, linear(logit), partial(glm_twin, logistic)),
        ("Poisson", tall, "counts", factors, linear(losses.Poisson()), partial(glm_twin, poisson)),
        (
            "multinomial, 4 classes",
            (1000, 50),
            "classes",
            factors[:50],
            linear(losses.Multinomial(4)),
            multinomial_twin,
        ),
        ("wide ridge", flat, "amounts", many, linear(square), of_wide(dual_ridge_twin)),
        ("wide logistic", flat, "binary", many, linear(logit), of_wide(dual_logistic)),
        ("kernel ridge", few, "amounts", lengths, kernel(square), of_kernel(dual_ridge_twin)),
        ("kernel logistic", few, "binary", lengths, kernel(logit), of_kernel(dual_logistic)),
    ]


def draw(shape, kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    z = X @ rng.normal(size=(shape[1], 10)) / shape[1] ** 0.5
    noisy = z + rng.normal(size=z.shape)
    kinds = {
        "amounts": noisy[:, 0],
        "targets": noisy,
        "binary": noisy[:, 0] > 0,
        "classes": noisy[:, :4].argmax(axis=1),
    }
    return X, 1.0 * kinds.get(kind, rng.poisson(np.exp(z[:, 0] / 2)))


def seconds(call, *arguments, clock=time.perf_counter):
    start = clock()
    jax.block_until_ready(call(*arguments))
    return clock() - start


def twins(only, clock):
    print("| model | data | alojax, ms | by hand, ms | ratio | compiling, s |\n" + "|---" * 6 + "|")
    for name, shape, kind, values, model, twin in cases():
        if only and not any(word in name for word in only):
            continue

        def ours(logs, X, y, model=model):
            return aj.alo(model(jnp.exp(logs)), X, y).value

        def theirs(logs, X, y, twin=twin):
            return twin(jnp.exp(logs), X, y)

        arguments = jax.device_put((np.log(values), *draw(shape, kind)))
        steps = [jax.jit(jax.value_and_grad(risk)) for risk in (ours, theirs)]
        first = seconds(steps[0], *arguments, clock=clock)
        (risk, slope), (other, expected) = (step(*arguments) for step in steps)
        np.testing.assert_allclose(slope / risk, expected / other, rtol=1e-4, atol=1e-8)
        times = [[seconds(step, *arguments, clock=clock) for step in steps] for _ in range(REPEATS)]
        own, by_hand = 1e3 * np.median(times, axis=0)
        data = "×".join(map(str, shape))
        print(f"| {name} | {data} | {own:.0f} | {by_hand:.0f} | {own / by_hand:.2f} | {first:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words in the names of the models to time")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, on a machine that is busy")
    given = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    twins(given.only, time.process_time if given.cpu else time.perf_counter)
