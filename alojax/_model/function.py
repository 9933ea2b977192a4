"""Users' callables as pytrees whose only leaves are their float arrays, and their tracing with helpful errors."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import Array, Numeric
from .._backend.choice import as_called, is_traced
from .._backend.compilation import split_arrays
from .._backend.precision import working_dtype
from .._backend.snapshot import Program, Snapshot, digest_of, snapshot
from .._data.domain import as_leaf
from .._data.stored import Stored
from .._data.types import JaxFunction

R = TypeVar("R")

_FURTHER = 64
_LENGTHS = {
    "y": "Give y a column for each entry that is read.",
    "shared": "Give Custom a start, shared=, with a value for each entry that is read.",
    "z": "Give Custom as many outputs as are read.",
}


class Function(Stored):
    """A plain function, held as static data."""

    fn: JaxFunction = eqx.field(static=True)

    def __call__(self, *args: Array) -> Numeric:
        return self.fn(*args)


@dataclasses.dataclass(frozen=True)
class Recording:
    """A function's trace in one precision, with copies of its constants. The jaxpr is not pickled."""

    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    digest: str
    contents: tuple[str, ...]
    constants: tuple[np.ndarray, ...] = dataclasses.field(compare=False, repr=False)
    program: Program | None = dataclasses.field(compare=False, repr=False, default=None)
    finer: "Recording | None" = dataclasses.field(compare=False, repr=False, default=None)
    """The recording in float64, if the host computed in float64 for a caller who uses float32."""

    @classmethod
    def of(cls, taken: Snapshot, finer: "Recording | None" = None) -> "Recording":
        constants = tuple(map(np.array, taken.constants))
        contents, program = tuple(map(digest_of, constants)), taken.program
        return cls(working_dtype().name, taken.shapes, program.digest, contents, constants, program, finer)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"program": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recording":
        return self


class Frozen(Stored):
    """A user's function with the closure and globals that it had when it was recorded.

    Its leaves are those of the function, so Equinox serializes the same arrays.
    """

    fn: JaxFunction
    recording: Recording = eqx.field(static=True, repr=False)

    def __call__(self, *args: Array) -> Numeric:
        found = self.recording
        found = found.finer if found.finer and working_dtype() == np.float64 else found
        is_usable = np.can_cast(found.dtype, working_dtype())
        if program := (is_usable and found.program) or self._traced_again(found):
            taken = Snapshot(split_arrays(self.fn)[0], list(found.constants), program)
            if taken.shapes == tuple(map(jnp.shape, args)):
                return taken(*args).astype(working_dtype())
        return self.fn(*args)

    def _traced_again(self, found: Recording) -> Program | None:
        """A new trace to use with the recorded constants, or None if the function's code or JAX's has changed."""
        present = snapshot(self.fn, _as_floats, *found.shapes, order=0)
        with jax.enable_x64(found.dtype == "float64"):
            is_same = snapshot(self.fn, _as_floats, *found.shapes, order=0).program.digest == found.digest
        return present.program if is_same and len(present.constants) == len(found.constants) else None


def frozen(part: R, taken: R) -> R:
    """``part`` of a model, with each function `Frozen` that is a `Snapshot` in ``taken``. Results store this."""

    def freeze(seen: object, fn: Any) -> object:
        if not isinstance(seen, Snapshot) or isinstance(fn, Snapshot | Frozen):
            return fn
        own, dtype = snapshot(fn, _as_floats, *seen.shapes, order=0), working_dtype()
        if is_traced(own.constants):
            return own  # Tracers can leave a transformation only as leaves, not as static data.
        recording = Recording.of(own)
        with as_called():
            if working_dtype() != dtype:
                recording = Recording.of(snapshot(fn, _as_floats, *seen.shapes, order=0), recording)
        return Frozen(fn, recording)

    return jax.tree.map(freeze, taken, part, is_leaf=lambda node: isinstance(node, Snapshot))


def _as_floats(fn: JaxFunction, *args: Array) -> Array:
    return jnp.asarray(fn(*args), float)


def as_pytree(fn: object) -> Callable[..., Any]:
    """A callable as a pytree: its Python floats become arrays, and a plain function becomes a `Function`."""
    if isinstance(fn, type):
        raise ValueError(f"Got the class {fn.__name__}, and expected an instance of it. Write {fn.__name__}(...).")
    if not callable(fn):
        raise ValueError(f"Got {fn!r}, and expected a JAX function or an object from alojax that stands for one.")
    if jax.tree_util.all_leaves([fn]):
        return Function(fn)
    return jax.tree.map(lambda leaf: as_leaf(leaf) if isinstance(leaf, float) else leaf, fn)


def as_optional_pytree(fn: object) -> JaxFunction | None:
    return None if fn is None else as_pytree(fn)


def name_of(fn: object) -> str:
    """The name of ``fn`` for messages."""
    while isinstance(fn, Function | Frozen):
        fn = fn.fn
    return getattr(fn, "__name__", type(fn).__name__)


def traced_call(fn: Callable[..., R], role: str, remedy: str, *args: Array) -> R:
    """Call a user's function while tracing, and turn JAX's errors into a ``ValueError`` that gives the ``remedy``."""
    try:
        return fn(*args)
    except ValueError as error:
        if "values to unpack" not in str(error):
            raise
        raise ValueError(f"The {role} unpacks a vector of another length: {error}. {remedy}") from error
    except (TypeError, IndexError, AttributeError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise ValueError(
            f"The {role} could not be traced by JAX: {reason}. Use jax.numpy in place of NumPy and "
            f"math, and jnp.where in place of if or a boolean index. {remedy}"
        ) from error


def call_for_scalar(fn: JaxFunction, role: str, remedy: str, *args: Array) -> Array:
    """`traced_call`, which also requires the result to be a scalar."""
    value = traced_call(fn, role, remedy, *args)
    if value is None or isinstance(value, tuple | list | dict):
        raise ValueError(f"The {role} returned {type(value).__name__}, and must return a scalar. {remedy}")
    if jnp.shape(value) != ():
        raise ValueError(f"The {role} returned shape {jnp.shape(value)}, and must return a scalar. {remedy}")
    return jnp.asarray(value, dtype=float)


def call_on_row(fn: JaxFunction, role: str, y: Array, z: Array, *shared: Array) -> Array:
    """Call a loss or a metric on one row, and require a scalar."""
    takes = f"y of shape {jnp.shape(y)} and z of shape {jnp.shape(z)}"
    takes = takes if jnp.ndim(y) or jnp.ndim(z) else "the scalars y and z"
    takes += "".join(f", and then shared, whose start has the shape {jnp.shape(each)}" for each in shared)
    return call_for_scalar(fn, role, f"Write it for one row: it takes {takes}.", y, z, *shared)


def snapshot_in_range(
    fn: object, call: Callable[..., Array], role: str, shapes: dict[str, tuple[int, ...]], order: int = 2
) -> Snapshot:
    """A `snapshot` for arguments of these names and shapes. Raises if the function indexes past the end of one.

    JAX would silently clamp such an index. It is traced as a ``dynamic_slice``, which disappears if the vector is
    longer.
    """

    def dynamic_slices(taken: Snapshot) -> int:
        return str(taken.program.jaxpr).count("dynamic_slice")

    taken = snapshot(fn, call, *shapes.values(), order=order)
    vectors = {name: shape[0] for name, shape in shapes.items() if shape and taken is not fn}
    for name, length in vectors.items() if vectors and dynamic_slices(taken) else ():
        try:
            longer = snapshot(fn, call, *(shapes | {name: (length + _FURTHER,)}).values(), order=0)
        except ValueError:
            continue  # The function accepts only this length.
        if dynamic_slices(longer) < dynamic_slices(taken):
            raise ValueError(f"The {role} reads past the end of {name}, which has length {length}. {_LENGTHS[name]}")
    return taken
