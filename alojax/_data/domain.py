"""The values that a hyperparameter or a label may take."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import Array, as_jax
from .._backend.choice import is_traced
from .._backend.precision import working_dtype
from .names import values_in


@dataclasses.dataclass(frozen=True)
class Domain:
    """A set of numbers. ``contains`` works elementwise on NumPy and JAX arrays, and is false for NaN.

    A search keeps a hyperparameter strictly between ``low`` and ``high``.
    """

    description: str
    contains: Callable[[Any], Any] = dataclasses.field(compare=False)
    remedy: str = ""
    low: float = -math.inf
    high: float = math.inf


REAL = Domain("finite", lambda x: (x > -jnp.inf) & (x < jnp.inf))
NONNEGATIVE = Domain("finite and at least 0", lambda x: (x >= 0) & (x < jnp.inf), low=0)
POSITIVE = Domain("finite and above 0", lambda x: (x > 0) & (x < jnp.inf), low=0)
UNIT_INTERVAL = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1), low=0, high=1)
SEMIDEFINITE = Domain("finite", REAL.contains, "Give a positive semidefinite matrix.")
BINARY = Domain("0 or 1", lambda x: (x == 0) | (x == 1), "Recode the two classes, for example as y == y.max().")


def classes(count: int) -> Domain:
    """The domain ``{0, …, count − 1}``."""
    return Domain(
        f"a whole number from 0 to {count - 1}",
        lambda x: (x >= 0) & (x < count) & (x % 1 == 0),
        "Recode the classes, for example as np.unique(y, return_inverse=True)[1].",
    )


def require_count(name: str, value: object, least: int = 1) -> int:
    """``value`` as an int. Raises unless it is a whole number of at least ``least``."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} is {value!r}, and must be a whole number of at least {least}.")
    return int(value)


def as_leaf(value: object) -> Array | None:
    """A hyperparameter as a strongly typed float array, so that a new value causes no recompilation."""
    if value is None:
        return None
    values = values_in(value)
    return jnp.array(values, working_dtype()) if is_traced(values) else as_jax(np.array(values, working_dtype()))


def hyperparameter(domain: Domain, *, axes: tuple[int, ...] = (0,), structural: bool = False, **options: Any) -> Any:
    """Declare a module's field as a float array with values in ``domain``, whose ``ndim`` is one of ``axes``.

    A ``structural`` field, such as a matrix or a bound, is tuned only if it is selected explicitly.
    """
    return eqx.field(converter=as_leaf, metadata={"domain": domain, "axes": axes, "structural": structural}, **options)


def hyperparameters(module: object) -> Iterator[tuple[str, Array, Domain]]:
    """The name, value and domain of each hyperparameter that ``module`` declares and has."""
    for field in dataclasses.fields(module) if dataclasses.is_dataclass(module) else ():
        value = getattr(module, field.name)
        if "domain" not in field.metadata or value is None:
            continue
        name = f"{type(module).__name__}'s {field.name}"
        if jnp.ndim(value) and field.metadata["axes"] == (0,):
            raise ValueError(
                f"{name} has shape {jnp.shape(value)}, and must be one number. To try several, use path or grid."
            )
        yield name, value, field.metadata["domain"]
