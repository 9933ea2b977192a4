"""Compiled programs, of which only the most recently used are kept.

Each holds memory and mappings, hundreds for a large one, and a process that reaches the system's limit crashes.
"""

import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax

from .arrays import Array
from .choice import batches_problems, on_host
from .sharding import readable

P = ParamSpec("P")
R = TypeVar("R")

_PROGRAMS, _TRACES = 40, 8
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
    others = tuple((position, type(leaf), leaf) for position, leaf in enumerate(leaves) if not eqx.is_array(leaf))
    return [leaf for leaf in leaves if eqx.is_array(leaf)] if others else leaves, Layout(structure, others)


def compiled(fn: Callable[P, R]) -> Callable[P, R]:
    """On the host, call ``fn``. In JAX, compile it for the arrays among its arguments."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if on_host() or _TRACING.get():
            return fn(*args, **kwargs)
        arrays, layout = split_arrays((args, kwargs))
        shapes = tuple((array.shape, array.dtype) for array in arrays)
        found = _program(fn, layout, shapes, batches_problems())(arrays)
        return readable(found.layout.filled(found.arrays))

    return call


class _Output(eqx.Module):
    arrays: list[Array]
    layout: Layout = eqx.field(static=True)


@functools.lru_cache(maxsize=_PROGRAMS)
def _program(
    fn: Callable[..., object], layout: Layout, shapes: Hashable, batched: bool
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
    return jax.jit(run)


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
