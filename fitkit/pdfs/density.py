"""The formulae of a probability density: normalisation, integrals, parameter domain and random variates."""

import copy
import functools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self, dataclass_transform

import attrs
import numpy as np

from fitkit.engine.row_independence import validate_independent_rows
from fitkit.errors import DomainError, InputError
from fitkit.graph import Argument, Category, Expression, Observable, Parameter, convert_to_expression
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import clip, where
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.parameter import ByName, collect_parameters, deduplicate_parameters, resolve_values
from fitkit.graph.tables import collect_observables
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.inheritance import reset_shape_members
from fitkit.pdfs.integration import collect_event_integrals, integrate_formula
from fitkit.pdfs.integration.category_sums import CATEGORY_SUM
from fitkit.pdfs.integration.integrators import (
    CUBATURE,
    ClosedFormIntegrator,
    DiscreteSumIntegrator,
    Integrator,
)
from fitkit.pdfs.integration.sample_rule import SampleRule
from fitkit.pdfs.model import Model
from fitkit.pdfs.positivity import build_negativity_test, build_nonnegativity_requirements
from fitkit.pdfs.provenance import Origin, record_origin
from fitkit.pdfs.sample_integrator import validate_common_measure
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.shape_definition import ShapeDefinition
from fitkit.pdfs.weighted_forms import WeightedForm
from fitkit.pdfs.windows import is_full_range
lazy from fitkit.pdfs.integration import Box, bind_parameter_values
lazy from fitkit.pdfs.integration.narrow_peaks import has_excess_breakpoints, has_scanned_exponents
lazy from fitkit.pdfs.sample_events import draw_sample_events
lazy from fitkit.pdfs.sampling.accept_reject import get_rejection_sampler
lazy from fitkit.pdfs.sampling.inverse_cdf import (
    get_inverse_cdf,
    invert_cdf_per_row,
    invert_quadrature_per_row,
)


@dataclass_transform(eq_default=False, field_specifiers=(attrs.field,))
class Density[Component: Density = Any](ShapeDefinition, Model[Component]):
    """A density defined by `shape` and normalised over `observables`.

    Composite densities override `density`, `integrate` and `draw`. The annotated attributes of a subclass
    are its constructor arguments.

    Attributes
    ----------
    parts_saved_by_name : tuple of str
        The factors of `density` that use a specialised integration grid, which a file cannot describe.
    """

    parts_saved_by_name: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reset_shape_members(cls)
        for name in vars(cls).get("parts_saved_by_name", ()):
            _record_part_origin(cls, name)
        attrs.define(
            cls, slots=False, eq=False, repr=False, auto_attribs=True, on_setattr=attrs.setters.NO_OP
        )

    def __attrs_post_init__(self) -> None:
        self.parameters  # noqa: B018  (builds the formulae, so that invalid arguments raise in the constructor)

    @cached_property
    def _can_represent(self) -> bool:
        # An exponent of a built-in shape has one maximum, so a scan can reject only a user's formula in x.
        try:
            return all(component._can_represent for component in self.components) and not any(
                has_excess_breakpoints(self.intensity, x)
                or (self.has_argument_depending_on(x) and has_scanned_exponents(self.intensity, x))
                for x in self.observables
            )
        except DomainError, InputError:  # the constructor raised, possibly because of the parameter values
            return False

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        """The observables over which the density is normalised."""
        if self.representative is not self:
            return self.representative.observables
        x = self.validate_observable(next(iter(self.arguments.values()), None))
        return self.append_categories([x], self.collect_argument_formulae())

    def append_categories(
        self, observables: Sequence[Observable], formulae: Sequence[Expression]
    ) -> tuple[Observable, ...]:
        """Return `observables` and the categories in `formulae`, except those declared as conditions."""
        categories = [x for x in collect_observables(*formulae) if isinstance(x, Category)]
        declared = set(self.shared_conditions)
        return tuple(x for x in dict.fromkeys([*observables, *categories]) if x not in declared)

    @cached_property
    def categories(self) -> tuple[Category, ...]:
        """The `observables` that are categories."""
        return tuple(x for x in self.observables if isinstance(x, Category))

    @cached_property
    def discrete_observables(self) -> frozenset[Observable]:
        """The `observables` that are summed over and not integrated.

        An observable is discrete if its type is, or if any shape in the model declares it `discrete`.
        """
        inherited = {x for component in self.components for x in component.discrete_observables}
        return frozenset(x for x in self.observables if x.is_discrete or self.discrete or x in inherited)

    @cached_property
    def sample_rules(self) -> dict[Observable, SampleRule]:
        """The simulated sample, for each of the `observables` in which the density is relative to one."""
        observables, rules = set(self.observables), dict[Observable, SampleRule]()
        for x in self.observables if self.components else ():
            by_component = {c: c.sample_rules[x] for c in self.components if x in c.sample_rules}
            validate_common_measure(x, by_component)
            for rule in by_component.values():
                if rule.columns.keys() <= observables:
                    rules[x] = rule
        return rules

    @cached_property
    def all_sample_rules(self) -> tuple[SampleRule, ...]:
        """The distinct `sample_rules` of the density and of its descendants."""
        inherited = [rule for component in self.components for rule in component.all_sample_rules]
        return tuple(dict.fromkeys([*self.sample_rules.values(), *inherited]))

    @cached_property
    def conditions(self) -> tuple[Observable, ...]:
        """The observables that the density depends on without being normalised over them."""
        if self.representative is not self:
            return self.representative.conditions
        observables = set(self.observables)
        conditions = tuple(x for x in collect_observables(self.intensity) if x not in observables)
        names = [x.name for x in (*observables, *conditions)]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"{self} has two observables called {name!r}. Use one Observable for both.")
        return conditions

    @cached_property
    def unmodelled_conditions(self) -> dict[Observable, Density]:
        """Maps each condition whose distribution may differ between the components of a sum to that sum."""
        sums = {
            x: model for component in self.components for x, model in component.unmodelled_conditions.items()
        }
        sums |= dict.fromkeys(self._find_unmodelled_conditions(), self)
        modelled = {*self.observables, *self.shared_conditions}
        return {x: model for x, model in sums.items() if x not in modelled}

    def _find_unmodelled_conditions(self) -> Sequence[Observable]:
        return ()

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """All parameters, free or fixed, in creation order."""
        if self.representative is not self:
            return self.adopt_parameters(self.representative.parameters)
        parameters = collect_parameters(
            self.intensity, *(requirement.margin for requirement in self.requirements)
        )
        return deduplicate_parameters([*parameters, *(p for c in self.constraints for p in c.parameters)])

    @property
    def expected(self) -> Expression | None:
        """The expected number of events in the full range, or None if the model has no yields."""
        return None

    @property
    def extended(self) -> bool:
        """Whether the model has yields, and so predicts the number of events."""
        return self.expected is not None

    @identity_cached_property
    def unnormalised(self) -> Expression:
        """`shape` as a formula in the observables."""
        for requirement in self.domain():  # reject an invalid constant before a formula divides by it
            if requirement.violation is ONE:
                raise DomainError(f"{type(self).__name__}: {requirement.text}. Choose another value.")
        shape = convert_to_expression(self.shape(self.observables[0]))
        validate_independent_rows(shape, type(self).__name__)
        return shape

    @property
    def integrators(self) -> Sequence[Integrator]:
        """The methods that integrate `shape`, in order of preference."""
        rules = dict.fromkeys(self.sample_rules.values())
        numerical: Sequence[Integrator]
        numerical = *rules, CATEGORY_SUM, DiscreteSumIntegrator(self.discrete_observables), CUBATURE
        if (form := self.get_weighted_form()) is not None:
            return ClosedFormIntegrator(form.x, form.integral), *numerical
        # A closed form assumes one observable besides categories, on which no other argument depends.
        x, is_univariate = self.observables[0], len(self.observables) - len(self.categories) == 1
        if not is_univariate or isinstance(x, Category) or self.has_argument_depending_on(x):
            return numerical
        return ClosedFormIntegrator(x, self.integrate_closed_form), *numerical

    def get_weighted_form(self) -> WeightedForm | None:
        """Return `shape` in a form that can integrate and sample its product with an acceptance, or None."""
        return None

    def build_density_form(self) -> WeightedForm | None:
        """Return `density` as a `WeightedForm`, or None."""
        form = self.get_weighted_form()
        return None if form is None else form.apply_weight(1 / self.shape_integral)

    def integrate_closed_form(self, low: Expression, high: Expression) -> Argument | None:
        """Return `integral`, except on an open range, where it may be NaN or hide a divergence."""
        x = self.observables[0]
        return self.integral(low, high) if self.discrete or math.isfinite(x.high - x.low) else None

    @identity_cached_property
    def shape_integral(self) -> Expression:
        """The integral of `shape` over the full range."""
        return integrate_formula(self.unnormalised, {x: x.range for x in self.observables}, self.integrators)

    @identity_cached_property
    def density(self) -> Expression:
        """The normalised density inside the range."""
        return self.unnormalised / self.shape_integral

    @identity_cached_property
    def _origin_model(self) -> Self:
        """The origin of all `parts_saved_by_name`: one copy of the model without cached formulae."""
        return copy.copy(self)

    @property
    def intensity(self) -> Expression:
        """The expected number of events per unit of the observables, or `density` without yields."""
        return self.density if self.expected is None else self.expected * self.density

    def integrate_box(self, box: Box) -> Expression:
        """Integrate `density` over the `observables` that are in `box`, whose bounds lie in their ranges."""
        own_box = {x: box[x] for x in self.observables if x in box}
        if not own_box:
            return self.density
        if is_full_range(box, self.observables):
            return ONE
        return integrate_formula(self.unnormalised, own_box, self.integrators) / self.shape_integral

    @identity_cached_property
    def _cumulative_probability(self) -> Expression:
        """The probability from the lower bound of each range to the observable's value; NaN at NaN."""
        box = {x: (x.low, clip(x, *x.range)) for x in self.observables}
        probability = clip(stabilise_value(self.integrate_box(box)), 0, 1)
        for x in self.observables:
            probability = where(x < x.low, 0, where(x >= x.low, probability, math.nan))
        return probability

    def build_own_requirements(self) -> Sequence[Requirement]:
        """Return the requirements that this model adds to those of its components."""
        if self.components:  # the requirements of the components already keep the density non-negative
            return ()
        shape, discrete = self.unnormalised, self.discrete_observables
        return [
            *self.domain(),
            *build_nonnegativity_requirements(
                shape, self.observables, build_negativity_test(shape), discrete
            ),
        ]

    @identity_cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        """The parameter domain, as requirements that hold for every value of the observables."""
        support = self.observables, self.discrete_observables
        inherited = [
            r.expand_over_range(*support, is_open=True) for c in self.components for r in c.requirements
        ]
        by_margin = {requirement.margin: requirement for requirement in inherited}
        for own in self.build_own_requirements():
            requirement = attrs.evolve(own, text=f"{type(self).__name__}: {own.text}").expand_over_range(
                *support
            )
            if requirement.possible_violation is not ZERO:
                by_margin.setdefault(requirement.margin, requirement)
        for requirement in by_margin.values():
            if requirement.margin.op == "constant" and requirement.violation is not ZERO:
                raise requirement.build_error({})
        return tuple(by_margin.values())

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        """Draw `count` values of the observables at the valid parameters `at`, one per row of `given`."""
        values = tuple(resolve_values(self.parameters, at))
        form = self.get_weighted_form() if self.conditions or self.categories else None
        if form is None or form.proposal is None:
            return self._draw_from_formula(count, rng, values, given)
        evaluate = bind_parameter_values(self.parameters, values)
        events, rows = form.proposal.draw_events(count, rng, evaluate, self.categories, given)
        if len(rows):
            remaining = self._draw_from_formula(
                len(rows), rng, values, {x: v[rows] for x, v in given.items()}
            )
            for x, column in events.items():
                column[rows] = remaining[x]
        return events

    def _draw_from_formula(
        self, count: int, rng: np.random.Generator, values: tuple[float, ...], given: Events
    ) -> Events:
        x, discrete, parameters = self.observables[0], self.discrete_observables, self.parameters
        if self.sample_rules:
            return draw_sample_events(self, values, count, rng, given)
        if len(self.observables) > 1:
            sampler = get_rejection_sampler(self.density, self.observables, discrete, parameters, values)
            return sampler.draw_events(count, rng, given)
        quantiles = rng.random(count)
        if not (self.conditions or discrete):
            return {x: get_inverse_cdf(self.unnormalised, x, parameters, values)(quantiles)}
        evaluate = bind_parameter_values(parameters, values)
        if collect_event_integrals(self._cumulative_probability) and not discrete:
            return {x: invert_quadrature_per_row(self.unnormalised, x, evaluate, given, quantiles)}
        density = None if discrete else stabilise_value(self.density)
        return {x: invert_cdf_per_row(self._cumulative_probability, density, x, evaluate, given, quantiles)}


def _record_part_origin(cls: type, name: str) -> None:
    """Make the cached property `name` of `cls` record its origin when it builds its formula."""
    build_formula = getattr(cls, name).func

    def build_part(model: Density) -> Expression:
        formula: Expression = build_formula(model)
        if name in model.parts_saved_by_name:
            record_origin(formula, Origin(model._origin_model, name))
        return formula

    setattr(cls, name, part := identity_cached_property(functools.wraps(build_formula)(build_part)))
    part.__set_name__(cls, name)
