"""The base class of constraints: their identity, their toys and their merged evaluation."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np

from fitkit.costs.evaluation import BoundTerm, Term
from fitkit.costs.formula import FormulaCost, expose_field, get_parameters
from fitkit.costs.measurands import (
    LinearForm,
    Measurand,
    get_mean_slot,
)
from fitkit.costs.protocols import CovarianceTerm
from fitkit.costs.stacked_constraints import (
    MIN_STACKED_MEASUREMENTS,
    BoundConstraints,
    ConstraintRows,
    StackedConstraints,
)
from fitkit.costs.traits import TermTraits
from fitkit.data.origins import create_origin, identify_object
from fitkit.engine import Evaluator
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.graph import Array, At, Expression, Parameter
from fitkit.graph.caching import identity_cached_property, weak_cache
from fitkit.graph.expression import ZERO
from fitkit.graph.parameter import deduplicate_parameters, resolve_values
from fitkit.graph.tables import Bindings
from fitkit.pdfs.constraint_sets import MeasurementKey
from fitkit.pdfs.domain import DomainCheck
from fitkit.pdfs.integration import substitute_expression

#: Ends the identifier of the load in the origin of a constraint from a file that stores no origins.
_LOAD_ID_SEPARATOR = "/"


@attrs.frozen(eq=False)
class _ConstraintState:
    measurand: Measurand
    mean: Array = attrs.field(converter=set_read_only)
    origin: str = attrs.Factory(create_origin)
    #: The constraint of which this one is a conditional distribution; None for any other constraint.
    joint_constraint: BaseConstraint | None = None


class BaseConstraint(FormulaCost, CovarianceTerm):
    """The base class of all constraints. Each is counted once, however many models and sums include it."""

    is_constraint = True
    quantities: tuple[Expression, ...] = expose_field("_state.measurand.quantities")
    #: The measured value of each quantity, which a toy resamples.
    mean: Array = expose_field("_state.mean")
    #: The identifier of the measurement, which copies, pickles and saved files preserve.
    origin: str = expose_field("_state.origin")
    formula = expose_field("_graph.formula")
    #: The cost of one measurement, if the class has one for `StackedConstraints`.
    _row_formula: Expression | None = None

    def __init__(self, measurand: Measurand, mean: Array) -> None:
        self._state = _ConstraintState(measurand, mean)
        self.parameters  # noqa: B018  (validates that parameter names are unique)

    @identity_cached_property
    def bindings(self) -> Bindings:
        return {get_mean_slot(index): mean for index, mean in enumerate(self.mean)}

    @property
    def measurements(self) -> int:
        return len(self.quantities)

    @property
    def _linear_form(self) -> LinearForm | None:
        return None if self._row_formula is None else self._state.measurand.linear_form

    @property
    def _is_stacked(self) -> bool:
        """Whether the constraint is evaluated without `formula`, whose graph would be large."""
        return len(self.quantities) >= MIN_STACKED_MEASUREMENTS and self._linear_form is not None

    @cached_property
    def own_parameters(self) -> tuple[Parameter, ...]:
        form = self._linear_form
        return get_parameters(*self.quantities) if form is None else deduplicate_parameters(form.parameters)

    @cached_property
    def traits(self) -> TermTraits:
        return self._build_traits() if self._linear_form is None else TermTraits(domain=self.requirements)

    @property
    def merge_key(self) -> Hashable | None:
        return None if self._linear_form is None else self._row_formula

    def merge_terms(self, terms: Sequence[Any]) -> Sequence[Term]:
        is_large = sum(len(term.quantities) for term in terms) >= MIN_STACKED_MEASUREMENTS
        return [self._stack_constraints(terms)] if is_large else terms

    def _stack_constraints(self, terms: Sequence[Any]) -> StackedConstraints:
        assert self._row_formula is not None
        parts = [ConstraintRows(term._linear_form, term.mean, term._state.measurand.scale) for term in terms]
        return StackedConstraints(self._row_formula, parts)

    def bind(self, free: Sequence[Parameter]) -> BoundTerm:
        if self._is_stacked:
            return BoundConstraints(self._stack_constraints([self]), self.own_parameters, free)
        return super().bind(free)

    def _evaluate_quantities(self, values: Array) -> Array:
        """Evaluate the quantities at `values` of `own_parameters`."""
        if (form := self._linear_form) is None:
            return Evaluator(self.quantities, self.own_parameters)(values)
        by_parameter = dict(zip(self.own_parameters, values.tolist(), strict=True))
        return np.asarray(form.slopes * [by_parameter[parameter] for parameter in form.parameters])

    def _compute_expectations(self, values: Array) -> Array:
        """Compute the measurement without fluctuations at `values` of `own_parameters`."""
        return self._evaluate_quantities(values)

    def _draw_mean(self, truth: Array, rng: np.random.Generator) -> Array:
        """Draw a measurement of quantities whose true values are `truth`."""
        raise NotImplementedError

    def remeasured(self, at: At, rng: np.random.Generator | None) -> Self:
        """Build the constraint for a measurement drawn at the true values `at`; exact if `rng` is None."""
        values = resolve_values(self.parameters, at)
        DomainCheck(self.requirements, self.parameters, {})(values)
        truth = self._compute_expectations(values)
        if rng is None:
            return self.evolve_state(mean=truth, joint_constraint=None)
        return self.evolve_state(
            mean=self._draw_mean(truth, rng), origin=create_origin(), joint_constraint=None
        )

    @cached_property
    def measurement_keys(self) -> Sequence[MeasurementKey]:
        """Internal: the key of each measured quantity."""
        load_id = self.origin.rpartition(_LOAD_ID_SEPARATOR)[0] or None
        pairs = zip(self.quantities, self.mean.tolist(), strict=True)
        return tuple(MeasurementKey(self.origin, (id(quantity), mean), load_id) for quantity, mean in pairs)

    def get_joint_constraint(self) -> BaseConstraint:
        """Internal: return the joint constraint from which this one was derived, or else `self`."""
        return self._state.joint_constraint or self

    def build_conditional_measurement(self, mask: tuple[bool, ...]) -> BaseConstraint:
        """Internal: build the measurement of the other quantities, given that of those in `mask`."""
        return _build_conditional_constraint(self, mask)

    def restore_origin(self, origin: str | None) -> Self:
        """Internal: build the same constraint with the saved `origin`, or None if the file has none."""
        if origin is None:
            # Each deserialisation creates new parameters, so the identity of the first serves as `load_id`.
            load_id = identify_object(self.parameters[0]) if self.parameters else create_origin()
            origin = load_id + _LOAD_ID_SEPARATOR + self.origin
        return self.evolve_state(origin=origin)

    def replace_parameters(self, replacements: Mapping[Expression, Expression]) -> Self:
        """Build the same measurement with `replacements` substituted in its quantities."""
        quantities = validate_quantities(
            [substitute_expression(q, replacements) for q in self.quantities], type(self)
        )
        return self.evolve_state(measurand=attrs.evolve(self._state.measurand, quantities=quantities))


@weak_cache
def _build_conditional_constraint(joint: BaseConstraint, mask: tuple[bool, ...]) -> BaseConstraint:
    """Build the constraint on b - C_ba C_aa⁻¹ a, which is independent of the quantities a in `mask`."""
    is_given, count = np.array(mask), sum(mask)
    if (scale := joint._state.measurand.scale).ndim == 1:
        remaining = Measurand(tuple(itertools.compress(joint.quantities, ~is_given)), scale[~is_given])
        return joint.evolve_state(measurand=remaining, mean=joint.mean[~is_given], joint_constraint=joint)
    order = np.argsort(~is_given, kind="stable")
    factor = np.linalg.qr(scale[order].T, mode="r").T
    factor *= np.sign(np.diag(factor))
    slopes = np.linalg.solve(factor[:count, :count].T, factor[count:, :count].T).T
    quantities = [joint.quantities[index] for index in order]
    differences = tuple(
        quantity - sum((slope * given for slope, given in zip(row, quantities, strict=False) if slope), ZERO)
        for quantity, row in zip(quantities[count:], slopes.tolist(), strict=True)
    )
    return joint.evolve_state(
        measurand=Measurand(differences, set_read_only(factor[count:, count:])),
        mean=joint.mean[~is_given] - slopes @ joint.mean[is_given],
        joint_constraint=joint,
    )


def validate_quantities(quantity: Any, owner: type) -> tuple[Expression, ...]:
    quantities = tuple(quantity) if isinstance(quantity, list | tuple) else (quantity,)
    if not quantities or not all(isinstance(q, Expression) and not q.axes for q in quantities):
        raise InputError(
            f"{owner.__name__} takes a Parameter, a scalar formula or a list of them, not {quantity!r:.80}."
        )
    return quantities
