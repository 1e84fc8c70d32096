"""Compare a drop-in's signature with that of the function it replaces."""

import inspect


def get_parameters(function):
    """Return each parameter's name, default and kind, without its annotation."""
    return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]
