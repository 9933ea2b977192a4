"""Every strength of a quadratic problem from one eigendecomposition."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._curvature.factor import factorize
from .._precision import eps
from .._problem import Problem
from .newton import cold_start
from .stops import COARSE_ERROR, Stops, tolerated_error


class Spectrum(NamedTuple):
    """A basis in which the Hessian at strength ``s`` is ``diag(1 + (s − anchor) · shares)``.

    It is taken relative to the Hessian at an anchor, and not to the data's alone, so it serves any quadratic penalty,
    free columns and singular designs. Its accuracy falls with the distance from the anchor.
    """

    anchor: Array
    shares: Array
    basis: Array
    squares: Array
    origin: Array
    target: Array
    error: Array


def decompose(problem: Problem, coarse: bool) -> Spectrum:
    """The spectrum anchored at the problem's strength. If ``coarse``, leverages alone are kept in float32."""
    origin = cold_start(problem)
    g, d = problem.derivatives(problem.predict(origin))
    factor = factorize(problem, origin, d)
    shares, vectors = jnp.linalg.eigh(problem.form.pull_back(factor.root, origin), symmetrize_input=False)
    basis = vectors.T @ factor.root
    design = problem.design.astype(jnp.float32) if coarse else problem.design
    squares = (basis.astype(design.dtype) @ design) ** 2
    return Spectrum(problem.strength, shares, basis, squares, origin, basis @ -(problem.design @ g), factor.error)


def root_at(spectrum: Spectrum, strength: Array) -> Array:
    """The inverse square root of the Hessian."""
    return spectrum.basis * jax.lax.rsqrt(1 + (strength - spectrum.anchor) * spectrum.shares)[:, None]


def evaluate(problem: Problem, spectrum: Spectrum, strengths: Array) -> Stops:
    """The solution at each strength."""
    change = strengths - spectrum.anchor
    gains = 1 / (1 + change[:, None] * spectrum.shares)
    theta = spectrum.origin + (gains * spectrum.target) @ spectrum.basis
    z = problem.predict(theta)
    q = (gains.astype(spectrum.squares.dtype) @ spectrum.squares).astype(z.dtype)

    rounding = (spectrum.error + eps() * abs(change) * spectrum.shares.max()) * abs(gains).max(axis=1, initial=1)
    error = rounding / tolerated_error()
    if q.dtype != spectrum.squares.dtype:
        # A product loses the square root of the condition number that the factor's error reflects.
        error = jnp.maximum(error, jnp.finfo(spectrum.squares.dtype).eps * jnp.sqrt(rounding / eps()) / COARSE_ERROR)
    return Stops(theta, z, *jax.vmap(problem.derivatives)(z), q, error)
