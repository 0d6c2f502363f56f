"""The model of a pyhf workspace, with the conventions of pyhf 0.7."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit import pdfs
from fitkit.errors import InputError
from fitkit.formats.declarations import (
    BinnedChannel,
    Declarations,
    combine_relative_errors,
    validate_length,
    validate_unique_names,
)
from fitkit.formats.pyhf import schema
from fitkit.formats.pyhf.modifier_index import ModifierIndex
from fitkit.formats.sources import decode_json, prefix_errors, select_by_name
from fitkit.formats.workspace import Workspace
from fitkit.graph import Parameter
from fitkit.pdfs.histfactory.modifier_list import ModifierList
lazy from fitkit.formats.pyhf.patches import apply_patches

#: The default initial value and bounds of the parameters of each modifier, and the keys of its constraint.
_DEFAULTS: frozendict[str, tuple[float, tuple[float, float], tuple[str, ...]]] = frozendict({
    "normfactor": (1.0, (0.0, 10.0), ()),
    "shapefactor": (1.0, (0.0, 10.0), ()),
    "lumi": (1.0, (0.0, 10.0), ("auxdata", "sigmas")),
    "normsys": (0.0, (-5.0, 5.0), ("auxdata", "sigmas")),
    "staterror": (1.0, (1e-10, 10.0), ("auxdata", "sigmas")),
    "shapesys": (1.0, (1e-10, 10.0), ("auxdata", "factors")),
})  # fmt: skip
_PER_BIN_TYPES = ("staterror", "shapesys", "shapefactor")


def read_pyhf(
    content: bytes, measurement: str | None = None, patch: Any = None, patch_name: str | None = None
) -> Workspace:
    paths = [] if patch is None else patch if isinstance(patch, list | tuple) else [patch]
    source = apply_patches(content, paths, patch_name) if paths or patch_name else content
    document: schema.Document = decode_json(source, schema.Document, "pyhf JSON")
    for kind in ("channel", "observation", "measurement"):
        validate_unique_names([item.name for item in getattr(document, f"{kind}s")], kind)
    config = select_by_name({m.name: m.config for m in document.measurements}, measurement, "measurement")
    reader = _Reader(document.channels, config.parameters)
    observations = {observation.name: observation.data for observation in document.observations}
    channels = {}
    for name, samples in reader.build_samples().items():
        counts = select_by_name(observations, name, "observation")
        channels[name] = BinnedChannel(samples, counts, np.arange(len(samples[0].nominal) + 1.0))
    # A background-only workspace names a parameter of interest that only its patches define. A name that
    # differs from an existing one only in case or punctuation is a mistake, which `Workspace` reports.
    has_poi = config.poi in reader.parameters or _simplify_name(config.poi) in map(
        _simplify_name, reader.parameters
    )
    return reader.build_workspace(channels, [config.poi] if has_poi else [])


def _simplify_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


class _Reader(Declarations):
    def __init__(self, channels: Sequence[schema.Channel], settings: Sequence[schema.Setting]) -> None:
        super().__init__()
        validate_unique_names([setting.name for setting in settings], "parameter of the measurement")
        self._overrides = {setting.name: setting for setting in settings}
        self._index = index = ModifierIndex(channels)
        #: The parameters of the per-bin modifiers, by their name and that of the channel.
        self._bin_parameters: dict[tuple[str, str], list[Parameter]] = {}
        #: For each per-bin modifier, its samples and errors by channel.
        uses: dict[str, dict[str, list[tuple[list[float], Any]]]] = defaultdict(lambda: defaultdict(list))
        for row, modifier in index.select_modifiers(*_PER_BIN_TYPES):
            channel, sample = index.samples[row]
            with index.prefix_errors(row):
                validate_length(modifier.data or sample.data, len(sample.data), f"Modifier {modifier.name!r}")
            uses[modifier.name][channel].append((sample.data, modifier.data))
        for name, kind in index.kinds.items():
            with prefix_errors(f"Modifier {name!r}"):
                if name in uses:
                    self._declare_bin_parameters(name, kind, uses[name])
                else:
                    self._declare_scalar_parameter(name, kind)

    def _declare_scalar_parameter(self, name: str, kind: str) -> None:
        defaults = {"auxdata": [0.0], "sigmas": [1.0]} if kind == "normsys" else {}
        self._declare_parameters(name, kind, [name], [False], defaults)

    def _declare_bin_parameters(self, name: str, kind: str, uses: dict[str, list[Any]]) -> None:
        lengths = {channel: len(uses[channel][0][0]) for channel in sorted(uses)}
        if kind == "shapefactor":
            if len(set(lengths.values())) > 1:
                raise InputError(f"Its channels must have equal numbers of bins, but have {lengths!s:.200}.")
            count = max(lengths.values())
            parameters = self._declare_parameters(name, kind, _list_names(name, count), [False] * count, {})
            self._bin_parameters |= {(name, channel): parameters for channel in uses}
            return
        if kind == "shapesys" and sum(map(len, uses.values())) > 1:
            raise InputError(
                "A shapesys belongs to one sample, but several have it. Rename it in the others."
            )
        if any(len(errors) == 0 or min(errors) < 0 for samples in uses.values() for _, errors in samples):
            raise InputError("Its data must be one absolute error of at least 0 for each bin.")
        sigmas = np.concatenate([combine_relative_errors(*zip(*uses[c], strict=True)) for c in lengths])
        is_fixed = ~((sigmas > 1e-100) & (sigmas < 1e100))
        sigmas[is_fixed] = 1
        defaults = {"auxdata": np.ones(len(sigmas)), "sigmas": sigmas}
        if kind == "shapesys":
            defaults = dict.fromkeys(("auxdata", "factors"), sigmas**-2)
        parameters = self._declare_parameters(
            name, kind, _list_names(name, len(sigmas)), is_fixed.tolist(), defaults
        )
        for channel, length in lengths.items():  # the bins of all channels are numbered consecutively
            self._bin_parameters[name, channel], parameters = parameters[:length], parameters[length:]

    def _declare_parameters(
        self, name: str, kind: str, names: list[str], is_fixed: list[bool], defaults: dict[str, Any]
    ) -> list[Parameter]:
        """Create the parameters `names` of the modifier `name`, with the measurement's overrides."""
        (initial, bounds, constraint_keys), count = _DEFAULTS[kind], len(names)
        columns = {"inits": [initial] * count, "bounds": [bounds] * count, **defaults}
        if (setting := self._overrides.get(name)) is not None:
            is_fixed = is_fixed if setting.fixed is None else [setting.fixed] * count
            for key in ("inits", "bounds", "auxdata", "sigmas", "factors"):
                if (values := getattr(setting, key)) is not None:
                    if key not in ("inits", "bounds", *constraint_keys):
                        raise InputError(f"The measurement sets {key!r}, which a {kind} lacks.")
                    validate_length(values, count, f"The measurement's {key!r}")
                    columns[key] = values
        if kind == "lumi" and not columns.keys() >= set(constraint_keys):
            raise InputError("A lumi modifier needs 'auxdata' and 'sigmas' in the measurement. Add them.")
        parameters = []
        for index, parameter_name in enumerate(names):
            if parameter_name in self.parameters:
                raise InputError(f"Another modifier has the parameter {parameter_name!r} too. Rename one.")
            parameter = self.declare_parameter(
                parameter_name, columns["inits"][index], columns["bounds"][index], is_fixed[index]
            )
            parameters.append(parameter)
            if constraint_keys:
                add = self.add_poisson_constraint if kind == "shapesys" else self.add_gaussian_constraint
                add(parameter, columns[constraint_keys[0]][index], columns[constraint_keys[1]][index])
        return parameters

    def build_samples(self) -> dict[str, list[pdfs.Sample]]:
        """Build the samples of each channel."""
        index, samples = self._index, defaultdict(list)
        tables = index.build_tables(self.parameters)
        others: list[list[Any]] = [[] for _ in tables]
        for row, modifier in index.select_modifiers("normfactor", "lumi", *_PER_BIN_TYPES):
            others[row].append(self._build_modifier(modifier, index.samples[row][0]))
        for row, (channel, sample) in enumerate(index.samples):
            modifiers = ModifierList(tables[row], others[row], index.get_types(row))
            with index.prefix_errors(row):
                samples[channel].append(pdfs.Sample(sample.name, sample.data, modifiers))
        return samples

    def _build_modifier(self, modifier: schema.Modifier, channel: str) -> Any:
        kind: str = modifier.type
        if kind in ("normfactor", "lumi"):
            return (pdfs.Lumi if kind == "lumi" else pdfs.NormFactor)(self.parameters[modifier.name])
        parameters = self._bin_parameters[modifier.name, channel]
        if kind == "shapefactor":
            return pdfs.ShapeFactor(parameters)
        return (pdfs.StatError if kind == "staterror" else pdfs.ShapeSys)(parameters, modifier.data)


def _list_names(name: str, count: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(count)]
