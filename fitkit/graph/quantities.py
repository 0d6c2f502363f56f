"""Quantities of astropy and pint, which are converted by those libraries. Neither is a dependency."""

import contextlib
import re
from typing import Any

import attrs
import numpy as np

from fitkit.errors import InputError, import_extra

_PLAIN_TYPES = frozenset([np.ndarray, float, int, np.float64])


def _validate_library(unit: Unit, field: Any, library: str) -> None:
    if library not in ("astropy", "pint", "text"):
        raise InputError(f'The library of a unit must be "astropy", "pint" or "text", but got {library!r}.')


@attrs.frozen
class Unit:
    """A unit of astropy or pint, or the text of a file's header, in a form that can be pickled and saved."""

    library: str = attrs.field(validator=_validate_library)
    text: str
    #: pint's registry, which may define further units. None means its application registry.
    registry: Any = attrs.field(default=None, eq=False, repr=False)

    def build_quantity(self, values: Any) -> Any:
        """Return `values` as a quantity of this unit, as a view where possible."""
        if self.library == "text":
            return _TextQuantity(values, self)
        if self.library == "pint":
            return (self.registry or import_extra("pint", f"The unit {self}")).Quantity(values, self.text)
        unit = import_extra("astropy.units", f"The unit {self}").Unit(self.text)
        if np.ma.isMaskedArray(values):
            masked = import_extra("astropy.utils.masked", f"The unit {self}")
            return masked.Masked(values.data << unit, np.ma.getmaskarray(values))
        return values << unit

    def convert_values(self, values: Any, target: Unit | str, label: str) -> Any:
        """Convert `values` from this unit to `target`. `label` names them in errors."""
        if str(target) == self.text:
            return values
        if self.library == "text":
            return _convert_text_unit(values, self.text, str(target), label)
        try:
            quantity = self.build_quantity(values)
            if self.library == "pint":
                return quantity.to(str(target)).magnitude
            temperature = import_extra("astropy.units", f"The unit {self}").temperature()
            return split_quantity(quantity.to(str(target), temperature))[0]
        except ImportError:
            raise
        except Exception as error:  # pint's parser raises several unrelated types
            if not str(target):
                raise InputError(
                    f"{label}: the unit {self.text!r} would be lost, since there is no unit to convert it "
                    "to. Pass plain numbers. The range, data or value of an observable or parameter is "
                    f"converted if that has unit={self.text!r}."
                ) from None
            raise InputError(
                f"{label}: {self.library} cannot convert {self.text!r} to {str(target)!r} ({error!s:.150}). "
                "Correct the unit, or pass plain numbers."
            ) from None

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return Unit, (self.library, self.text)


@attrs.frozen(eq=False)
class _TextQuantity:
    values: Any
    unit: Unit


def _convert_text_unit(values: Any, source: str, target: str, label: str) -> Any:
    """Convert with the first library that is installed and knows both units. c is 1, as in GeV/c²."""
    old, new = (re.sub(r"(?<=eV)\s*/\s*c(?:(?:\^|\*\*)?2|²)?$", "", text) for text in (source, target))
    if old in (new, new.upper()):
        return values
    for library in ("astropy", "pint"):
        with contextlib.suppress(ImportError, InputError):
            return Unit(library, old).convert_values(values, new, label)
    raise InputError(
        f"{label}: the file's unit {source!r} cannot be converted to {target or 'no unit'!r}. "
        "A conversion needs astropy or pint, and compatible units that it knows. If the units are the same, "
        "spell them identically, or pass the plain numbers of the column, data[name]."
    )


def split_quantity(values: Any) -> tuple[Any, Unit | None]:
    """Return the magnitudes and unit of a quantity or a list of them, or `values` and None."""
    if values is None or type(values) in _PLAIN_TYPES:
        return values, None
    if isinstance(values, _TextQuantity):
        return values.values, values.unit
    if isinstance(values, list | tuple):
        unit = split_quantity(values[0])[1] if values else None
        if unit is None:
            return values, None
        return [strip_unit(item, unit, "The items of a list") for item in values], unit
    if hasattr(type(values), "magnitude") and hasattr(values, "_REGISTRY"):
        return values.magnitude, Unit("pint", f"{values.units:D}", values._REGISTRY)
    if isinstance(values, np.ndarray) and hasattr(getattr(values, "unit", None), "to_string"):
        array: Any = values  # a Quantity, or the Column of a table
        magnitudes = np.asarray(getattr(array, "unmasked", array))
        if hasattr(array, "mask"):
            magnitudes = np.ma.array(magnitudes, mask=array.mask)
        return magnitudes, Unit("astropy", array.unit.to_string())
    return values, None


def strip_unit(values: Any, unit: Unit | str | None, label: str) -> Any:
    """Return the magnitudes of a quantity in `unit`, where None means no unit. Other input is unchanged."""
    magnitudes, source = split_quantity(values)
    return values if source is None else source.convert_values(magnitudes, unit or "", label)


def strip_error_unit(errors: Any, unit: Unit | None, label: str, power: int = 1) -> Any:
    """Like `strip_unit`, for the errors of values in `unit`, or with `power` 2 for their covariance.

    Errors are differences, so the offset of a temperature scale or the zero point of a magnitude cancels.
    """
    magnitudes, source = split_quantity(errors)
    if source is None:
        return errors
    if unit is None:
        return strip_unit(errors, None, label)
    source, target = _get_difference_unit(source, 1), _get_difference_unit(unit, power)
    scale, offset = source.convert_values(np.array([1.0, 0.0]), target, label)
    return np.asanyarray(magnitudes) * (scale - offset)


def _get_difference_unit(unit: Unit, power: int) -> Unit:
    if unit.library == "text":
        return unit if power == 1 else Unit("text", f"({unit})**{power}")
    difference = unit.build_quantity(1.0) - unit.build_quantity(0.0)
    if hasattr(getattr(difference, "unit", None), "function_unit"):  # a logarithmic unit of astropy
        difference = 1.0 * difference.unit.function_unit
    return split_quantity(difference**power)[1] or unit
