"""A model joined to its data, in the coordinates that solvers work in."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from .._backend.arrays import Array, anywhere, dot, ratio, stop_gradient, total, xp
from .._backend.choice import on_host
from .._backend.control import if_needed
from .._backend.tree import Tree, static
from .._data.domain import NONNEGATIVE, hyperparameters
from .._inputs.checks import Data
from .._inputs.prox import proxes_pass
from .._inputs.sizes import is_implicit, is_on_accelerator
from .._inputs.start import StartedModel
from .._linalg.design import DenseDesign, Design, centred
from .._linalg.device_design import device_design
from .._linalg.implicit_design import implicit_design
from .._linalg.kernel_features import KernelFeatures, kernel_features
from .._model.links import beside
from .._model.loss import Loss, LossTerms
from .._model.model import Model, loss_of, parts_of
from .._model.risk_sets import RiskSets
from ..penalties._forms import Diagonal, Form, Nonsmooth, Repeated, Structured, as_structured
from ..penalties._weakly_convex import WeaklyConvex
from .coupled.coupling import Coupled, Coupling, CouplingData, Curvature
from .coupled.partial_likelihood import PartialLikelihood
from .coupled.profile import Profile
from .standardization import standardized


class Weighting(NamedTuple):
    """What differs between refits of one problem, with a leading axis if they are a batch."""

    weights: Array
    ignored: Array
    strength: Array


class Problem(Tree):
    """``minimize Σ weights · loss(y, design·theta + offset) + strength · form(theta)``.

    With K outputs, ``offset`` and the predictions are (rows, K), and ``theta`` holds each output's coordinates in turn.
    Arguments may have a leading axis, and so may the fields of a `Weighting`.

    Attributes
    ----------
    ignored
        Rows of weight 0 whose loss is not evaluated, because it might overflow.
    intercept
        Whether the design's last column is of ones.
    interpolates
        Whether the rows are too few to determine the coordinates, so that an unpenalized fit is the one of least norm.
    coupling
        The `Coupling`, if the loss is not a sum over independent rows. ``d`` is then `Coupled`.
    """

    loss: Loss
    form: Form
    strength: Array
    design: Design
    y: Array
    weights: Array
    offset: Array
    ignored: Array
    intercept: bool = static()
    interpolates: bool = static()
    _: dataclasses.KW_ONLY
    coupling: Coupling | None = None

    @property
    def quadratic(self) -> bool:
        """Whether the Hessian of the smooth part is constant."""
        return self.loss.quadratic and self.form.quadratic

    @property
    def regular(self) -> bool:
        """Whether the loss is smooth and of one output, and the penalty is smooth or ℓ1."""
        return self.outputs is None and not self.nonsmooth

    @property
    def nonsmooth(self) -> bool:
        """Whether the loss or the penalty is used through its prox, or the penalty is `nonconvex`."""
        return self.loss.kinked or isinstance(self.form, Structured | WeaklyConvex)

    @property
    def hessian_free(self) -> bool:
        """Whether it has too many outputs to form its Hessian, so that only Hessian–vector products are used."""
        return False

    @property
    def nonconvex(self) -> bool:
        """Whether the penalty is only weakly convex, so that a refit may reach another local minimum."""
        return isinstance(self.form, WeaklyConvex)

    @property
    def shares_factor(self) -> bool:
        """Whether there are several outputs, all with the Hessian of `first_output`."""
        return self.quadratic and isinstance(self.form, Repeated)

    @property
    def couples_outputs(self) -> bool:
        """Whether there are several outputs, and one Hessian spans them all."""
        return self.outputs is not None and not self.shares_factor

    @property
    def outputs(self) -> int | None:
        """The number of predictions per row, or None if a row's prediction is a scalar."""
        return self.offset.shape[1] if self.offset.ndim == 2 else None

    @property
    def coordinates(self) -> int:
        return self.design.size * (self.outputs or 1)

    @property
    def location(self) -> Array:
        """`Loss.location` of the labels."""
        return self.loss.location(self.y)

    @property
    def sample(self) -> CouplingData:
        return CouplingData(self.loss, self.y, self.weights, self.ignored)

    @property
    def weighting(self) -> Weighting:
        return Weighting(self.weights, self.ignored, self.strength)

    def weighted(self, weighting: Weighting) -> Self:
        if weighting.weights is self.weights and weighting.strength is self.strength:
            return self
        return self.replace(**weighting._asdict())

    def reweighted(self, weights: Array, rescale: bool) -> "Problem":
        """The problem on fewer rows. With ``rescale``, the strength shrinks with their share of the weight."""
        share = weights.sum(axis=-1) / self.weights.sum() if rescale else xp.ones(weights.shape[:-1])
        fewer = self.weighted(Weighting(weights, weights == 0, self.strength * share))
        # The whole penalty shrinks, so one that depends on the total weight takes that of the remaining rows.
        return fewer.replace(form=self.form.replace(weight=None)) if rescale and self.nonconvex else fewer

    def first_output(self) -> "Problem":
        """The problem of the first output alone, under a `Repeated` form. It is used only for its Hessian."""
        assert isinstance(self.form, Repeated)
        return self.replace(form=self.form.each, y=self.y.reshape(len(self.y), -1)[:, 0], offset=self.offset[:, 0])

    def gauge_columns(self) -> Array:
        """Under a shift-invariant loss: the columns whose coefficients sum to 0 over the outputs at the optimum."""
        return isinstance(self.form, Repeated) | (np.arange(self.design.size) >= self.design.size - self.intercept)

    def on_gauge(self, theta: Array) -> Array:
        """``theta`` centred over the outputs in the `gauge_columns`, where no Newton step removes rounding errors."""
        if not self.loss.shift_invariant:
            return theta
        each = theta.reshape(*theta.shape[:-1], -1, self.design.size)
        return (each - self.gauge_columns() * each.mean(axis=-2, keepdims=True)).reshape(theta.shape)

    def shift(self, direction: Array) -> Array:
        """``X·direction``, the change in the predictions."""
        if self.outputs is None:
            return self.design.times(direction)
        return self.design.times(direction.reshape(*direction.shape[:-1], self.outputs, self.design.size)).mT

    def transposed_times(self, slopes: Array) -> Array:
        """``Xᵀv``, the transpose of `shift`."""
        if self.outputs is None:
            return self.design.transposed_times(slopes)
        return self.design.transposed_times(slopes.mT).reshape(*slopes.shape[:-2], self.coordinates)

    def curvature_times(self, d: Curvature, shift: Array) -> Array:
        """``Dv``, the change in the rows' slopes to first order."""
        if isinstance(d, Coupled):
            assert self.coupling is not None
            return self.coupling.times(d, shift)
        return (d @ shift[..., None])[..., 0] if self.has_blocks else self.by_row(d) * shift

    def gram(self, design: Design, d: Curvature) -> Array:
        """``XᵀDX`` for any design on these rows, if they have one output."""
        if isinstance(d, Coupled):
            assert self.coupling is not None
            return self.coupling.gram(design, d)
        return design.gram(d)

    @property
    def has_blocks(self) -> bool:
        """Whether a row's curvature is a K×K matrix. A quadratic loss has one number for all outputs."""
        return self.outputs is not None and not self.loss.quadratic

    def diagonals(self, d: Curvature) -> Array:
        """The diagonal of the Hessian in ``z``, without any coupling, shaped to broadcast against predictions."""
        if isinstance(d, Coupled):
            return d.diagonal
        return xp.diagonal(d, axis1=-2, axis2=-1) if self.has_blocks else self.by_row(d)

    def by_row(self, values: Array) -> Array:
        """An entry per row, shaped to broadcast against predictions."""
        return values if self.outputs is None else values[..., None]

    def inner(self, a: Array, b: Array) -> Array:
        """The inner product of two arrays that are shaped as predictions are."""
        return dot(a, b) if self.outputs is None else xp.sum(a * b, axis=(-2, -1))

    def predict(self, theta: Array) -> Array:
        return self.shift(theta) + self.offset

    def joined(self, z: Array, d: Coupled | None = None) -> Array:
        """The predictions joined to any shared parameters, as a metric takes them. ``d`` at ``z`` saves work."""
        return z if self.coupling is None else self.coupling.predictions(self.sample, z, d)

    def linear(self, joined: Array) -> Array:
        """The inverse of `joined`."""
        return joined[..., 0] if self.loss.shared_count else joined

    def padded(self, shift: Array) -> Array:
        """A change of ``z`` as one of `joined` predictions, with 0 for the shared parameters."""
        return beside(shift, xp.zeros(count)) if (count := self.loss.shared_count) else shift

    def near(self, d: Curvature) -> "Problem":
        """This problem, with any shared parameters warm-started from the point at which ``d`` was computed."""
        if self.coupling is None or not isinstance(d, Coupled):
            return self
        return self.replace(coupling=self.coupling.near(d))

    def terms(self, z: Array, curvature: bool = True) -> LossTerms:
        """Each row's weighted loss, and its derivatives ``g`` and, if the ``curvature`` is wanted, ``d``."""
        if self.coupling is not None:
            return self.coupling.terms(self.sample, z)

        def masked(array: Array, axes: int) -> Array:
            ignored = self.ignored[(..., *(None,) * axes)]
            return if_needed(ignored, lambda: xp.where(ignored, 0, array), lambda: array)

        def weighted(array: Array, axes: int) -> Array:
            return self.weights[(..., *(None,) * axes)] * masked(array, axes)

        axes = self.offset.ndim - 1
        values, g, d = self.loss.terms(self.y, masked(z, axes), self.outputs, curvature)
        return LossTerms(weighted(values, 0), weighted(g, axes), weighted(d, 2 * self.has_blocks) if curvature else g)

    def slopes(self, z: Array) -> Array:
        """``g`` alone."""
        return self.terms(z, curvature=False).g

    def objective(self, theta: Array) -> Array:
        return self.terms(self.predict(theta), False).values.sum(axis=-1) + self.strength * self.form.value(theta)

    def mean_curvature(self, d: Curvature) -> Array:
        """The loss's second derivative, per unit of weight."""
        return total((d.diagonal if isinstance(d, Coupled) else d).ravel()) / total(self.weights)

    def gradient(self, theta: Array, g: Array) -> Array:
        """The gradient of the objective's smooth part, given the rows' slopes."""
        return self.transposed_times(g) + self.strength[..., None] * self.form.gradient(theta)

    def hessian_times(self, theta: Array, d: Curvature, direction: Array) -> Array:
        """The Hessian of the objective's smooth part times ``direction``, given the rows' curvatures."""
        by_loss = self.transposed_times(self.curvature_times(d, self.shift(direction)))
        return by_loss + self.strength[..., None] * self.form.hessian_times(theta, direction)


class SoftmaxProblem(Problem):
    """For a solver that only multiplies by the Hessian: ``d`` is the weighted probabilities, and no K×K matrices.

    Its arithmetic has the rows on the last axis, since XLA would unroll a short last axis, and compile for longer.
    """

    @property
    def has_blocks(self) -> bool:
        return False

    def terms(self, z: Array, curvature: bool = True) -> LossTerms:
        values, g, _ = super().terms(z, curvature=False)
        return LossTerms(values, g, g + self.weights[..., None] * self.labels())

    def curvature_times(self, d: Any, shift: Array) -> Array:
        # Subtracting the shift of the row's own class avoids cancellation in a confident, correct row.
        d, shift = d.mT, shift.mT
        weighted = d * (shift - (shift * self.labels().T).sum(axis=-2, keepdims=True))
        return (weighted - d * ratio(weighted.sum(axis=-2), self.weights)[..., None, :]).mT

    def diagonals(self, d: Any) -> Array:
        return (d.mT - d.mT * d.mT * ratio(1, self.weights)[..., None, :]).mT

    def labels(self) -> Array:
        """(rows, classes). True at each row's own class."""
        return (xp.arange(self.offset.shape[1], dtype=np.int32)[:, None] == self.y.astype(np.int32)).T


class Coordinates(Tree):
    """The map between a problem's coordinates and the user's coefficients.

    Attributes
    ----------
    centre
        The means that were subtracted from the columns, if there is an intercept.
    valid
        Whether the input passes the checks that could not be made while it was traced.
    features
        Under a kernel, the features that replace the columns of X.
    scale
        What the columns were divided by before they were centred, if the model standardizes them.
    start
        The user's start in these coordinates, if there is one.
    """

    centre: Array | None
    valid: Array
    features: KernelFeatures | None
    scale: Array | None = None
    start: Array | None = None

    def coefficients(self, theta: Array) -> tuple[Array, Array]:
        """The coefficients and intercept. ``theta`` may have a leading axis."""
        coef, intercept = theta, xp.zeros(theta.shape[:-1], theta.dtype)
        if self.centre is not None:
            coef, intercept = theta[..., :-1], theta[..., -1] - xp.vecdot(theta[..., :-1], self.centre)
        return coef if self.scale is None else coef / self.scale, intercept


def pose(model: Model, data: Data) -> tuple[Problem, Coordinates]:
    """Join a checked model to its data. No penalty is treated as a ridge of strength 0, whose limit has least norm."""
    model, data, scale = standardized(model, data, data.weights) if model.standardize else (model, data, None)
    (X, y, weights, offset), loss = data, loss_of(model)
    X, features = (X, None) if model.kernel is None else kernel_features(model.kernel, X)
    form, strength = _form_of(model, X.shape[1], data.outputs)
    design, centre = _design_of(X, weights, model.intercept, by_columns=isinstance(form, Nonsmooth))
    problem = Problem(loss, form, strength, design, y, weights, offset, weights == 0, model.intercept, bool(features))
    problem = problem.replace(coupling=_coupling_of(loss, y)) if loss.couples_rows else problem
    coordinates = Coordinates(centre, np.array(True) if on_host() else _is_valid(model, data), features, scale)
    if isinstance(model, StartedModel):
        coordinates = coordinates.replace(start=stop_gradient(_theta_of(*model.start, coordinates, strength)))
    if isinstance(form, WeaklyConvex):
        if (start := coordinates.start) is not None:
            # Start a column of zeros, such as an excluded one, at 0, since a flat penalty would not move it there.
            start = start * xp.tile(design.lengths() > 0, data.outputs or 1)
        form = form.replace(weight=total(weights), standardized=scale is not None, start=start)
        problem = problem.replace(form=form)
    return problem, coordinates


def _theta_of(coef: Array, intercept: Array, coordinates: Coordinates, strength: Array) -> Array:
    """The inverse of `Coordinates.coefficients`, for a `StartedModel` on scaled columns."""
    coef = coef.T
    if (features := coordinates.features) is not None:
        # Kernel ridge on the start's predictions, which may come from another kernel.
        coef = coef @ features.mixing.T * ratio(features.values, features.values + strength)
    if coordinates.centre is None:
        return coef.ravel()
    return xp.concatenate([coef, (intercept + coef @ coordinates.centre)[..., None]], axis=-1).ravel()


def _coupling_of(loss: Loss, y: Array) -> Coupling:
    if loss.tie_rule is None:
        return Profile(absorbs_level=loss.intercept is False)
    return PartialLikelihood(RiskSets.of(loss.spells(y), loss.tie_rule))


def _form_of(model: Model, columns: int, outputs: int | None) -> tuple[Form, Array]:
    form: Form = Diagonal(xp.pad(xp.ones(columns), (0, int(model.intercept))), free=(columns,) * model.intercept)
    if model.penalty is not None:
        form = model.penalty.with_finite_factors().form(columns, model.intercept, outputs)
    form = as_structured(form, columns) if loss_of(model).kinked or outputs else form
    strength = xp.zeros(()) if model.penalty is None else xp.asarray(model.penalty.strength)
    return form.for_outputs(outputs) if outputs else form, strength


def _design_of(X: Any, weights: Array, intercept: bool, by_columns: bool) -> tuple[Design, Array | None]:
    if is_on_accelerator(X):
        return device_design(X, weights, intercept)
    if is_implicit(X):
        return implicit_design(X, weights, intercept)
    if intercept:
        return centred(X, weights, by_columns)
    return DenseDesign(np.ascontiguousarray(X.T) if by_columns and on_host() else X.T), None


def _is_valid(model: Model, data: Data) -> Array:
    (X, y, weights, offset), loss = data, loss_of(model)
    checks = [
        ~anywhere(~NONNEGATIVE.contains(weights)),
        total(weights) > 0,
        ~anywhere(~loss.label_domain().contains(y)),
    ]
    checks += [xp.all(domain.contains(value)) for part in parts_of(model) for _, value, domain in hyperparameters(part)]
    checks += [xp.asarray(part.is_consistent()) for part in model.penalty.summands] if model.penalty is not None else []
    return xp.stack(checks + proxes_pass(loss, model.penalty, y, (X.shape[1], *offset.shape[1:]))).all()
