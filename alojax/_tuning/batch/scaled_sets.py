"""Many targets of standardized least squares, whose rows leave in a few sets that each change the columns' scales.

Each set's refit has a spectrum of its own, which serves all targets and strengths. With U as in `smoother`, W the
weights that remain and γ the gains, the set's rows S have the held-out predictions ``U[:, S]ᵀ(γ ⊙ U·W·y)``.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, overwrite
from ..._backend.compilation import fetch, placed, program, shared_out
from ..._backend.control import in_chunks
from ..._backend.memory import padded_batch
from ..._backend.precision import as_floats
from ..._inputs.sets import Sets
from ..._linalg.design import DenseDesign
from ..._risk.batch_alo import ROUGH, Scoring, SolvedMembers, scores_of
from ..._risk.scoring import Rows
from ..._solvers.prepared import prepare
from ..._solvers.smooth.spectral import Spectrum, gains_at
from .chunk import CheckedFits
from .held_rows import ByRow, Distinct
from .least_squares import LeastSquares, Targets
from .problems import CommonData
from .smoother import spectrum_at


class SetSpectrum(NamedTuple):
    """That of the fit without one set. ``weighted`` is ``U·W``, and ``images`` is U at the set's padded ``rows``."""

    spectrum: Spectrum
    weighted: Array
    images: Array
    rows: Array


def set_spectra(shared: CommonData, sets: Sets, anchor: float) -> list[SetSpectrum]:
    """They are most accurate at the strength ``anchor``."""
    weights, labels, found = np.asarray(shared.data.weights), np.asarray(sets.labels), []
    most = np.bincount(labels)[: sets.count].max()
    for index in np.unique(labels[labels < sets.count]).tolist():
        own = weights * ~np.asarray(sets.absent(index))
        own = own * (weights.sum() / own.sum() if sets.rescale else 1)  # Larger weights are a smaller strength.
        prepared = prepare(shared.model, shared.data._replace(weights=own), shared.options)
        spectrum, images = spectrum_at(prepared.problem, anchor)
        if prepared.space is not None and not prepared.space.accurate:
            spectrum = spectrum._replace(error=as_floats(np.inf))
        found.append(_for_set(spectrum, images, *placed((own, np.resize(np.flatnonzero(labels == index), most)))))
    return found


class ScaledSets(LeastSquares):
    """The held-out predictions come from the sets' ``spectra``. The other arguments are those of `LeastSquares`."""

    def __init__(self, spectra: list[SetSpectrum], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._spectra, self._products = spectra, [_products(self._targets, each) for each in spectra]

    def scores_at(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return in_chunks(lambda part: self._solve(index[part], strengths[part]).scores, len(index), self.size)

    def by_row(self, result: CheckedFits) -> ByRow:
        block, distinct = super().by_row(result)
        held_out, count = fetch(self._smoother.common.layout.held_out), len(result.solved.places)
        return ByRow(block, distinct | {"refitted": Distinct(held_out[None], np.zeros(count, int))})

    def _solve(self, index: np.ndarray, strengths: np.ndarray) -> SolvedMembers:
        solved, count = super()._solve(index, strengths), len(index)
        which, strengths = shared_out((padded_batch(index, self.size), padded_batch(strengths, self.size)))
        predictions, worst = solved.rows.predictions, np.zeros(count)
        for each, products in zip(self._spectra, self._products, strict=True):
            predictions, error = _refitted(each, products, self._targets, which, strengths, predictions)
            worst = np.maximum(worst, fetch(error)[:count])
        rows, usable = solved.rows._replace(predictions=predictions), solved.usable & (worst < ROUGH)
        scores = fetch(_scores(self.scoring, self._targets, which, self._smoother.common.layout.tested, rows))[:count]
        scores = np.where(usable[:, None], scores, np.nan)
        return solved._replace(rows=rows, scores=scores, usable=usable, accurate=solved.accurate & (worst < 1))


@program
def _for_set(spectrum: Spectrum, images: Array, weights: Array, rows: Array) -> SetSpectrum:
    """No coefficients or leverages are needed, so the spectrum keeps neither its basis nor more than one row."""
    own = images[:, rows]
    reduced = spectrum._replace(basis=spectrum.basis[:, :0].copy(), squares=DenseDesign(own[:, :1] ** 2))
    return SetSpectrum(reduced, images * weights, own, rows)


@program
def _products(targets: Targets, of_set: SetSpectrum) -> Array:
    return targets.labels @ of_set.weighted.T


@program
def _refitted(
    of_set: SetSpectrum, products: Array, targets: Targets, which: Array, strengths: Array, predictions: Array
) -> tuple[Array, Array]:
    """The predictions with one set's in place, and the `gains_at` each strength's error."""
    gains, _, error, _ = gains_at(of_set.spectrum, strengths)
    places = (which[:, None], of_set.rows)
    own = (gains * products[which]) @ of_set.images - targets.labels[places] + targets.y[places]
    return overwrite(predictions, (slice(None), of_set.rows), own), error


@program
def _scores(scoring: Scoring, targets: Targets, which: Array, tested: Array, rows: Rows) -> Array:
    return scores_of(scoring, targets.y[which], tested, rows, rows.predictions)
