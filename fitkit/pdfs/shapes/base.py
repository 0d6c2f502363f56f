"""The base class of the built-in shapes."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import attrs
import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Argument, Category, Expression, convert_to_expression
from fitkit.graph.expression import is_number
from fitkit.graph.functions import exp, log, where
from fitkit.graph.parameter import ByName, resolve_values
from fitkit.graph.tables import collect_observables
from fitkit.pdfs.domain import Requirement, positive
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.sampling import Events, evaluate_arguments
lazy from fitkit.pdfs.integration.tails import limit_bound
lazy from fitkit.pdfs.sampling.accept_reject import get_rejection_sampler

#: A function (*arguments, size) that samples the untruncated distribution, and its arguments.
type Sampler = tuple[Callable[..., Any], Sequence[Argument]]

#: Replaces an infinite bound in closed forms. The fourth power of its ratio to a width is finite.
FAR_BOUND = 1e50


class Shape(PDF):
    """A shape that is non-negative throughout its domain, so that fits skip the positivity check."""

    #: The names of the arguments that the default `domain` requires to be positive.
    positive_arguments: ClassVar[tuple[str, ...]] = ()

    def __attrs_post_init__(self) -> None:
        for field in attrs.fields(type(self)):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            is_formula = field.type == Argument or (field.type == Argument | None and value is not None)
            is_valid = isinstance(value, Expression) or (is_number(value) and math.isfinite(value))
            if is_formula and not is_valid:
                raise InputError(
                    f"{type(self).__name__}: {field.name} needs a number that is finite, a Parameter or an "
                    f"Expression, not {value!r:.60}. For one value per event, use an Observable."
                )
        super().__attrs_post_init__()

    def build_own_requirements(self) -> Sequence[Requirement]:
        requirements, x = list(self.domain()), self.observables[0]
        for bound, power in zip(x.range, self.get_tail_powers(), strict=True):
            if math.isinf(bound) and power is not None:
                text = (
                    f"the shape falls like |{x.name}|^-({power}), so it is integrable to {bound} only for a"
                )
                requirements.append(Requirement(power - 1, f"{text} power above 1"))
        return requirements

    def get_tail_powers(self) -> tuple[Argument | None, Argument | None]:
        """Return n for each side, low and high, on which the shape falls like |x|^-n with a variable n."""
        return None, None

    def integrate_closed_form(self, low: Expression, high: Expression) -> Argument | None:
        """On an open range, apply `integral` up to ±`FAR_BOUND` and add the power-law tails beyond it."""
        x = self.observables[0]
        if self.discrete or math.isfinite(x.high - x.low):
            return self.integral(low, high)
        total = self.integral(limit_bound(low, FAR_BOUND), limit_bound(high, FAR_BOUND))
        for sign, bound, power in zip((-1, 1), x.range, self.get_tail_powers(), strict=True):
            if math.isinf(bound) and power is not None and total is not None:
                remainder = self.shape(convert_to_expression(sign * FAR_BOUND)) * (FAR_BOUND / (power - 1))
                is_included = sign * ((sign * high > FAR_BOUND) - (sign * low > FAR_BOUND))
                total += where(is_included, remainder, 0, smooth=True)
        return total

    def domain(self) -> Sequence[Requirement]:
        return [positive(getattr(self, name), name) for name in self.positive_arguments]

    def get_sampler(self, rng: np.random.Generator) -> Sampler | None:
        """Return a direct sampler, or None if there is none. `draw` rejects its values outside the range."""
        return None

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        x = self.observables[0]
        if self.categories:
            if isinstance(x, Category) or self.get_weighted_form() is not None:
                return super().draw_events(count, rng, at, given)
            point = tuple(resolve_values(self.parameters, at))
            marginal = get_rejection_sampler(
                self._category_probability, self.categories, self.categories, self.parameters, point
            )
            codes: Events = marginal.draw_events(count, rng, given)
            conditional: PDF = self._category_conditional
            return conditional.draw_events(count, rng, at, given | codes) | codes
        sampler, arguments = self.get_sampler(rng) or (None, ())
        formulae = tuple(map(convert_to_expression, arguments))
        if sampler is None or x in set(collect_observables(*formulae)):
            return super().draw_events(count, rng, at, given)
        values = evaluate_arguments(formulae, self.parameters, resolve_values(self.parameters, at), given)
        samples, trial_count = np.asarray(sampler(*values, count), dtype=float), count
        rows = np.flatnonzero((samples < x.low) | (samples > x.high))
        for _ in range(99):
            if not len(rows) or len(rows) > 100 + 0.9 * trial_count:
                break
            trial_count = len(rows)
            samples[rows] = trial = sampler(*(v[rows] if v.ndim else v for v in values), trial_count)
            rows = rows[(trial < x.low) | (trial > x.high)]
        if len(rows):  # the acceptance rate is too low, so use inverse-CDF sampling for the remaining rows
            samples[rows] = super().draw_events(len(rows), rng, at, {c: v[rows] for c, v in given.items()})[x]
        return {x: samples}

    @cached_property
    def _category_probability(self) -> Expression:
        return self.integrate_box({self.observables[0]: self.observables[0].range})

    @cached_property
    def _category_conditional(self) -> PDF:
        return self.conditional_on(*self.categories)


def compute_power(base: Expression, power: Argument) -> Expression:
    """Return base^power in a form that `build_stable_log` can split, and zero for a negative `base`."""
    power = convert_to_expression(power)
    at_zero = where(power > 0, 0, where(power < 0, math.inf, 1))
    return where(base > 0, exp(power * log(base)), where(base == 0, at_zero, 0))
