"""HistFactory models with the standard parameters and constraints."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.costs.constraints import Constraint, PoissonConstraint
from fitkit.errors import InputError
from fitkit.graph import Array, Observable, Parameter
from fitkit.graph.arrays import ParameterArray
from fitkit.graph.parameter import get_name
from fitkit.pdfs import Simultaneous
from fitkit.pdfs.histfactory import AutoMCStats, Channel, Lumi, Modifier, NormFactor, Sample, ShapeFactor
from fitkit.pdfs.histfactory.modifiers import BinModifier, ErrorModifier, StatError

#: The distribution of the auxiliary measurement of a parameter: (type, mean, standard deviation).
type _Prior = tuple[str, float, float]


def build_histfactory(
    channels: Mapping[Hashable, Sequence[Sample]],
    *,
    edges: Mapping[Hashable, Any] = frozendict(),
    constraints: Sequence[Any] = (),
    unconstrained: Iterable[str | Parameter] = (),
) -> Simultaneous:
    """Build a model of several channels, with the parameters and constraints that its modifiers imply.

    A modifier whose `parameter` is a name gets the parameter below, which all modifiers of that name share.
    The constraint also applies to a `Parameter` or `ParameterArray` that you pass, but not inside a formula.

    ======================================  =========  ==============  =======================================
    Modifier                                Start      Limits          Constraint
    ======================================  =========  ==============  =======================================
    `NormFactor`                            1          none            none
    `ShapeFactor`                           1 per bin  at least 0      none
    `Lumi`                                  1          at least 0      1 ± error
    `NormSys`, `HistoSys`, `TemplateMorph`  0          none            0 ± 1
    `AutoMCStats`                           0 per bin  none            0 ± 1
    `StatError`, `ShapeSys`                 1 per bin  at least 1e-10  1 ± relative error, Gaussian or Poisson
    ======================================  =========  ==============  =======================================

    Parameters
    ----------
    channels : mapping
        The list of `Sample` for each label.
    edges : mapping, optional
        The bin edges for some labels. The default is 0, 1, 2 and so on. Each observable is called "x".
    constraints : sequence of constraints, optional
        Further constraints. They replace the standard ones of all parameters that they contain.
    unconstrained : sequence of str or Parameter, optional
        The parameters, or names of arrays, that get no standard constraint.

    Returns
    -------
    Simultaneous
        A `Channel` for each label, with the constraints. Fit it to a mapping from labels to histograms.

    Examples
    --------
    >>> import fitkit as fk
    >>> signal = fk.Sample("signal", [5, 10], [fk.NormFactor("mu")])
    >>> background = fk.Sample("background", [50, 60], [fk.ShapeSys("gamma", [5, 12])])
    >>> model = fk.build_histfactory({"SR": [signal, background]})
    >>> result = fk.fit(model, {"SR": fk.Histogram([55, 70], [0, 1, 2])})
    >>> round(result.values["mu"], 6), round(result.errors["mu"], 3)
    (1.0, 1.132)
    """
    if not isinstance(channels, Mapping) or not isinstance(edges, Mapping):
        raise InputError(
            "Write build_histfactory({label: [samples]}, edges={label: edges}), but the arguments are "
            f"{channels!r:.60} and {edges!r:.60}."
        )
    resolver, pdfs = _Resolver(constraints), {}
    for label, samples in channels.items():
        try:
            pdfs[label] = resolver.build_channel(label, samples, edges.get(label))
        except InputError as error:
            raise InputError(f"Channel {label!r}: {error}") from None
    model = Simultaneous(pdfs)
    model.validate_labels(edges, "edges")
    return model.constrained(*constraints, *resolver.build_constraints(unconstrained))


class _Resolver:
    """Replaces names with parameters, and collects the standard constraints."""

    def __init__(self, constraints: Sequence[Any]) -> None:
        self._constrained = {p.name: p for c in constraints for p in getattr(c, "parameters", ())}
        self._by_name: dict[str, Any] = {}
        self._priors: dict[Parameter, _Prior | None] = {}
        #: For each γ, its bin and constraint type, and the sums of the nominal yields and squared errors.
        self._error_sums: dict[Parameter, tuple[Any, float, float]] = {}
        self._created: set[Parameter] = set()

    def build_channel(self, label: Hashable, samples: Any, edges: Any) -> Channel:
        samples = list(samples) if np.iterable(samples) else [samples]
        if not samples or not all(isinstance(sample, Sample) for sample in samples):
            raise InputError(f"expected a list of fk.Sample, but got {samples!r:.80}.")
        edges = np.arange(len(samples[0].nominal) + 1.0) if edges is None else np.ravel(edges)
        resolved = [
            attrs.evolve(sample, modifiers=[self._resolve_modifier(m, sample) for m in sample.modifiers])
            for sample in samples
        ]
        channel = Channel(Observable("x", edges[0], edges[-1]), resolved, edges)
        for sample in resolved:
            for modifier in sample.modifiers:
                self._record_priors(modifier, sample, label)
        return channel

    def _resolve_modifier(self, modifier: Modifier, sample: Sample) -> Modifier:
        if not isinstance(name := modifier.parameter, str):
            return modifier
        if name not in self._by_name:
            self._by_name[name] = self._create_parameter(name, modifier, len(sample.nominal))
        return attrs.evolve(modifier, parameter=self._by_name[name])

    def _create_parameter(self, name: str, modifier: Modifier, bin_count: int) -> Any:
        if name in self._constrained:
            return self._constrained[name]
        if isinstance(modifier, NormFactor):
            return Parameter(name, 1.0, (0, None) if isinstance(modifier, Lumi) else None)
        if not isinstance(modifier, BinModifier):
            return Parameter(name, 0.0)
        if isinstance(modifier, AutoMCStats):
            return ParameterArray(name, np.zeros(bin_count))
        array = ParameterArray(
            name, np.ones(bin_count), (0 if isinstance(modifier, ShapeFactor) else 1e-10, None)
        )
        self._created.update(array.parameters)
        return array

    def _record_priors(self, modifier: Modifier, sample: Sample, label: Hashable) -> None:
        prior: _Prior | None = ("gaussian", 0.0, 1.0)
        if isinstance(modifier, Lumi) and modifier.error is not None:
            prior = "gaussian", 1.0, modifier.error
        elif isinstance(modifier, NormFactor | ShapeFactor):
            prior = None
        elif isinstance(modifier, ErrorModifier) and not isinstance(modifier, AutoMCStats):
            self._record_errors(modifier, sample, label)
            return
        for scalar in modifier.scalars:
            if isinstance(scalar, Parameter) and self._priors.setdefault(scalar, prior) != prior:
                raise InputError(
                    f"Sample {sample.name!r}: {modifier.label} implies another constraint on {scalar.name!r} "
                    "than an earlier modifier. Use two parameters, or build each fk.Channel yourself."
                )

    def _record_errors(self, modifier: Any, sample: Sample, label: Hashable) -> None:
        owner = label, None if isinstance(modifier, StatError) else sample.name, modifier.constraint
        rows = zip(modifier.scalars, sample.nominal.tolist(), modifier.errors.tolist(), strict=False)
        for scalar, nominal, error in rows:
            if isinstance(scalar, Parameter):
                first_owner, total, variance = self._error_sums.get(scalar, (owner, 0.0, 0.0))
                if first_owner != owner:
                    raise InputError(
                        f"Sample {sample.name!r}: {scalar.name!r} already has other errors. Only a "
                        "StatError can be shared, by the samples of one channel and with one constraint type."
                    )
                self._error_sums[scalar] = owner, total + nominal, variance + error**2

    def build_constraints(self, unconstrained: Iterable[str | Parameter]) -> list[Any]:
        priors = dict(self._priors)
        for parameter, (owner, total, variance) in self._error_sums.items():
            if total and variance:
                priors[parameter] = owner[2], 1.0, variance**0.5 / abs(total)
            else:
                parameter.fixed |= parameter in self._created
                priors[parameter] = None if parameter.fixed else ("gaussian", 1.0, 1.0)
        excluded = {*self._constrained, *map(get_name, unconstrained)}
        if unknown := excluded - {*self._constrained, *self._by_name, *(p.name for p in priors)}:
            raise InputError(f"unconstrained lists {sorted(unknown)}, but no modifier has such a parameter.")
        constraints: list[Any] = []
        for kind in ("gaussian", "poisson"):
            selected = {
                p: prior[1:]
                for p, prior in priors.items()
                if prior and prior[0] == kind and excluded.isdisjoint([p.name, p.name.partition("[")[0]])
            }
            if selected:
                constraints.append(
                    _build_constraint(kind, list(selected), *np.array(list(selected.values())).T)
                )
        return constraints


def _build_constraint(kind: str, parameters: list[Parameter], means: Array, sigmas: Array) -> Any:
    if kind == "gaussian":
        return Constraint(parameters, means, sigmas)
    return PoissonConstraint(parameters, sigmas**-2, scale=sigmas**-2)
