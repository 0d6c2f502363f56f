"""HS3's `histfactory_dist` as a `Channel`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fitkit import pdfs
from fitkit.errors import InputError
from fitkit.formats.declarations import combine_relative_errors, validate_length, validate_unique_names
from fitkit.formats.hs3 import schema
from fitkit.formats.hs3.constraints import add_named_constraint
from fitkit.formats.hs3.namespace import INTERPOLATIONS, Scope
from fitkit.formats.sources import decode_json, prefix_errors, select_by_name
from fitkit.graph import Expression

CONSTRAINT_TYPES = frozendict(Gauss="gaussian", Poisson="poisson")


def build_channel(scope: Scope, entry: Mapping[str, Any]) -> pdfs.Channel:
    channel: schema.HistFactory = decode_json(entry, schema.HistFactory, "a histfactory_dist")
    if len(channel.axes) != 1:
        raise InputError(f"A histfactory_dist with {len(channel.axes)} axes is unsupported. Flatten it.")
    validate_unique_names([sample.name for sample in channel.samples], "sample")
    for sample in channel.samples:
        with prefix_errors(f"Sample {sample.name!r}"):
            sample.data.validate_size(channel.axes[0].bin_count)
    x = select_by_name(scope.observables, channel.axes[0].name, "axis of the data")
    builder = _ModifierBuilder(scope, channel)
    return pdfs.Channel(x, list(map(builder.build_sample, channel.samples)), channel.axes[0].build_edges())


class _ModifierBuilder:
    def __init__(self, scope: Scope, channel: schema.HistFactory) -> None:
        self._scope, self._namespace, self._stat_options = scope, scope.namespace, channel.staterror
        self._label, self._bin_count = channel.name.removeprefix("model_"), channel.axes[0].bin_count
        uses = [(s.data, m) for s in channel.samples for m in s.modifiers if type(m) is schema.StatError]
        if len({(tuple(m.parameters), m.constraint_type) for _, m in uses}) > 1:
            raise InputError("Its staterror modifiers must have the same parameters and constraint_type.")
        if any(data.errors is None for data, _ in uses):
            raise InputError("A sample with a staterror needs 'errors' in its data.")
        self._stat_errors = combine_relative_errors(
            [d.contents for d, _ in uses], [d.errors for d, _ in uses]
        )

    def build_sample(self, sample: schema.Sample) -> pdfs.Sample:
        with prefix_errors(f"Sample {sample.name!r}"):
            codes = [m.interpolation for m in sample.modifiers if isinstance(m, schema.NormSys)]
            for code in codes:  # ROOT adds the shifts of the codes 0 and 2 instead of multiplying them
                if code not in INTERPOLATIONS or (code in (0, 2) and len(codes) > 1):
                    raise InputError(f"The interpolation {code} is unsupported here. Use 1, 4 or 5.")
            modifiers = [self._build_modifier(modifier, sample.data) for modifier in sample.modifiers]
            is_clipped = self._namespace.clips_templates and any(
                isinstance(m, pdfs.HistoSys) for m in modifiers
            )
            name = self._namespace.get_original_name(sample.name)
            return pdfs.Sample(name, sample.data.contents, modifiers, floor=0.0 if is_clipped else None)

    def _build_modifier(self, modifier: Any, data: schema.Contents) -> Any:
        match modifier:
            case schema.NormSys(data=factors):
                interpolation = INTERPOLATIONS[modifier.interpolation]
                return pdfs.NormSys(self._declare_pull(modifier), factors.lo, factors.hi, interpolation)
            case schema.HistoSys(data=templates):
                return pdfs.HistoSys(
                    self._declare_pull(modifier), templates.lo.contents, templates.hi.contents
                )
            case schema.NormFactor():
                if modifier.constraint_type and not modifier.constraint_name:
                    raise InputError(
                        f"The constraint of the normfactor {modifier.name!r} needs a constraint_name."
                    )
                factor = self._declare_parameter(modifier.parameter or modifier.name, 1.0, (-3.0, 5.0))
                if modifier.constraint_name:
                    add_named_constraint(self._scope, modifier.constraint_name)
                return pdfs.NormFactor(factor)
            case schema.Custom():
                if (factor := self._scope.resolve_value(modifier.name)).axes:
                    raise InputError(
                        f"The custom modifier {modifier.name!r} depends on the axis, which is unsupported."
                    )
                return pdfs.NormFactor(factor)
            case schema.StatError():
                constraint = CONSTRAINT_TYPES[modifier.constraint_type or self._stat_options.constraint_type]
                names = self._list_names(modifier.parameters, f"stat_{self._label}")
                threshold = self._stat_options.relThreshold
                gammas = self._namespace.declare_gammas(names, self._stat_errors, constraint, threshold)
                return pdfs.StatError(gammas, data.errors, constraint)
        names = self._list_names(modifier.parameters, modifier.name)
        # ROOT writes a ShapeFactor as a shapesys without errors.
        if type(modifier) is schema.ShapeFactor or not any(modifier.data.vals):
            is_fixed = type(modifier) is schema.ShapeSys
            return pdfs.ShapeFactor(
                [self._namespace.declare_parameter(n, 1.0, (0.0, 1000.0), is_fixed) for n in names]
            )
        validate_length(modifier.data.vals, self._bin_count, f"'vals' of {modifier.name!r}")
        constraint, errors = CONSTRAINT_TYPES[modifier.constraint_type], np.array(modifier.data.vals)
        gammas = self._namespace.declare_gammas(names, errors, constraint)
        return pdfs.ShapeSys(gammas, abs(errors * data.contents), constraint)

    def _list_names(self, names: list[str], stem: str) -> list[str]:
        names = names or [f"gamma_{stem}_bin_{index}" for index in range(self._bin_count)]
        validate_length(names, self._bin_count, f"'parameters' of {stem!r}")
        for name in self._namespace.functions.keys() & names:
            raise InputError(f"The function {name!r} as a parameter of {stem!r} is unsupported.")
        return names

    def _declare_parameter(self, name: str, value: float, limits: tuple[float, float]) -> Expression:
        """Resolve `name`, with ROOT's defaults for a parameter that the document does not define."""
        if name not in self._namespace.functions and name not in self._namespace.settings:
            return self._namespace.declare_parameter(name, value, limits)
        if name not in self._namespace.functions:
            self._namespace.declare_parameter(name, value)
        return self._scope.resolve_value(name)

    def _declare_pull(self, modifier: schema.ScalarModifier) -> Expression:
        name = modifier.parameter or f"alpha_{modifier.name}"
        parameter = self._declare_parameter(name, 0.0, (-5.0, 5.0))
        measured = self._namespace.declare_parameter(f"nom_{name}", 0.0, fixed=True)
        if modifier.constraint_name or f"{name}Constraint" in self._namespace.distributions:
            add_named_constraint(self._scope, modifier.constraint_name or f"{name}Constraint")
        else:
            self._namespace.add_gaussian_constraint(parameter, measured.value, 1.0)
        return parameter
