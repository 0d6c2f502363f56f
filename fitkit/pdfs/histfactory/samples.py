"""The samples of a channel, and the validation of their modifiers."""

import math
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.graph.expression import is_number
from fitkit.pdfs.histfactory.modifier_list import ModifierList
from fitkit.pdfs.histfactory.modifiers import (
    ErrorModifier,
    HistoSys,
    Modifier,
    TemplateMorph,
    convert_bin_contents,
)
from fitkit.pdfs.model import ModelRecord


def _convert_modifiers(modifiers: Any) -> ModifierList:
    if isinstance(modifiers, ModifierList):
        return modifiers
    return ModifierList.from_records(modifiers if isinstance(modifiers, Iterable) else [modifiers])


@attrs.frozen(eq=False, repr=False)
class Sample(ModelRecord):
    """One process in one channel, with the yields (Π factors) · (nominal + Σ shifts).

    Parameters
    ----------
    name : str
        The name, which is unique within a channel.
    nominal : array_like or Histogram
        The yield in each bin without modifiers. It may be negative.
    modifiers : sequence of modifiers
        Such as `NormFactor`, `NormSys`, `HistoSys` and `StatError`.
    floor : float, optional
        The lower limit at which nominal + Σ shifts is clipped. By default nothing is clipped.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.Sample("top", [50, 60], [fk.NormSys("cross_section", 0.9, 1.1)])
    Sample('top', 110 events in 2 bins, 1 modifier)
    """

    name: str
    nominal: Array = attrs.field(converter=convert_bin_contents)
    #: Internal: `modifiers` in the form from which the model is built.
    modifier_list: ModifierList = attrs.field(  # type: ignore[assignment]
        default=(), converter=_convert_modifiers, alias="modifiers"
    )
    floor: float | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"The first argument of Sample is its name, but got {self.name!r:.60}.")
        if self.floor is not None and not (is_number(self.floor) and math.isfinite(self.floor)):
            raise InputError(f"Sample {self.name!r}: floor must be a finite number, not {self.floor!r:.60}.")
        arrays = [self.nominal]
        for modifier in self.modifier_list.others:
            if isinstance(modifier, ErrorModifier):
                arrays.append(modifier.errors)
            elif isinstance(modifier, TemplateMorph):
                if self.nominal.sum() <= 0:
                    raise InputError(f"Sample {self.name!r} needs a positive sum for {modifier.label}.")
                arrays += modifier.down, modifier.up
            elif not isinstance(modifier, Modifier):
                raise InputError(
                    f"Sample {self.name!r} takes modifiers such as fk.NormFactor(mu), not {modifier!r:.60}."
                )
        lengths = set(map(len, arrays))
        for kind, _, _, down, up in self.modifier_list.tables:
            if kind is HistoSys and isinstance(down, np.ndarray):
                lengths.update((down.shape[1], up.shape[1]))
                arrays += down, up
            elif kind is HistoSys:
                lengths.update(map(len, down), map(len, up))
                arrays += *down, *up
        if len(lengths) > 1 or not np.isfinite(np.concatenate(arrays, axis=None)).all():
            self._validate_contents("nominal", self.nominal)
            for modifier in self.modifiers:
                for name, value in modifier.get_fields().items():
                    if name != "parameter" and np.ndim(value) == 1:
                        self._validate_contents(f"{name} of {modifier.label}", value)

    @property
    def modifiers(self) -> tuple[Modifier, ...]:
        """The modifiers, in the order in which they were given."""
        return self.modifier_list.records

    def get_fields(self) -> dict[str, Any]:
        return {"name": self.name, "nominal": self.nominal, "modifiers": self.modifiers, "floor": self.floor}

    def _validate_contents(self, label: str, contents: Array) -> None:
        if len(contents) != len(self.nominal):
            raise InputError(
                f"Sample {self.name!r} has {len(self.nominal)} bins, but {label} has {len(contents)}. Pass "
                "one number per bin."
            )
        for index in np.flatnonzero(~np.isfinite(contents)):
            raise InputError(
                f"Sample {self.name!r}: {label} is {contents[index]} in bin {index}, but must be finite."
            )

    def __repr__(self) -> str:
        counts = {"bin": len(self.nominal), "modifier": len(self.modifier_list)}
        bins, modifiers = (f"{count} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())
        return f"Sample({self.name!r}, {self.nominal.sum():g} events in {bins}, {modifiers})"
