"""Classes that cannot be extended."""

from typing import NoReturn, TypeVar

C = TypeVar("C", bound=type)


def final(finished: C) -> C:
    """Refuse subclasses of a built-in loss, penalty or kernel.

    Solvers rely on what such a class declares, such as its prox or that it is quadratic. A subclass would inherit
    those claims whether or not they held for it, and get a wrong fit.
    """

    def refuse(subclass: type) -> NoReturn:
        raise TypeError(
            f"{subclass.__name__} cannot inherit from {finished.__name__}, whose properties it may not have. Write it "
            "as a function or an Equinox module, which may call the built-in one, and give any prox to Custom."
        )

    finished.__init_subclass__ = classmethod(refuse)  # type: ignore[assignment,method-assign]
    return finished
