"""The user-facing evaluation and sampling methods of every PDF, with their input validation."""

import functools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from fitkit.data import Dataset
from fitkit.engine import Evaluator
from fitkit.engine.evaluation import bind_points, reshape_output
from fitkit.errors import InputError
from fitkit.estimates.validation import require_finite_values
from fitkit.graph import Argument, Array, At, Category, Expression, Observable
from fitkit.graph.blinding import get_reported_values, reject_blind_sampling
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.functions import floor, where
from fitkit.graph.logarithms import build_stable_log, stabilise_value
from fitkit.graph.parameter import ByName, get_name, resolve_values
from fitkit.graph.tables import EVENTS
from fitkit.pdfs.density import Density
from fitkit.pdfs.domain import DomainCheck, build_disjunction, guard_by_requirements
from fitkit.pdfs.integration.masks import apply_masks
from fitkit.pdfs.integration.python_functions import has_python_call
from fitkit.pdfs.provenance import Origin, record_origin
from fitkit.pdfs.sampling import Events, Seed, create_generator, validate_count
from fitkit.pdfs.windows import find_observable, list_bounds, parse_window
lazy from fitkit.pdfs.integration.cumulative import MIN_POINT_COUNT, integrate_cumulatively
lazy from fitkit.pdfs.point_evaluation import evaluate_with_domain_check


class Distribution[Component: Distribution[Any]](Density[Component]):
    """A density with the methods that evaluate and sample it at a user's points and parameter values."""

    def pdf(self, points: Any, *, at: At = None) -> Any:
        """Evaluate the density, which integrates to 1 over the range and is 0 outside it.

        Parameters
        ----------
        points : array_like or mapping
            The values of the observable, or one named column for each observable and condition.
        at : FitResult or mapping, optional
            Parameter values that override the current ones.

        Returns
        -------
        float or ndarray
            The density, with the shape of `points`.

        Raises
        ------
        DomainError
            If the parameter values are outside the model's domain.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Uniform(fk.Observable("x", 0, 4)).pdf([1, 5])
        array([0.25, 0.  ])
        """
        return self._evaluate_formula(self.representative._pdf_formula, points, at)

    def logpdf(self, points: Any, *, at: At = None) -> Any:
        """Evaluate ln(pdf) in log space, so that it stays accurate where the density underflows.

        Parameters
        ----------
        points, at
            As for `pdf`.

        Returns
        -------
        float or ndarray
            The log density, which is -inf outside the range.

        Examples
        --------
        >>> import fitkit as fk
        >>> round(fk.Gaussian(fk.Observable("x", -100, 100), 0, 1).logpdf(50.0), 3)
        -1250.919
        """
        return self._evaluate_formula(self.representative._logpdf_formula, points, at)

    def cdf(self, points: Any, *, at: At = None) -> Any:
        """Evaluate the cumulative distribution function, P(X ≤ x).

        Parameters
        ----------
        points, at
            As for `pdf`.

        Returns
        -------
        float or ndarray
            The probability that no observable exceeds its value in `points`.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Uniform(fk.Observable("x", 0, 4)).cdf([1, 5])
        array([0.25, 1.  ])
        """
        cdf = functools.partial(self._evaluate_formula, self.representative._cumulative_probability, at=at)
        if self.representative._has_univariate_numerical_cdf and not isinstance(points, Expression):
            columns, shape = bind_points(self.observables, points)
            if math.prod(shape) >= MIN_POINT_COUNT:
                density = functools.partial(self.pdf, at=at)
                return integrate_cumulatively(cdf, density, *columns.values()).reshape(shape)
        return cdf(points)

    def probability(self, window: Any) -> Expression:
        """Integrate the density over a window.

        Parameters
        ----------
        window : tuple or mapping
            `(low, high)`, or `{observable: (low, high), ...}`. A bound may be an expression, or None for
            the bound of the range. Unlisted observables are integrated over their full range.

        Returns
        -------
        Expression
            The probability as a function of the parameters. Outside the model's domain, evaluating it raises
            `DomainError`, and a fit rejects the step.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Uniform(fk.Observable("x", 0, 4)).probability((1, 3)).value
        0.5
        """
        integral = self.integrate_box({x: x.range for x in self.observables} | self.build_box(window))
        formula = guard_by_requirements(stabilise_value(integral), self.requirements)
        intervals = window if isinstance(window, Mapping) else {self.observables[0]: window}
        observables = self.observables
        bounds = {get_name(x): list_bounds(find_observable(x, observables), intervals[x]) for x in intervals}
        record_origin(formula, Origin(self, "probability", bounds))
        return formula

    def sample(self, n: int | None = None, *, seed: Seed = None, at: At = None, given: Any = None) -> Dataset:
        """Draw random events, by inverse transform in one observable and by rejection in several.

        Parameters
        ----------
        n : int, optional
            The exact number of events. The default is the number of rows in `given`, or else a Poisson
            variate with the `expected` yield of an extended model.
        seed : int or numpy.random.Generator, optional
            The source of random numbers.
        at : FitResult or mapping, optional
            Parameter values that override the current ones.
        given : mapping or Dataset, optional
            The values of the model's `conditions`, one row per event.

        Returns
        -------
        Dataset
            One column for each observable and condition.

        Examples
        --------
        >>> import fitkit as fk
        >>> len(fk.Gaussian(fk.Observable("x", -5, 5), 0, 1).sample(100, seed=1))
        100
        """
        reject_blind_sampling(self.parameters, at)
        rng, values = create_generator(seed), resolve_values(self.parameters, at)
        conditions = self._bind_conditions(given, n)
        named_values, expected = self.validate_point(values, conditions)
        if conditions:
            count = len(conditions[self.conditions[0]])
        elif n is not None:
            count = validate_count(n, "The number of events")
        elif self.expected is None:
            raise InputError(f"{self} has no yield, so sample needs the number of events: sample(1000).")
        else:
            count = int(rng.poisson(expected))
        events = self.representative.draw_events(count, rng, named_values, conditions) | {
            x: np.array(v) for x, v in conditions.items()
        }
        return Dataset.adopt_arrays({x.name: x.decode_labels(column) for x, column in events.items()})

    def conditional_on(self, *observables: Observable | str) -> Self:
        """Make categories conditions, or declare that all components of a sum share their distribution.

        The model is then normalised for each value of a `Category`, and not summed over it. A fit of a sum
        that omits the distribution of a condition is unbiased only if all components have the same one.
        Otherwise multiply each component by its own PDF for the condition.

        Parameters
        ----------
        *observables : Observable or str
            Conditions or categories. The default is all conditions.

        Returns
        -------
        PDF
            A copy of the model that costs accept without a PDF for these conditions.

        Examples
        --------
        >>> import fitkit as fk
        >>> t, error = fk.Observable("t", -5, 5), fk.Observable("error", 0.1, 1)
        >>> model = 0.3 * fk.Gaussian(t, 0, error) + 0.7 * fk.Gaussian(t, 1, error)
        >>> model.conditional_on(error).shared_conditions
        (Observable('error', 0.1, 1.0),)
        """
        names = self._resolve_condition_names(observables)
        model = self._condition_components({x for x in self.categories if x.name in names})
        declared = [x for x in (*model.conditions, *model.categories) if x.name in names]
        if declared and set(model.observables) <= set(declared):
            raise InputError(
                f"{self} has no observable besides {sorted(names)}, so it cannot be conditional on them. "
                "Remove this factor from the model."
            )
        model = model._copy_with_attributes(_shared=(*self.shared_conditions, *declared))
        for x in set(model.categories).intersection(declared):
            raise InputError(
                f"{self!r:.100} is always normalised over {x.name!r}, so it cannot be conditional on it. Use "
                "one model per value, in a Simultaneous."
            )
        return model

    def _condition_components(self, categories: set[Category]) -> Self:
        """Return the model with each component conditional on those of `categories` that it sums over."""
        shared = {pdf: [x for x in pdf.categories if x in categories] for pdf in self.components}
        changes = {pdf: pdf.conditional_on(*xs) for pdf, xs in shared.items() if xs}
        return self._apply_replacements(changes) if changes else self

    def validate_point(self, values: Array, given: Events) -> tuple[ByName[float], float]:
        """Check `values` against the domain, and return them by name with the expected number of events."""
        model = self.representative
        if given:
            DomainCheck(model.requirements, model.parameters, given)(values)
        validate = _validate_values if model._has_python_call else _validate_cached_values
        return validate(model, tuple(values.tolist()))

    @cached_property
    def _masked_density(self) -> Expression:
        return apply_masks(self.density)

    @cached_property
    def _has_univariate_numerical_cdf(self) -> bool:
        if len(self.observables) > 1 or self.conditions or self.discrete_observables:
            return False
        nodes = sort_nodes_topologically([self._cumulative_probability])
        return any(node.op == "sum" and EVENTS in node.axes for node in nodes)

    @cached_property
    def _has_python_call(self) -> bool:
        return any(map(has_python_call, [self.intensity, *(r.margin for r in self.requirements)]))

    def build_box(self, window: Any) -> dict[Observable, tuple[Argument, Argument]]:
        """Convert a user's `window` to intervals, clipped to the ranges of the observables."""
        return parse_window(window, self.observables)

    def _resolve_condition_names(self, keys: Sequence[Observable | str]) -> set[str]:
        """Return the names of the conditions in `keys`, or of all conditions if `keys` is empty."""
        candidates = (*self.conditions, *self.categories)
        return {
            find_observable(key, candidates, "per-event observable").name for key in keys or self.conditions
        }

    def _bind_conditions(self, given: Any, event_count: int | None) -> Events:
        """Validate the `given` argument of `sample`, and return one column for each condition."""
        if not self.conditions:
            if given is not None:
                raise InputError(
                    f"sample: {self} is conditional on no observable, so it takes no `given`, but got "
                    f"given={given!r:.60}. Omit it."
                )
            return {}
        if given is None:
            name = self.conditions[0].name
            raise InputError(
                f"{self} is conditional on {name!r}. Multiply it by a PDF for {name!r}, or pass one value "
                f"per event, as in sample(given={{{name!r}: values}})."
            )
        columns, shape = bind_points(self.conditions, given)
        for x, column in columns.items():
            require_finite_values(column, f"The given values of {x.name!r}")
            if isinstance(x, Category):
                x.encode_column(column)
        if event_count not in (None, math.prod(shape)):
            raise InputError(f"sample: n={event_count}, but `given` has {math.prod(shape)} rows. Omit n.")
        return columns

    @cached_property
    def _point_evaluators(self) -> dict[Expression, Any]:
        return {}

    @cached_property
    def _pdf_formula(self) -> Expression:
        return self._mask_support(stabilise_value(self._masked_density), 0.0)

    @cached_property
    def _logpdf_formula(self) -> Expression:
        return self._mask_support(build_stable_log(self._masked_density), -math.inf)

    def _mask_support(self, formula: Expression, fill_value: float) -> Expression:
        """Return `formula` on the support of the observables, `fill_value` outside it, and NaN at NaN."""
        for x in self.observables:
            is_outside = (x < x.low) | (x > x.high)
            if math.isinf(x.high - x.low):
                is_outside |= abs(x) == math.inf
            if x in self.discrete_observables:
                is_outside |= floor(x) < x
            if isinstance(x, Category) and len(x.codes) <= x.high - x.low:
                is_outside |= ~build_disjunction(x == code for code in x.codes)
            formula = where(x == x, where(is_outside, fill_value, formula), math.nan)
        return formula

    def _evaluate_formula(self, formula: Expression, points: Any, at: At) -> Any:
        """Evaluate a `formula` of the `representative`, or raise `DomainError` if it is undefined."""
        if isinstance(points, Expression):
            raise InputError(
                f"points must be numbers, but got the formula {points}. To build a formula from {self}, use "
                "its .density, which is an expression in its observables."
            )
        values, model = resolve_values(self.parameters, get_reported_values(at)), self.representative
        columns, shape = bind_points(model.observables + model.conditions, points)
        result = evaluate_with_domain_check(model, formula, columns, values, model._point_evaluators)
        return result if result.shape == shape != () else reshape_output(result, shape)


def _validate_values(model: Density, values: tuple[float, ...]) -> tuple[ByName[float], float]:
    """Check the domain and evaluate the yield."""
    if not model.conditions:
        DomainCheck(model.requirements, model.parameters, {})(np.array(values))
    total = model.expected
    expected = math.nan if total is None or total.axes else Evaluator([total], model.parameters)(values)[0]
    return ByName(zip((p.name for p in model.parameters), values, strict=True)), float(expected)


_validate_cached_values = weak_cache(_validate_values)  # pseudo-experiments reuse the parameter values
