"""The solutions of a quadratic problem at every strength, from one eigendecomposition."""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, greatest, greatest_of_each, xp
from ..._backend.lapack import eigh
from ..._backend.precision import eps
from ..._linalg.design import Design
from ..._linalg.factor import Factor, exact_factor
from ..hessian import factorize
from ..local_model import PathSolutions
from ..newton import cold_start
from ..options import FLOAT32_ERROR, GENERAL, tolerated_error
from ..problem import Problem


class Spectrum(NamedTuple):
    """A basis in which the Hessian at strength ``s`` is ``diag(1 + (s − anchor) · shares)``.

    The penalty's Hessian is diagonalized relative to the whole Hessian at the strength ``anchor``. That allows any
    quadratic penalty, unpenalized columns and singular designs. Accuracy falls with the distance from the anchor.
    """

    anchor: Array
    shares: Array
    basis: Array
    squares: Design
    origin: Array
    target: Array
    error: Array
    float32: bool


def decompose(problem: Problem, float32: bool) -> Spectrum:
    """The spectrum anchored at the problem's strength. If ``float32``, the leverages are computed in float32."""
    return with_images(problem, float32)[0]


def with_images(problem: Problem, float32: bool) -> tuple[Spectrum, Design]:
    """The spectrum, and the design in its basis."""
    origin = cold_start(problem)
    d = problem.terms(problem.predict(origin)).d
    factor = factorize(problem, origin, d, GENERAL)
    shares, vectors = eigh(problem.form.hessian_in(origin, factor.basis()))
    basis = vectors.T @ factor.basis()
    design, directions = (problem.design.in_float32(), basis.astype(np.float32)) if float32 else (problem.design, basis)
    images = design.in_basis(directions)
    spectrum = Spectrum(problem.strength, shares, basis, images.squared(), origin, origin, factor.error, float32)
    return for_labels(spectrum, problem), images


def for_labels(spectrum: Spectrum, problem: Problem) -> Spectrum:
    """The spectrum of a problem that differs from the original only in its labels and offsets."""
    origin = cold_start(problem)
    target = spectrum.basis @ -problem.transposed_times(problem.slopes(problem.predict(origin)))
    return spectrum._replace(origin=origin, target=target)


def factor_at(spectrum: Spectrum, strength: Array) -> Factor:
    return exact_factor(spectrum.basis * ((1 + (strength - spectrum.anchor) * spectrum.shares) ** -0.5)[:, None])


def gains_of(spectrum: Spectrum, strengths: Array) -> Array:
    """For each strength, the *gains*: the diagonal of the inverse Hessian in the basis."""
    return 1 / (1 + (strengths - spectrum.anchor)[:, None] * spectrum.shares)


def gains_at(spectrum: Spectrum, strengths: Array) -> tuple[Array, Array, Array, Array]:
    """`gains_of` the strengths, and then ``q``, ``error`` and ``reach`` as in `PathSolutions`."""
    change, gains = strengths - spectrum.anchor, gains_of(spectrum, strengths)
    q = spectrum.squares.times(gains)

    largest = greatest_of_each(xp.abs(gains), 1)
    rounding = (spectrum.error + eps() * xp.abs(change) * greatest(spectrum.shares)) * largest
    error = rounding / tolerated_error()
    if not spectrum.float32:
        return gains, q, error, _reach(spectrum, strengths, gains, q, largest[:, None])
    # The error of a float32 product grows with the square root of the condition number, `rounding / eps`.
    error = xp.maximum(error, np.finfo(np.float32).eps * xp.sqrt(rounding / eps()) / FLOAT32_ERROR)
    return gains, q, error, xp.ones_like(error)[:, None]


def _reach(spectrum: Spectrum, strengths: Array, gains: Array, q: Array, largest: Array) -> Array:
    """`PathSolutions.reach`. A row's error depends only on the gains of the directions that it and the labels span.

    The ``largest`` gain is often far above those. With one-hot columns it belongs to a direction in which no row lies.
    """
    fitted_share = xp.abs(1 - strengths[:, None] * spectrum.shares * gains)
    by_labels = greatest_of_each(xp.abs(gains) * fitted_share, 1)[:, None] / largest
    by_rows = spectrum.squares.times(gains * (gains / largest)) / xp.where(q > 0, q, 1)
    return xp.minimum(xp.sqrt(xp.maximum(by_rows, 1 / largest) * by_labels), 1)


def evaluate(problem: Problem, spectrum: Spectrum, strengths: Array) -> PathSolutions:
    """The solution at each strength."""
    gains, q, error, reach = gains_at(spectrum, strengths)
    theta = spectrum.origin + (gains * spectrum.target) @ spectrum.basis
    z = problem.predict(theta)
    return PathSolutions(theta, z, *problem.terms(z)[1:], q, error, reach)
