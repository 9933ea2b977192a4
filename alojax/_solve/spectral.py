"""Every strength of a quadratic problem from one eigendecomposition."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._curvature.factor import factorize
from .._precision import eps
from .._problem import Problem
from .homotopy import Stops
from .newton import cold_start


class Spectrum(NamedTuple):
    """A basis in which the Hessian at strength ``s`` is ``diag(1 + (s − anchor) · shares)``.

    It is taken relative to the Hessian at an anchor, and not to the data's alone, so it serves any quadratic penalty,
    free columns and singular designs. Its accuracy falls with the distance from the anchor.
    """

    anchor: Array
    shares: Array
    basis: Array
    images: Array
    squares: Array
    origin: Array
    z: Array
    target: Array
    error: Array


def decompose(problem: Problem) -> Spectrum:
    """The spectrum anchored at the problem's strength."""
    origin = cold_start(problem)
    z = problem.predict(origin)
    g, d = problem.derivatives(z)
    factor = factorize(problem, origin, d)
    shares, vectors = jnp.linalg.eigh(problem.form.pull_back(factor.root, origin), symmetrize_input=False)
    basis = vectors.T @ factor.root
    images = basis @ problem.design
    return Spectrum(problem.strength, shares, basis, images, images**2, origin, z, -images @ g, factor.error)


def evaluate(spectrum: Spectrum, strengths: Array) -> Stops:
    """The solution at each strength."""
    change = strengths - spectrum.anchor
    gains = 1 / (1 + change[:, None] * spectrum.shares)
    coordinates = gains * spectrum.target
    rounding = spectrum.error + eps() * abs(change) * spectrum.shares.max()
    return Stops(
        spectrum.origin + coordinates @ spectrum.basis,
        spectrum.z + coordinates @ spectrum.images,
        gains @ spectrum.squares,
        rounding * abs(gains).max(axis=1, initial=1),
        jnp.asarray(len(strengths)),
    )
