"""For the reference: show each loss, penalty and kernel as it is constructed, and hide what only the engine calls."""

import inspect

import griffe

NAMESPACES = ("alojax.losses.", "alojax.penalties.", "alojax.kernels.", "alojax._model.pooled.")


class Signatures(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        if not cls.path.startswith(NAMESPACES):
            return
        # Equinox writes __init__ at run time, so the source does not have it.
        parameters = [
            griffe.Parameter(
                name,
                kind=griffe.ParameterKind[each.kind.name.lower()],
                default=None if each.default is each.empty else repr(each.default),
            )
            for name, each in inspect.signature(griffe.dynamic_import(cls.path).__init__).parameters.items()
        ]
        cls.members.clear()
        cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))
