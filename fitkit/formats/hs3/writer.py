"""A workspace as an HS3 document that ROOT can import."""

import math
from typing import Any

import numpy as np

from fitkit import pdfs
from fitkit.data import Dataset, Histogram
from fitkit.errors import InputError
from fitkit.formats.constraint_terms import ConstraintTerms
from fitkit.formats.declarations import combine_relative_errors
from fitkit.formats.hs3.distribution_writer import DistributionWriter
from fitkit.formats.modifiers import (
    build_modifier_error,
    get_interpolation,
    get_parameter,
    list_bin_parameters,
    validate_floor,
)
from fitkit.formats.sources import prefix_errors
from fitkit.formats.workspace import Workspace
from fitkit.graph import Expression, Parameter, convert_to_expression
from fitkit.pdfs.histfactory.interpolation import build_norm_response
from fitkit.version import __version__

_INTERPOLATION_CODES = frozendict(code1=1, code4=4)


def build_hs3_document(workspace: Workspace) -> dict[str, Any]:
    writer, channels = _Writer(workspace), workspace.list_channels()
    for parameter in workspace.model.parameters:
        writer.define_variable(parameter)
    descriptions, data = {}, []
    for label, (model, cost) in channels.items():
        with prefix_errors(f"Channel {label!r}"):
            if not isinstance(cost.data, Dataset | Histogram):
                raise InputError(
                    f"Data of the type {type(cost.data).__name__} cannot be written. Use a Dataset."
                )
            writer.start_channel()
            name = writer.encode_name(f"model_{label}")
            is_integrated = isinstance(cost.data, Histogram) and not workspace.bin_centres
            descriptions[name] = writer.describe_channel(model, is_integrated)
            data.append(
                {
                    "name": f"obsData_{name.removeprefix('model_')}",
                    **writer.describe_data(cost.data, model.observables),
                }
            )
    # The constraints that no modifier implies are factors of the first channel.
    constraints = [*map(writer.write_term, writer.terms.remaining)]
    constraints += map(writer.write_correlated_constraint, writer.terms.correlated)
    for name, (hs3_type, keys) in descriptions.items():
        if constraints:
            factor = writer.add_distribution(writer.reserve_name(f"{name}_data"), hs3_type, **keys)
            hs3_type, keys, constraints = "product_dist", {"factors": [factor, *constraints]}, []
        writer.add_distribution(name, hs3_type, **keys)
    pois = [writer.define_variable(workspace.parameters[name]) for name in workspace.pois]
    nuisances = {writer.define_variable(p) for p in workspace.model.free_parameters} - set(pois)
    domains = {
        f"simPdf_obsData_{role}": [axis for axis in writer.ranges if axis["name"] in names]
        for role, names in (
            ("parameters_of_interest", set(pois)),
            ("nuisance_parameters", nuisances),
            ("global_observables", set(writer.global_observables)),
        )
        if names
    }
    likelihood = {
        "name": "simPdf_obsData",
        "distributions": list(descriptions),
        "data": [d["name"] for d in data],
    }
    analysis = {"likelihood": "simPdf_obsData", "parameters_of_interest": pois, "domains": list(domains)}
    return {
        "metadata": {"hs3_version": "0.2", "packages": [{"name": "fitkit", "version": __version__}]},
        "distributions": writer.distributions,
        "functions": writer.functions,
        "data": data,
        "likelihoods": [likelihood],
        "analyses": [{"name": "simPdf_obsData", **analysis}],
        "domains": [
            {"name": name, "type": "product_domain", "axes": axes}
            for name, axes in {"default_domain": writer.ranges, **domains}.items()
        ],
        "parameter_points": [{"name": "default_values", "parameters": writer.values}],
        "misc": {
            "ROOT_internal": _build_root_annotations(list(descriptions), writer.distributions),
            "fitkit": {"names": writer.original_names, "clips_templates": writer.has_floor},
        },
    }


def _build_root_annotations(distributions: list[str], entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Give the objects in ROOT's workspace the names and attributes that hist2workspace gives them."""
    labels = [name.removeprefix("model_") for name in distributions]
    # RooFit evaluates a wrong likelihood if a channel with the tag BinnedLikelihood is inside a product.
    types = {entry["name"]: entry["type"] for entry in entries}
    binned = [label for label in labels if types[f"model_{label}"] == "histfactory_dist"]
    category = {"index_cat": "channelCat", "indices": list(range(len(labels))), "labels": labels}
    return {
        "ModelConfigs": {"simPdf_obsData": {"mcName": "ModelConfig", "pdfName": "simPdf"}},
        "attributes": {
            f"{label}_model": {"tags": ["BinnedLikelihood", "GenerateBinned"]} for label in binned
        },
        "combined_datasets": {"obsData": category},
        "combined_distributions": {"simPdf": {"distributions": distributions, **category}},
    }


class _Writer(DistributionWriter):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.terms = ConstraintTerms(workspace.model)
        self.has_floor = False
        self._constraint_names: dict[Expression, str | None] = {}
        self._sample_names: dict[str, str] = {}
        self._has_measurement: set[Parameter] = set()

    def describe_channel(self, model: pdfs.PDF, is_integrated: bool) -> tuple[str, dict[str, Any]]:
        if isinstance(model, pdfs.Channel):
            axis = self.describe_axis(model.observables[0], model.edges)
            samples = self._describe_samples(model)
            keys: dict[str, Any] = {"axes": [axis], "samples": samples}
            for modifier in (
                m for sample in samples for m in sample["modifiers"] if m["type"] == "staterror"
            ):
                keys["staterror"] = {"constraint_type": modifier["constraint_type"]}  # ROOT imports only this
            return "histfactory_dist", keys
        if not is_integrated:
            return self.describe_pdf(model)
        if len(model.observables) > 1:
            raise InputError(
                "HS3 integrates over the bins of one axis only. Pass Workspace(..., bin_centres=True)."
            )
        keys = {"pdf": self.write_pdf(model), "observable": self.write_argument(model.observables[0])}
        return "binsampling_dist", {**keys, "epsilon": 1e-8}

    def _describe_samples(self, channel: pdfs.Channel) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        stat_uses = []
        for sample in channel.samples:
            if sample.name not in self._sample_names:
                self._sample_names[sample.name] = self.encode_name(sample.name)
            entry = {
                "name": self._sample_names[sample.name],
                "data": {"contents": _list_floats(sample.nominal)},
            }
            with prefix_errors(f"Sample {sample.name!r}"):
                validate_floor(sample)
                self.has_floor |= sample.floor is not None
                modifiers = list(map(self._describe_modifier, sample.modifiers))
            entries.append({**entry, "modifiers": modifiers})
            pairs = zip(sample.modifiers, modifiers, strict=True)
            stat_uses += [
                (entries[-1]["data"], m, d) for m, d in pairs if isinstance(m, pdfs.StatError) and "data" in d
            ]
        _convert_to_stat_errors(stat_uses)
        return entries

    def _describe_modifier(self, modifier: Any) -> dict[str, Any]:
        if isinstance(modifier, pdfs.StatError | pdfs.ShapeSys | pdfs.ShapeFactor):
            return self._describe_bin_factors(modifier)
        if isinstance(modifier, pdfs.AutoMCStats):
            raise build_modifier_error("HS3", modifier)
        argument, interpolation = convert_to_expression(modifier.parameter), get_interpolation(modifier)
        if isinstance(modifier, pdfs.NormFactor):
            return self._describe_factor(argument)
        if isinstance(modifier, pdfs.NormSys):
            if interpolation not in _INTERPOLATION_CODES or not isinstance(argument, Parameter):
                response = build_norm_response(argument, modifier.down, modifier.up, modifier.interpolation)
                return self._describe_factor(response)
            data: Any = {"hi": float(modifier.up), "lo": float(modifier.down)}
            keys = {"type": "normsys", "data": data, "interpolation": _INTERPOLATION_CODES[interpolation]}
        elif isinstance(modifier, pdfs.HistoSys) and interpolation == "code4p":
            data = {
                "hi": {"contents": _list_floats(modifier.up)},
                "lo": {"contents": _list_floats(modifier.down)},
            }
            keys = {"type": "histosys", "data": data}
        else:
            raise build_modifier_error("HS3", modifier)
        if "constraint_name" not in (names := self._describe_parameter(get_parameter("HS3", modifier))):
            raise build_modifier_error("HS3", modifier, "without a constraint")
        return keys | names

    def _describe_factor(self, factor: Expression) -> dict[str, Any]:
        if factor.op == "constant":
            factor = Parameter("scale", factor.payload, fixed=True)
        if not isinstance(factor, Parameter):
            return {"name": self.write_argument(factor), "type": "custom"}
        return {"type": "normfactor", **self._describe_parameter(factor)}

    def _describe_parameter(self, parameter: Parameter) -> dict[str, Any]:
        if parameter not in self._constraint_names:
            term = self.terms.pop_term(parameter)
            self._constraint_names[parameter] = None if term is None else self.write_term(term)
        name, constraint = self.define_variable(parameter), self._constraint_names[parameter]
        return {"name": name, "parameter": name, **({"constraint_name": constraint} if constraint else {})}

    def _describe_bin_factors(self, modifier: Any) -> dict[str, Any]:
        """Describe constrained factors as a shapesys, with a relative error of 0 for a free bin."""
        name, parameters, terms, kind = list_bin_parameters("HS3", modifier, self.terms)
        names = list(map(self.define_variable, parameters))
        for parameter, identifier, term in zip(parameters, names, terms, strict=True):
            if term is not None and parameter not in self._has_measurement:
                self._has_measurement.add(parameter)
                self.define_measurement(identifier, term.mean, 0.0 if kind == "poisson" else -math.inf)
        entry = {"name": self.reserve_name(f"{name}_factors"), "type": "shapefactor", "parameters": names}
        if kind is None:
            return entry
        return entry | {
            "type": "shapesys",
            "constraint_type": "Poisson" if kind == "poisson" else "Gauss",
            "data": {"vals": [0.0 if term is None else term.relative_error for term in terms]},
        }


def _convert_to_stat_errors(uses: list[tuple[dict[str, Any], Any, dict[str, Any]]]) -> None:
    """Turn the shapesys entries of a channel's `StatError`s into a staterror, if their errors agree."""
    if len({tuple(entry["parameters"]) for _, _, entry in uses}) != 1:
        return
    implied = combine_relative_errors(
        [data["contents"] for data, _, _ in uses], [m.errors for _, m, _ in uses]
    )
    if np.allclose(implied, uses[0][2]["data"]["vals"], rtol=1e-12, atol=0):
        for data, modifier, entry in uses:
            data["errors"] = _list_floats(modifier.errors)
            entry |= {"name": "staterror", "type": "staterror"}
            del entry["data"]


def _list_floats(values: Any) -> list[float]:
    return list(np.asarray(values, float).tolist())
