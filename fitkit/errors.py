"""Exception classes, and shared error messages."""

import importlib
from collections.abc import Iterable
from types import ModuleType
lazy import difflib


class InputError(ValueError):
    """An argument, a file or a data value is invalid. The message names it and gives the remedy.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.Parameter("width", float("nan"))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    fitkit.errors.InputError: Parameter 'width': the value must be a finite number, but got nan.
    """


class UnknownNameError(InputError, KeyError):
    """No parameter or column has the requested name."""

    __str__ = InputError.__str__  # KeyError would put the message in quotes


class DomainError(InputError):
    """The parameter values are outside a model's domain, such as a negative width of a Gaussian.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.Gaussian(fk.Observable("x", 0, 1), 0, -1)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    fitkit.errors.DomainError: Gaussian: sigma ...
    """


class FitError(InputError):
    """A fit cannot provide the requested result, such as an interval around a point that is not a minimum.

    Examples
    --------
    >>> import fitkit as fk
    >>> issubclass(fk.FitError, fk.InputError)
    True
    """


def build_unknown_name_error(kind: str, name: object, owner: str, known: Iterable[str]) -> UnknownNameError:
    """Build the error for a failed lookup of `name`, with the closest of `known` as a suggestion."""
    names = list(known)
    listing = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
    matches = difflib.get_close_matches(str(name), names, n=1)
    suggestion = f"Did you mean {matches[0]!r}? " if matches else ""
    return UnknownNameError(f"{owner} has no {kind} {name!r}. {suggestion}It has: {listing or 'none'}.")


def import_extra(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise `ImportError` with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}. Install it with: pip install {package}") from error
