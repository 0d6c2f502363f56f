"""A workspace of `Channel`s as pyhf JSON."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from fitkit import pdfs
from fitkit.data import Histogram
from fitkit.errors import InputError
from fitkit.formats.constraint_terms import ConstraintTerms, Term
from fitkit.formats.declarations import combine_relative_errors
from fitkit.formats.modifiers import (
    build_modifier_error,
    get_interpolation,
    get_parameter,
    list_bin_parameters,
    validate_floor,
)
from fitkit.formats.sources import prefix_errors
from fitkit.formats.workspace import Workspace
from fitkit.graph import Parameter, convert_to_expression

_FORMAT = "pyhf JSON"
#: pyhf needs finite bounds. A missing one is this multiple of max(1, |value|) away from the value.
_OPEN_BOUND_FACTOR = 1e6
_BIN_TYPES = frozendict({None: "shapefactor", "gaussian": "staterror", "poisson": "shapesys"})


class _Use(NamedTuple):
    """A modifier of one sample."""

    channel: str
    nominal: list[float]
    entry: dict[str, Any]
    parameters: tuple[Parameter, ...]
    terms: tuple[Term | None, ...]


def build_pyhf_document(workspace: Workspace) -> dict[str, Any]:
    writer, channels, observations = _Writer(workspace), [], []
    for label, (model, cost) in workspace.list_channels().items():
        if not isinstance(model, pdfs.Channel) or not isinstance(cost.data, Histogram) or cost.data.weighted:
            raise InputError(
                f"{_FORMAT} needs an fk.Channel and an unweighted histogram, but the channel {label!r} has "
                f"{type(model).__name__} and {cost.data!r:.60}. Use format='hs3'."
            )
        if not np.array_equal(cost.data.edges[0], model.edges):
            raise InputError(
                f"The data of the channel {label!r} must have the edges of its model. Rebin them."
            )
        with prefix_errors(f"Channel {label!r}"):
            channels.append(
                {"name": label, "samples": [writer.describe_sample(label, s) for s in model.samples]}
            )
        observations.append({"name": label, "data": np.asarray(cost.data.counts).tolist()})
    for term in [*writer.terms.remaining, *writer.terms.correlated]:
        raise InputError(f"{_FORMAT} cannot express the constraint {term!r:.200}. Use format='hs3'.")
    settings = [_build_setting(name, uses) for name, uses in writer.uses.items()]
    poi = "" if workspace.poi is None else writer.names.get(workspace.parameters[workspace.poi])
    if len(workspace.pois) > 1 or poi is None:
        raise InputError(f"{_FORMAT} takes one scalar parameter of interest, not {list(workspace.pois)}.")
    return {
        "channels": channels,
        "observations": observations,
        "measurements": [{"name": "measurement", "config": {"poi": poi, "parameters": settings}}],
        "version": "1.0.0",
    }


class _Writer:
    def __init__(self, workspace: Workspace) -> None:
        self.terms = ConstraintTerms(workspace.model)
        self.uses: dict[str, list[_Use]] = defaultdict(list)
        #: The name of the modifier of each scalar parameter.
        self.names: dict[Parameter, str] = {}
        self._owners: dict[Parameter, str] = {}

    def describe_sample(self, channel: str, sample: pdfs.Sample) -> dict[str, Any]:
        nominal, entries, keys = np.asarray(sample.nominal, float).tolist(), [], set()
        with prefix_errors(f"Sample {sample.name!r}"):
            validate_floor(sample)
            for modifier in sample.modifiers:
                entry, parameters, terms = self._describe_modifier(modifier, nominal)
                name = entry["name"]
                if (name, entry["type"]) in keys or any(
                    self._owners.setdefault(p, name) != name for p in parameters
                ):
                    raise build_modifier_error(_FORMAT, modifier, "besides the other uses of its parameters")
                keys.add((name, entry["type"]))
                self.uses[name].append(_Use(channel, nominal, entry, tuple(parameters), tuple(terms)))
                entries.append(entry)
        return {"name": sample.name, "data": nominal, "modifiers": entries}

    def _describe_modifier(self, modifier: Any, nominal: list[float]) -> tuple[dict[str, Any], Any, Any]:
        if isinstance(modifier, pdfs.StatError | pdfs.ShapeSys | pdfs.ShapeFactor):
            name, parameters, terms, kind = list_bin_parameters(_FORMAT, modifier, self.terms)
            errors = None
            if kind is not None:
                implied = [
                    abs(n) * (t.relative_error if t else 0.0) for n, t in zip(nominal, terms, strict=True)
                ]
                errors = (
                    implied
                    if isinstance(modifier, pdfs.ShapeFactor)
                    else np.asarray(modifier.errors, float).tolist()
                )
            return {"name": name, "type": _BIN_TYPES[kind], "data": errors}, parameters, terms
        if (
            isinstance(modifier, pdfs.NormFactor)
            and (factor := convert_to_expression(modifier.parameter)).op == "constant"
        ):
            parameter = Parameter(f"scale_{len(self.uses)}", factor.payload, fixed=True)
        else:
            parameter = get_parameter(_FORMAT, modifier)
        term, name, interpolation = (
            self.terms.pop_term(parameter),
            parameter.name,
            get_interpolation(modifier),
        )
        if term is not None and term.kind != "gaussian":
            raise build_modifier_error(_FORMAT, modifier, f"with a {term.kind} constraint")
        if isinstance(modifier, pdfs.NormFactor):
            name, kind, data = (name, "normfactor", None) if term is None else ("lumi", "lumi", None)
        elif isinstance(modifier, pdfs.NormSys) and interpolation == "code4":
            kind, data = "normsys", {"hi": float(modifier.up), "lo": float(modifier.down)}
        elif isinstance(modifier, pdfs.HistoSys) and interpolation == "code4p":
            up, down = np.array([modifier.up, modifier.down], float).tolist()
            kind, data = "histosys", {"hi_data": up, "lo_data": down}
        else:
            raise build_modifier_error(_FORMAT, modifier)
        if data is not None and (term is None or term.scale != 1):
            raise build_modifier_error(_FORMAT, modifier, "without a constraint of width 1")
        self.names[parameter] = name
        return {"name": name, "type": kind, "data": data}, [parameter], [term]


def _build_setting(name: str, uses: list[_Use]) -> dict[str, Any]:
    """Build the measurement's entry for the modifier `name`, if pyhf can share it as `uses` do."""
    kinds = {use.entry["type"].replace("histosys", "normsys") for use in uses}
    kind = min(kinds)
    groups: dict[str, list[_Use]] = defaultdict(list)  # only a staterror has own parameters in each channel
    for use in sorted(uses, key=lambda use: use.channel):
        groups[use.channel if kind == "staterror" else ""].append(use)
    parameters = [parameter for group in groups.values() for parameter in group[0].parameters]
    terms = [term for group in groups.values() for term in group[0].terms]
    is_consistent = all(
        len({tuple(map(id, use.parameters)) for use in group}) == 1 for group in groups.values()
    )
    if (
        len(kinds) > 1
        or not is_consistent
        or len(set(parameters)) < len(parameters)
        or (kind == "shapesys" and uses[1:])
    ):
        raise InputError(
            f"{_FORMAT} cannot express how the samples share {name!r}: it has one constrained normalisation "
            "factor, shares Gaussian factors of bins only within a channel, and Poisson ones not at all. Use "
            "format='hs3'."
        )
    setting: dict[str, Any] = {"name": name, "inits": [p.value for p in parameters]}
    setting["bounds"] = list(map(_get_finite_bounds, parameters))
    if kind not in ("normfactor", "shapefactor"):
        if any(term is None and not p.fixed for p, term in zip(parameters, terms, strict=True)):
            raise InputError(f"{_FORMAT} cannot constrain only some bins of {name!r}. Use format='hs3'.")
        setting["auxdata"] = [term.mean if term else 1.0 for term in terms]
        if kind != "normsys":
            setting["factors" if kind == "shapesys" else "sigmas"] = [
                term.scale if term else 1.0 for term in terms
            ]
    is_fixed = np.array([parameter.fixed for parameter in parameters])
    if is_fixed.all() or not is_fixed.any():
        return setting | {"fixed": bool(is_fixed[0])}
    if kind == "shapefactor" or not _encode_fixed_bins(list(groups.values())):
        raise InputError(f"{_FORMAT} cannot fix only these bins of {name!r}. Use format='hs3'.")
    return setting


def _encode_fixed_bins(groups: list[list[_Use]]) -> bool:
    """Set the errors of fixed bins to 0, as pyhf expects, and return whether the others stay free."""
    is_valid = True
    for group in groups:
        is_fixed = np.array([parameter.fixed for parameter in group[0].parameters])
        for use in group:
            use.entry["data"] = np.where(is_fixed, 0.0, use.entry["data"]).tolist()
        errors = combine_relative_errors([use.nominal for use in group], [use.entry["data"] for use in group])
        is_valid &= np.array_equal(errors == 0, is_fixed)
    return is_valid


def _get_finite_bounds(parameter: Parameter) -> list[float]:
    distance = _OPEN_BOUND_FACTOR * max(1.0, abs(parameter.value))
    return [b if math.isfinite(b) else parameter.value + math.copysign(distance, b) for b in parameter.bounds]
