"""Codecs for arrays of parameters, for the samples and modifiers of a `Channel`, and for `varied`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fitkit import pdfs
from fitkit.data import Histogram
from fitkit.errors import InputError
from fitkit.graph import Array, Expression, Parameter, convert_to_expression
from fitkit.graph.arrays import ParameterArray, scatter_add
from fitkit.graph.expression import create_node
from fitkit.graph.tables import Column
from fitkit.pdfs.histfactory import Modifier
from fitkit.pdfs.variations import Variation, VariedSum, VariedTerm
from fitkit.storage.codec import FunctionCodec, Key, RecordCodec
from fitkit.storage.codecs.models import decode_pdf, encode_pdf


def _validate_stack(rows: Any, elements: list[Expression]) -> None:
    if not isinstance(rows, Column) or rows.values is None or len(rows.values) != len(elements):
        raise InputError(f"an array of {len(elements)} elements needs a column with as many rows.")
    if any(element.axes for element in elements):
        raise InputError("the elements of an array must be scalars.")


def _decode_parameter_array(name: str, parameters: list[Parameter], rows: Column) -> ParameterArray:
    _validate_stack(rows, list(parameters))
    return ParameterArray.create_from_parameters(name, parameters, rows)


def _decode_stack(of: list[Any]) -> Expression:
    rows, *elements = map(convert_to_expression, of or [0])
    _validate_stack(rows, elements)
    return create_node("stack", (rows, *elements))


def _decode_scatter(of: list[Any]) -> Expression:
    if len(of) < 3 or len(of) % 2 == 0 or not isinstance(of[0], Column):
        raise InputError(f"'of' must be a column and pairs of indices and values, not {of!r:.60}.")
    return scatter_add(of[0], *zip(of[1::2], of[2::2], strict=True))


_TEMPLATE_KEYS: Mapping[str, Any] = frozendict(parameter=Any, down=Array, up=Array, interpolation=str)
_ERROR_KEYS: Mapping[str, Any] = frozendict(parameter=Any, errors=Array)
_OPTIONAL_NUMBER = Key(float | None, default=None)

CODECS = (
    RecordCodec(
        "ParameterArray", ParameterArray, _decode_parameter_array,
        name=str, parameters=list[Parameter], rows=Key(Column, lambda array: array.args[0]),
    ),
    # `FormulaEncoder` writes these two file types.
    FunctionCodec("stack", _decode_stack),
    FunctionCodec("scatter", _decode_scatter),
    RecordCodec(
        "Sample", pdfs.Sample, name=str, nominal=Array, modifiers=list[Modifier], floor=_OPTIONAL_NUMBER
    ),
    RecordCodec("NormFactor", pdfs.NormFactor, parameter=Any),
    RecordCodec("ShapeFactor", pdfs.ShapeFactor, parameter=Any),
    RecordCodec("Lumi", pdfs.Lumi, parameter=Any, error=_OPTIONAL_NUMBER),
    RecordCodec("NormSys", pdfs.NormSys, parameter=Any, down=float, up=float, interpolation=str),
    RecordCodec("HistoSys", pdfs.HistoSys, **_TEMPLATE_KEYS),
    RecordCodec("TemplateMorph", pdfs.TemplateMorph, **_TEMPLATE_KEYS, scale=float),
    RecordCodec("StatError", pdfs.StatError, **_ERROR_KEYS, constraint=str),
    RecordCodec("ShapeSys", pdfs.ShapeSys, **_ERROR_KEYS, constraint=str),
    RecordCodec("AutoMCStats", pdfs.AutoMCStats, **_ERROR_KEYS),
    RecordCodec("Variation", Variation, parameter=Any, down=Histogram, up=Histogram),
    RecordCodec("VariedTerm", VariedTerm, coefficient=Any, pdf=pdfs.PDF, variations=list[Variation]),
    FunctionCodec(
        "VariedSum", partial(decode_pdf, VariedSum), partial(encode_pdf, "VariedSum"), VariedSum
    ),
)  # fmt: skip
