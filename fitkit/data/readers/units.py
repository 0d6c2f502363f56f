"""The units that files state for their columns."""

import re
from typing import Any

from fitkit.graph.quantities import Unit

#: Parentheses in a name also hold remarks, as in "error (stat)", so they must start with one of these units.
_COMMON_UNIT = (
    r"(?:1/)?(?:[fpnuµμmcdkMGT]?(?:eV|s|sec|m|g|Hz|V|A|W|J|K|T|Pa|bar|N|F|H|C|b|rad|Ω|Ohm)"
    r"|min|h|days?|deg|degrees?|%|°[CF]?)(?:[/^*²³ ][^()]*)?"
)
_NAME_WITH_UNIT = re.compile(rf"(.*\S)\s*(?:\[(?!\d+\])([^\[\]]+)\]|\(({_COMMON_UNIT})\))")


def split_column_name(name: str) -> tuple[str, str]:
    """Split "mass [MeV]" or "mass (MeV)" into the name and the unit, which is "" if there is none."""
    match = _NAME_WITH_UNIT.fullmatch(name)
    return (match[1], match[2] or match[3]) if match else (name, "")


def attach_unit(values: Any, text: str) -> Any:
    """Return `values` as a quantity with the unit `text`, or unchanged if `text` is blank or a dash."""
    return Unit("text", text.strip()).build_quantity(values) if text.strip(" -") else values


def get_field_unit(field: Any) -> str:
    """Return the unit in the metadata of an Arrow field, or ""."""
    metadata = field.metadata or {}
    return str((metadata.get(b"unit") or metadata.get(b"units") or b"").decode(errors="replace"))
