"""Pickles from earlier releases."""

import dataclasses
from typing import Any

import equinox as eqx


class Stored(eqx.Module):
    """A module whose pickles keep loading as it gains fields. Those must have defaults, which hold no arrays."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = (field for field in dataclasses.fields(self) if field.default is not dataclasses.MISSING)
        self.__dict__.update({field.name: field.default for field in fields} | state)
