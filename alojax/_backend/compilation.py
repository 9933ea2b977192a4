"""Compiled programs, of which only the most recently used are kept.

Each holds memory and mappings, hundreds for a large one, and a process that reaches the system's limit crashes.
"""

import contextvars
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np

from .arrays import Array, xp
from .choice import accelerator, batches_problems, in_jax, is_transforming, on_host
from .sharding import whole
from .threads import require_jax_threads

P = ParamSpec("P")
R = TypeVar("R")

_PROGRAMS, _SMALL_PROGRAMS, _TRACES = 40, 128, 8
QUICK_TO_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""Autotuning is most of a GPU's compile time, and gains little on plain matrix products."""
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")
_TRACING = contextvars.ContextVar("tracing", default=False)


class Layout(NamedTuple):
    """All of a pytree but its arrays."""

    structure: jax.tree_util.PyTreeDef
    others: tuple[tuple[int, type, Hashable], ...]

    def filled(self, arrays: Iterable[object]) -> Any:
        leaves = list(arrays)
        for position, _, leaf in self.others:
            leaves.insert(position, leaf)
        return self.structure.unflatten(leaves)


def split_arrays(tree: object) -> tuple[list[Array], Layout]:
    leaves, structure = jax.tree.flatten(tree)
    marks = list(map(eqx.is_array, leaves))
    others = tuple([(position, type(leaf), leaf) for position, leaf in enumerate(leaves) if not marks[position]])
    return list(itertools.compress(leaves, marks)), Layout(structure, others)


def compiled(fn: Callable[P, R]) -> Callable[P, R]:
    """On the host, call ``fn``. In JAX, compile it for the arrays among its arguments."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if on_host() or _TRACING.get():
            return fn(*args, **kwargs)
        require_jax_threads()
        arrays, layout = split_arrays((args, kwargs))
        shapes = tuple(map(_SHAPE_AND_DTYPE, arrays))
        found = _program(fn, layout, shapes, batches_problems())(arrays)
        return found.layout.filled(found.arrays)

    return call


def program(fn: Callable[P, R]) -> Callable[P, R]:
    """One step of a call that Python drives, written in `xp`. It runs where its arguments are.

    If one of them is on the call's accelerator, it is compiled, and its results stay there until they are fetched.
    Otherwise it is a plain call.
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if accelerator() is None:
            return fn(*args, **kwargs)
        arrays, layout = split_arrays((args, kwargs))
        if not any(isinstance(array, jax.Array) for array in arrays):
            return fn(*args, **kwargs)
        require_jax_threads()
        with in_jax():
            found = _small_program(fn, layout, tuple(map(_SHAPE_AND_DTYPE, arrays)))(arrays)
        return found.layout.filled(found.arrays)

    return call


def placed(tree: R, split: bool = False) -> R:
    """With its NumPy arrays on the call's accelerator, if there is one. ``split`` is as in `Accelerator.put`."""
    if (held := accelerator()) is None:
        return tree
    return jax.tree.map(lambda leaf: held.put(leaf, split) if isinstance(leaf, np.ndarray) else leaf, tree)


def shared_out(tree: R) -> R:
    """Small arguments of a `program`, split between the devices of a mesh. To one device the program sends them."""
    return tree if (held := accelerator()) is None or held.mesh is None else placed(tree, split=True)


def fetch(tree: object) -> Any:
    """What a `program` returned, as NumPy arrays that must not be written to. Every process gets all of it."""
    if is_transforming():
        return tree
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and leaf.is_fully_addressable:
            leaf.copy_to_host_async()  # so that the transfers overlap
    return jax.tree.map(lambda leaf: np.asarray(whole(leaf)) if isinstance(leaf, jax.Array) else leaf, tree)


def in_pieces(array: Array) -> list[Array]:
    """For a `program` to return a padded batch, cut at ⅛, ¼ and ½ of its length. To slice it later would compile."""
    return [array] if on_host() else xp.split(array, [len(array) // part for part in (8, 4, 2)])


def fetch_leading(pieces: list[Array], count: int) -> np.ndarray:
    """The first ``count`` entries of an array that is `in_pieces`. Pieces that hold only padding are not fetched."""
    needed = fetch(pieces[: 1 + sum(end < count for end in itertools.accumulate(map(len, pieces)))])
    return (needed[0] if len(needed) == 1 else np.concatenate(needed))[:count]


class _Output(eqx.Module):
    arrays: list[Array]
    layout: Layout = eqx.field(static=True)


@functools.lru_cache(maxsize=_PROGRAMS)
def _program(
    fn: Callable[..., object], layout: Layout, shapes: Hashable, batched: bool, options: Any = None
) -> Callable[[list[Array]], _Output]:
    """JAX frees what it compiled for a function once the function is gone, so each program has one of its own."""

    def run(arrays: Iterable[Array]) -> _Output:
        (args, kwargs), token = layout.filled(arrays), _TRACING.set(True)
        try:
            # Accelerators would otherwise round the terms of a product to 8 or 11 bits.
            with jax.default_matmul_precision("highest"):
                return _Output(*split_arrays(fn(*args, **kwargs)))
        finally:
            _TRACING.reset(token)

    run.__name__ = fn.__name__
    return jax.jit(run, compiler_options=options)


@functools.lru_cache(maxsize=_SMALL_PROGRAMS)
def _small_program(fn: Callable[..., object], layout: Layout, shapes: Hashable) -> Callable[[list[Array]], _Output]:
    return _program.__wrapped__(fn, layout, shapes, True, QUICK_TO_COMPILE)


def traced_once(fn: Callable[P, R]) -> Callable[P, R]:
    """For a costly function that compiled code calls in many places: each call with like shapes reuses one trace."""
    traces = functools.lru_cache(maxsize=_TRACES)(_program.__wrapped__)

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if on_host():
            return fn(*args, **kwargs)
        arrays, layout = split_arrays((args, kwargs))
        found = traces(fn, layout, None, batches_problems())(arrays)
        return found.layout.filled(found.arrays)

    return call
