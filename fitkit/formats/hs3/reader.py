"""The selection of a likelihood in an HS3 document, and its channels and data."""

import collections
import itertools
import re
from typing import Any

import msgspec
import numpy as np

from fitkit.data import Dataset, Histogram
from fitkit.errors import InputError
from fitkit.formats.declarations import build_observation, validate_length, validate_unique_names
from fitkit.formats.hs3 import schema
from fitkit.formats.hs3.constraints import add_named_constraint
from fitkit.formats.hs3.distributions import DistributionScope, build_histogram
from fitkit.formats.hs3.histfactory import build_channel
from fitkit.formats.hs3.namespace import Namespace, Scope, index_entries
from fitkit.formats.sources import decode_json, prefix_errors, select_by_name
from fitkit.formats.workspace import Workspace
from fitkit.graph import Observable
from fitkit.pdfs import PDF, Channel, Simultaneous

_MAX_INFERRED_LIKELIHOODS = 1000
#: ROOT 6.40 exports the type "binsampling", but imports "binsampling_dist".
_BINNED_TYPES = ("histfactory_dist", "binsampling_dist", "binsampling")


def read_hs3(content: bytes, measurement: str | None = None) -> Workspace:
    try:
        return _build_workspace(decode_json(content, schema.Document, "HS3"), measurement)
    except RecursionError:
        raise InputError("The formulae and definitions are nested too deeply. Flatten them.") from None


def _build_workspace(document: schema.Document, measurement: str | None) -> Workspace:
    analysis, likelihood = _select_analysis(document, measurement)
    namespace, datasets = Namespace(document, analysis), index_entries(document.data, "dataset")
    validate_length(likelihood.data, len(likelihood.distributions), f"'data' of {likelihood.name!r}")
    models: dict[str, PDF] = {}
    data: dict[str, Any] = {}
    uses_centres: set[bool] = set()
    labels = [namespace.get_original_name(name).removeprefix("model_") for name in likelihood.distributions]
    validate_unique_names(labels, "channel")
    for label, name, data_name in zip(labels, likelihood.distributions, likelihood.data, strict=True):
        with prefix_errors(f"The data {data_name!r}"):
            entry = select_by_name(datasets, data_name, "dataset")
            source = decode_json(entry, schema.BinnedData | schema.UnbinnedData, "HS3 data")
            observables = {axis.name: _build_observable(namespace, axis) for axis in source.axes}
            data[label] = _build_data(source, [x.name for x in observables.values()])
        models[label], is_integrated = _build_model(DistributionScope(namespace, observables), name)
        if isinstance(channel := models[label], Channel):
            with prefix_errors(f"The data {data_name!r}"):
                data[label] = _convert_to_counts(data[label], channel)
        elif isinstance(data[label], Histogram):
            uses_centres.add(not is_integrated)
    if len(uses_centres) > 1:
        raise InputError("A binsampling_dist in only some of the binned channels is unsupported.")
    for name in likelihood.aux_distributions:
        add_named_constraint(Scope(namespace, {}), name)
    constraints = [
        *namespace.build_constraints(),
        *(c for c in namespace.named_constraints.values() if c is not None),
    ]
    pois = list(map(namespace.get_original_name, analysis.parameters_of_interest))
    if len(models) == 1 and not isinstance(models[labels[0]], Channel):
        return Workspace(
            models[labels[0]].constrained(*constraints),
            data[labels[0]],
            pois,
            bin_centres=True in uses_centres,
        )
    return Workspace(
        Simultaneous(models).constrained(*constraints), data, pois, bin_centres=True in uses_centres
    )


def _select_analysis(
    document: schema.Document, name: str | None
) -> tuple[schema.Analysis, schema.Likelihood]:
    if not any("type" in entry for entry in document.distributions):
        raise InputError("No distribution has a 'type'. ROOT omits it for a class that it cannot export.")
    likelihoods = {item.name: item for item in document.likelihoods or _infer_likelihoods(document)}
    analyses = {analysis.name: analysis for analysis in document.analyses}
    used_names = {analysis.likelihood for analysis in document.analyses}
    analyses |= {
        key: schema.Analysis(key, key) for key in likelihoods if key not in used_names | analyses.keys()
    }
    if name is None and not document.likelihoods and len(analyses) > 1:
        raise InputError(f"The file defines no likelihood. Choose measurement= from {list(analyses)!s:.500}.")

    def is_asimov(analysis: schema.Analysis) -> bool:
        return any(
            "asimov" in d.lower() for d in select_by_name(likelihoods, analysis.likelihood, "likelihood").data
        )

    ordered = {analysis.name: analysis for analysis in sorted(analyses.values(), key=is_asimov)}
    selected = select_by_name(ordered, name, "analysis or likelihood with data")
    return selected, likelihoods[selected.likelihood]


def _infer_likelihoods(document: schema.Document) -> list[schema.Likelihood]:
    """Pair each distribution that no other one refers to with each dataset."""
    root = document.misc.ROOT_internal
    if root.combined_distributions:
        models = {
            name: combination.distributions for name, combination in root.combined_distributions.items()
        }
        datasets = {
            name: [f"{name}_{label}" for label in c.labels] for name, c in root.combined_datasets.items()
        }
    else:
        string_counts = collections.Counter(
            re.findall(r'"((?:[^"\\]|\\.)*)"', msgspec.json.encode(document.distributions).decode())
        )
        models = {
            name: [name]
            for name, entry in index_entries(document.distributions, "distribution").items()
            if string_counts[name] == 1 and "_conv_" not in name and entry.get("type")
        }
        datasets = {name: [name] for name in index_entries(document.data, "dataset")}
    pairs = itertools.islice(itertools.product(models, datasets), _MAX_INFERRED_LIKELIHOODS)
    return [
        schema.Likelihood(f"{model}_{data}", models[model], datasets[data])
        for model, data in pairs
        if models[model]
    ]


def _build_observable(namespace: Namespace, axis: schema.Variable) -> Observable:
    limits = (axis.edges[0], axis.edges[-1]) if axis.edges else (axis.min, axis.max)
    if limits == (None, None):
        limits = namespace.settings.get(axis.name, {}).get("limits", limits)
    return Observable(namespace.get_original_name(axis.name), *limits, unit=axis.unit)


def _build_data(source: schema.BinnedData | schema.UnbinnedData, names: list[str]) -> Dataset | Histogram:
    validate_length(source.axes, len(set(names)), "'axes', whose names must differ,")
    if isinstance(source, schema.BinnedData):
        return build_histogram(source.axes, source, names)
    for row in source.entries:
        validate_length(row, len(names), "An entry")
    return Dataset(
        dict(zip(names, np.reshape(source.entries, (-1, len(names))).T, strict=True)), source.weights
    )


def _convert_to_counts(data: Dataset | Histogram, channel: Channel) -> Histogram:
    """Return `data` in the bins of `channel`. HistFactory treats any content as a Poisson count."""
    (x,) = channel.observables
    histogram = data.binned(x, channel.edges) if isinstance(data, Dataset) else data
    observation = build_observation(np.asarray(histogram.counts).ravel(), channel.edges)
    if histogram.ndim > 1 or not np.allclose(histogram.edges[0], channel.edges, rtol=1e-6, atol=0):
        raise InputError(
            f"Their edges are {histogram.edges!s:.200}, but the model's are {channel.edges!s:.200}."
        )
    return observation


def _build_model(scope: DistributionScope, name: str) -> tuple[PDF, bool]:
    """Build the distribution of a channel, and return whether the file integrates it over the bins."""
    namespace = scope.namespace
    entry = select_by_name(namespace.distributions, name, "distribution")
    if entry.get("type") == "histfactory_dist":
        with namespace.enter_definition(name):
            return build_channel(scope, entry), True
    if entry.get("type") in _BINNED_TYPES:
        with namespace.enter_definition(name):
            return scope.resolve_pdf(str(entry.get("pdf"))), True
    if entry.get("type") == "product_dist":
        factors = decode_json(entry.get("factors"), list[str], f"the factors of {name!r}")
        binned = [f for f in factors if namespace.distributions.get(f, {}).get("type") in _BINNED_TYPES]
        if len(binned) == 1:  # the other factors must be constraints
            with namespace.enter_definition(name):
                for factor in factors:
                    if factor != binned[0]:
                        add_named_constraint(scope, factor)
                return _build_model(scope, binned[0])
    return scope.resolve_pdf(name), False
