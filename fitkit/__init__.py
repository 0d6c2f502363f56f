"""Likelihood fits, least squares and Kalman filters for physicists. Use it as `import fitkit as fk`."""

import gc as _gc
import importlib as _importlib
import typing as _typing

# An import creates only long-lived objects, so garbage collection would add a fifth to its time for nothing.
_is_gc_enabled = _gc.isenabled()
_gc.disable()
try:
    from fitkit.engine import options as options
    from fitkit.errors import DomainError as DomainError
    from fitkit.errors import FitError as FitError
    from fitkit.errors import InputError as InputError
    from fitkit.fitting import *
    from fitkit.graph import Argument as Argument
    from fitkit.graph import BlindParameter as BlindParameter
    from fitkit.graph import Category as Category
    from fitkit.graph import Expression as Expression
    from fitkit.graph import Function as Function
    from fitkit.graph import Observable as Observable
    from fitkit.graph import Parameter as Parameter
    from fitkit.graph import Spline as Spline
    from fitkit.graph import differentiate_formula as differentiate_formula
    from fitkit.version import __version__ as __version__
finally:
    if not _gc.get_freeze_count():  # Moves the objects to the oldest generation, which saves a traversal.
        _gc.freeze()
        _gc.unfreeze()
    if _is_gc_enabled:
        _gc.enable()

#: The exports of these layers are lazy imports, so the first access to a name imports only its own module.
_LAZY_LAYERS = (
    "pdfs", "data", "costs", "estimates", "studies", "formats", "kalman", "amplitudes", "plotting", "storage",
    "tracking",
)  # fmt: skip

if _typing.TYPE_CHECKING:
    from fitkit.amplitudes import *
    from fitkit.costs import *
    from fitkit.data import *
    from fitkit.estimates import *
    from fitkit.formats import *
    from fitkit.kalman import *
    from fitkit.pdfs import *
    from fitkit.plotting import *
    from fitkit.storage import *
    from fitkit.studies import *
    from fitkit.tracking import *
else:

    def __getattr__(name):
        if name == "__all__":
            return [key for key in __dir__() if key[0] != "_" and not _is_module(globals().get(key))]
        if name in _LAZY_LAYERS:
            return _importlib.import_module(f"fitkit.{name}")
        for layer in () if name.startswith("_") else _iterate_layers():
            if name in layer.__all__:
                return globals().setdefault(name, getattr(layer, name))
        raise AttributeError(f"module 'fitkit' has no attribute {name!r}", name=name)

    def __dir__():
        return sorted({name for layer in _iterate_layers() for name in layer.__all__}.union(globals()))

    def _iterate_layers():
        return (_importlib.import_module(f"fitkit.{layer}") for layer in _LAZY_LAYERS)

    def _is_module(item):
        return isinstance(item, type(_typing))
