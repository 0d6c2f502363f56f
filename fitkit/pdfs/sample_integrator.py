"""`SampleIntegrator`, which normalises a density on a simulated sample."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.data import Dataset
from fitkit.errors import InputError
from fitkit.graph import Category, Observable
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import is_number
from fitkit.graph.parameter import get_name
from fitkit.pdfs.integration.sample_rule import SampleOrigin, SampleRule
from fitkit.pdfs.windows import find_observable

#: A sample is not uniform if the chi-square of a projection exceeds its mean by this many deviations.
_MAX_UNIFORMITY_PULL = 8


def _convert_sample(sample: Any) -> Dataset:
    return sample if isinstance(sample, Dataset) else Dataset(sample)


def _validate_volume(volume: Any) -> float | None:
    if volume is not None and not (is_number(volume) and 0 < volume < math.inf):
        raise InputError(f"SampleIntegrator: volume must be a positive number or None, not {volume!r:.60}.")
    return None if volume is None else float(volume)


def _convert_names(keys: Any) -> tuple[str, ...] | None:
    return None if keys is None else tuple(map(get_name, keys if isinstance(keys, list | tuple) else [keys]))


@attrs.frozen(eq=False, repr=False)
class SampleIntegrator:
    """Normalisation on a simulated sample: ∫ f = volume · Σ w f(event) / Σ w, in any number of dimensions.

    The density is relative to the weighted distribution of the sample, so a sample that has passed the
    selection supplies the phase space and the efficiency. Plots and toys use the same events, and a fit adds
    their statistical error to its covariance.

    Parameters
    ----------
    sample : Dataset
        The events, optionally weighted, or any input of `Dataset`. Events outside the ranges are ignored.
    volume : float, optional
        Declares that the weighted sample is uniform in a region of this volume. The default is the volume
        of the ranges. It affects a fit only in a sum with a component that is normalised differently.
    observables : list of Observable or str, optional
        The observables to integrate; the others are integrated numerically. The default is all, except
        discrete ones for which `sample` has no column.

    Examples
    --------
    >>> import fitkit as fk
    >>> x = fk.Observable("x", 0, 2)
    >>> model = fk.Generic(x, x, integrator=fk.SampleIntegrator({"x": [0.25, 0.75, 1.25, 1.75]}))
    >>> model.pdf(1.0)
    0.5
    """

    sample: Dataset = attrs.field(converter=_convert_sample)
    volume: float | None = attrs.field(default=None, kw_only=True, converter=_validate_volume)
    observables: tuple[str, ...] | None = attrs.field(default=None, kw_only=True, converter=_convert_names)

    def get_rule(self, observables: Sequence[Observable], discrete: Collection[Observable]) -> SampleRule:
        """Internal: return the rule for a density in `observables`. Equal arguments give the same rule."""
        if self.observables is None:
            selected = {x for x in observables if x not in discrete or x.name in self.sample}
        else:
            selected = {find_observable(name, observables) for name in self.observables}
        ordered = tuple(sorted(selected or observables, key=get_name))
        return _build_rule(self.sample, ordered, frozenset(discrete).intersection(ordered), self.volume)

    def __repr__(self) -> str:
        options = {"volume": self.volume, "observables": self.observables}
        texts = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
        weighted = "" if self.sample.weights is None else " weighted"
        return f"SampleIntegrator({len(self.sample)}{weighted} events{texts})"


def resample_weights(sample: Dataset, rng: np.random.Generator) -> Dataset:
    """Return a Bayesian bootstrap replica, which differs from `sample` as its parent distribution does."""
    weights = 1.0 if sample.weights is None else sample.weights
    rng = np.random.default_rng(rng.integers(2**63))  # `sample` may have been generated with the same seed
    return sample.with_weights(weights * rng.exponential(size=len(sample)))


@weak_cache
def _get_identity(sample: Dataset) -> object:
    """Return a token that identifies `sample` without keeping it alive."""
    return object()


@weak_cache
def _build_rule(
    sample: Dataset,
    observables: tuple[Observable, ...],
    discrete: frozenset[Observable],
    volume: float | None,
) -> SampleRule:
    for x in observables:
        if x.name not in sample:
            raise InputError(
                f"SampleIntegrator: the sample has no column {x.name!r}, only {list(sample.names)}. Add it, "
                "or list the observables that the sample covers in observables=[...]."
            )
    events = {x: sample.get_finite_column(x) for x in observables}
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights
    rows = np.flatnonzero(np.all([(v >= x.low) & (v <= x.high) for x, v in events.items()], axis=0))
    total_weight = weights[rows].sum()
    if not total_weight > 0:
        raise InputError(
            f"SampleIntegrator: the {len(rows)} of {len(sample)} simulated events in the ranges of "
            f"{observables} have a total weight of {total_weight:g}, which must be positive. Check the "
            "ranges, the units and the weights."
        )
    rows = rows[weights[rows] != 0]
    if volume is None:
        scale = math.prod(_compute_length(x, discrete) or 1.0 for x in observables) / total_weight
    else:
        scale = volume / weights.sum()
    events = {x: values[rows] for x, values in events.items()}
    origin = SampleOrigin(_get_identity(sample), len(sample), rows, has_declared_volume=volume is not None)
    return SampleRule(events, scale * weights[rows], discrete, origin)


def _compute_length(x: Observable, discrete: Collection[Observable]) -> float | None:
    """Return the length of the range of `x`, or its number of values; None for an open range."""
    if math.isinf(x.high - x.low):
        return None
    return len(_list_values(x)) if x in discrete else x.high - x.low


def _list_values(x: Observable) -> Any:
    return x.codes if isinstance(x, Category) else np.arange(math.ceil(x.low), math.floor(x.high) + 1)


@weak_cache
def _is_uniform(rule: SampleRule) -> bool:
    """Return whether `rule` integrates with a constant measure, as closed forms and cubature do.

    Without a declared volume, this tests the projections on each observable and on each pair of them.
    """
    if rule.origin.has_declared_volume:
        return True
    cells = []
    for x, values in rule.events.items():
        if math.isinf(x.high - x.low):
            return False
        if x in rule.discrete:
            cells.append((np.searchsorted(_list_values(x), values), len(_list_values(x))))
        else:
            cells.append((np.minimum((values - x.low) / (x.high - x.low) * 4, 3).astype(np.intp), 4))
    pairs = [(a * n + b, m * n) for (a, m), (b, n) in itertools.combinations(cells, 2)]
    for index, count in cells + pairs:
        sums, variances = (np.bincount(index, w, count) for w in (rule.weights, rule.weights**2))
        variances = np.maximum(variances, variances.mean())
        if ((sums - sums.mean()) ** 2 / variances).sum() > count + _MAX_UNIFORMITY_PULL * math.sqrt(
            2 * count
        ):
            return False
    return True


def validate_common_measure(x: Observable, rules: Mapping[Any, SampleRule | None]) -> None:
    """Raise `InputError` unless the components that are the keys of `rules` have one measure in `x`."""
    for component, rule in rules.items():
        other = next((other for other in rules if rules[other] is not rule), None)
        if rule is not None and other is not None and not _is_uniform(rule):
            raise InputError(
                f"{component!r:.100} is normalised on a sample that is not uniform over {x!r}, but "
                f"{other!r:.100} is normalised differently, so they cannot be combined. Give both the same "
                "SampleIntegrator or, if the sample is uniform in a part of the ranges, pass that volume=."
            )
