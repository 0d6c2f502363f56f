"""The parameters and constraints that a reader collects from a file."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.costs import Constraint, CostFunction, PoissonConstraint
from fitkit.data import Histogram
from fitkit.errors import InputError
from fitkit.formats.sources import prefix_errors
from fitkit.formats.workspace import Workspace
from fitkit.graph import Array, Expression, Observable, Parameter
from fitkit.graph.parameter import Limits
from fitkit.pdfs import Channel, Sample, Simultaneous


class BinnedChannel(NamedTuple):
    """The prediction and the observed counts of one channel."""

    samples: list[Sample]
    counts: Any
    edges: Array


class Declarations:
    """Creates each parameter and each of its constraints once, however many modifiers refer to it."""

    def __init__(self, settings: Mapping[str, Mapping[str, Any]] = frozendict()) -> None:
        #: For each name, the arguments of `declare_parameter` that the file overrides.
        self.settings = settings
        self.parameters: dict[str, Parameter] = {}
        self._gaussian_terms: dict[Expression, tuple[float, float]] = {}
        self._poisson_terms: dict[Expression, tuple[float, float]] = {}

    def declare_parameter(
        self, name: str, value: float | None, limits: Limits = (None, None), fixed: bool = False
    ) -> Parameter:
        """Return the parameter `name`. The other arguments apply only to the first call for that name."""
        if name not in self.parameters:
            if name in self.settings:
                defaults: dict[str, Any] = {"name": name, "value": value, "limits": limits, "fixed": fixed}
                self.parameters[name] = _create_parameter(**{**defaults, **self.settings[name]})
            else:
                self.parameters[name] = _create_parameter(name, value, limits, fixed)
        return self.parameters[name]

    def add_gaussian_constraint(self, parameter: Expression, mean: float, sigma: float) -> None:
        if not sigma > 0:
            raise InputError(f"The constraint on {parameter} needs a positive sigma, not {sigma:g}.")
        self._gaussian_terms.setdefault(parameter, (mean, sigma))

    def add_poisson_constraint(self, parameter: Expression, observed: float, scale: float = 1.0) -> None:
        self._poisson_terms.setdefault(parameter, (observed, scale))

    def declare_pull(self, name: str, limit: float) -> Parameter:
        """Return a parameter in [-limit, limit] with the constraint 0 ± 1."""
        parameter = self.declare_parameter(name, 0.0, (-limit, limit))
        self.add_gaussian_constraint(parameter, 0.0, 1.0)
        return parameter

    def declare_gammas(
        self, names: Sequence[str], relative_errors: Array, constraint: str, threshold: float = 0.0
    ) -> list[Parameter]:
        """Return ROOT's factors of bins with a "gaussian" or "poisson" `constraint`.

        A factor is fixed if its relative error is zero or below `threshold`. The setting `nom_NAME` is
        its auxiliary measurement.
        """
        parameters = []
        for name, sigma in zip(names, relative_errors.tolist(), strict=True):
            if not 1e-100 < sigma < 1e100:
                parameters.append(self.declare_parameter(name, 1.0, (0.0, None), fixed=True))
                continue
            parameters.append(
                gamma := self.declare_parameter(name, 1.0, (0.0, 1 + 5 * sigma), sigma < threshold)
            )
            auxiliary = self.settings.get(f"nom_{name}", {})
            if constraint == "gaussian":
                self.add_gaussian_constraint(gamma, auxiliary.get("value", 1.0), sigma)
            else:
                self.add_poisson_constraint(gamma, auxiliary.get("value", sigma**-2), sigma**-2)
        return parameters

    def build_constraints(self) -> list[CostFunction]:
        constraints: list[CostFunction] = []
        if terms := self._gaussian_terms:
            means, sigmas = np.array(list(terms.values())).T
            constraints.append(Constraint(list(terms), means, sigmas))
        if terms := self._poisson_terms:
            counts, scales = np.array(list(terms.values())).T
            constraints.append(PoissonConstraint(list(terms), counts, scale=scales))
        return constraints

    def build_workspace(self, channels: Mapping[str, BinnedChannel], pois: Sequence[str]) -> Workspace:
        models, data = {}, {}
        for label, (samples, counts, edges) in channels.items():
            with prefix_errors(f"Channel {label!r}"):
                data[label] = build_observation(counts, edges)
                models[label] = Channel(Observable(f"obs_x_{label}", edges[0], edges[-1]), samples, edges)
        return Workspace(Simultaneous(models).constrained(*self.build_constraints()), data, pois)


def _create_parameter(name: str, value: float | None, limits: Limits, fixed: bool) -> Parameter:
    low, high = limits
    if low is not None and low == high and value in (None, low):
        return Parameter(name, low, fixed=True)
    is_outside = value is not None and (
        (low is not None and value < low) or (high is not None and value > high)
    )
    return Parameter(name, value, None if fixed and is_outside else limits, fixed=fixed)


def build_observation(counts: Any, edges: Array) -> Histogram:
    """Build the data of a channel, whose contents are Poisson counts even if they are not integers."""
    if len(counts) != len(edges) - 1 or min(counts, default=-1) < 0:
        raise InputError(
            f"The observation must have {len(edges) - 1} counts of at least 0, but is {counts!s:.200}."
        )
    return Histogram(counts, edges)


def combine_relative_errors(yields: Sequence[Any], errors: Sequence[Any]) -> Array:
    """Compute √(Σ error²) / Σ yield over the samples for each bin, or 0 where that sum is not positive."""
    total = np.add.reduce(yields, dtype=float)
    with np.errstate(all="ignore"):
        return np.asarray(np.where(total > 0, np.sqrt(np.add.reduce(np.square(errors))) / total, 0.0))


def validate_unique_names(names: Sequence[str], kind: str) -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name, count in collections.Counter(names).items() if count > 1)
        raise InputError(f"The {kind} {repeated!r:.100} occurs more than once. Rename or remove one.")


def validate_length(values: Any, expected_length: int, label: str) -> None:
    if len(values) != expected_length:
        raise InputError(f"{label:.200} has {len(values)} values, but needs {expected_length}.")
