"""The values that a hyperparameter or a label may take."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ._precision import working_dtype


@dataclasses.dataclass(frozen=True)
class Domain:
    """A set of numbers. ``contains`` works elementwise on NumPy and JAX arrays, and is false for NaN."""

    description: str
    contains: Callable[[Any], Any] = dataclasses.field(compare=False)
    remedy: str = ""


REAL = Domain("finite", lambda x: abs(x) < jnp.inf)
NONNEGATIVE = Domain("finite and at least 0", lambda x: (x >= 0) & (x < jnp.inf))
POSITIVE = Domain("finite and above 0", lambda x: (x > 0) & (x < jnp.inf))
UNIT_INTERVAL = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
BINARY = Domain("0 or 1", lambda x: (x == 0) | (x == 1), "Recode the two classes, for example as y == y.max().")


def as_leaf(value: Any) -> Array | None:
    """A strongly typed float array, so that no new value of a hyperparameter recompiles anything."""
    return None if value is None else jnp.array(value, dtype=working_dtype())


def hyperparameter(domain: Domain, *, per_column: bool = False, **options: Any) -> Any:
    """Declare a module's field to be a float array with values in ``domain``: a scalar, unless ``per_column``."""
    return eqx.field(converter=as_leaf, metadata={"domain": domain, "per_column": per_column}, **options)


def hyperparameters(module: Any) -> Iterator[tuple[str, Array, Domain]]:
    """The name, value and domain of each hyperparameter that ``module`` declares and has."""
    for field in dataclasses.fields(module):
        value = getattr(module, field.name)
        if "domain" not in field.metadata or value is None:
            continue
        name = f"{type(module).__name__}'s {field.name}"
        if jnp.ndim(value) and not field.metadata["per_column"]:
            raise ValueError(
                f"{name} has shape {jnp.shape(value)}, and must be one number. To try several, use path or jax.vmap."
            )
        yield name, value, field.metadata["domain"]
