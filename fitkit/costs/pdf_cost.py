"""The base class of the binned and unbinned costs of a PDF."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial, wraps
from typing import Any, Self, cast

import attrs
import numpy as np

from fitkit.costs.bin_contents import Contents
from fitkit.costs.cost import CostFunction, deduplicate_constraints
from fitkit.costs.evaluation import BoundTerm
from fitkit.costs.formula import BoundFormula, FormulaCost, expose_field
from fitkit.costs.protocols import CovarianceTerm, ModelTerm
from fitkit.costs.templates.uncertainty import TemplateUncertainty
from fitkit.costs.traits import TermTraits
from fitkit.errors import InputError
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.derivatives import is_linear_in
from fitkit.pdfs import PDF, Simultaneous, Template
from fitkit.pdfs.discrete_profile import collect_profiles, get_index
lazy from fitkit.costs.sample_integrals import BoundSampleFormula, compute_gradient_shifts
lazy from fitkit.costs.simultaneous import ChannelCosts
lazy from fitkit.costs.templates.bias import MIN_SPARSE_CELLS, CellModel
lazy from fitkit.costs.templates.entries import SPARSE_ENTRY_THRESHOLD
lazy from fitkit.costs.templates.profile import BoundProfile, Profile
lazy from fitkit.costs.templates.propagation_bias import estimate_second_order_bias, has_many_noisy_bins


@attrs.frozen(eq=False, kw_only=True)
class PDFCostState:
    templates: TemplateUncertainty
    channel: Hashable | None = None
    #: False for a toy, which resamples the constraints of the model as separate terms.
    includes_constraints: bool = True
    #: False if the templates are fixed at their contents, instead of being profiled.
    is_profiled: bool = True


def _cache_latest_call[F: Callable[..., Any]](method: F) -> F:
    """Memoise `method(free, values)` for one point, at which a result requests it several times."""

    @wraps(method)
    def get_cached_result(cost: PDFCost, free: Sequence[Parameter], values: Array) -> Any:
        key, entry = (*map(id, free), values.tobytes()), cost._latest_calls.get(method)
        if entry is None or entry[0] != key:
            entry = cost._latest_calls[method] = key, method(cost, free, values)
        return entry[1]

    return cast(F, get_cached_result)


class PDFCost(FormulaCost, ModelTerm, CovarianceTerm):
    """The cost of a PDF, which may contain templates and have constraints.

    For a `Simultaneous` model, the constructor returns a `ChannelCosts` with one such cost per channel.

    If the templates are terms of a sum and their bins are aligned, the likelihood is profiled over their true
    contents. Otherwise the error of each template bin is propagated to the result to first order.
    """

    templates: TemplateUncertainty = expose_field("_state.templates")
    channel = expose_field("_state.channel")
    includes_constraints: bool = expose_field("_state.includes_constraints")
    requirements = expose_field("_state.templates.model.requirements")

    def __new__(cls, model: Any = None, data: Any = None, **options: Any) -> Any:
        if not isinstance(model, Simultaneous):
            return super().__new__(cls)
        return ChannelCosts(model, data, options.pop("ranges", None), partial(cls._build_channel, **options))

    @classmethod
    def _build_channel(cls, model: Any, data: Any, **options: Any) -> Any:
        return cls(model, data, **options)

    def _build_representative(self) -> Self | None:
        model, templates = self.model.representative, self.templates
        if model is self.model or templates.model is not self.model:
            return None
        cost = self.evolve_state(templates=TemplateUncertainty(model, templates.extended))
        cost.model, cost._other_representative = model, None
        return cost

    @cached_property
    def own_parameters(self) -> tuple[Parameter, ...]:
        if self.representative is self:
            return self._collect_own_parameters()
        return self.model.adopt_parameters(self.representative.own_parameters)

    @cached_property
    def traits(self) -> TermTraits:
        other = self.representative
        return self._compute_traits() if other is self else other.traits.transfer_to_model(self.model)

    def _compute_traits(self) -> TermTraits:
        return self._build_traits()

    @cached_property
    def selectors(self) -> list[Parameter]:
        return [
            index for p in collect_profiles(self.model) if (index := get_index(p)) in set(self.own_parameters)
        ]

    def _validate_model(self, model: Any, data_type: str, may_use_yields: bool = True) -> None:
        if not isinstance(model, PDF):
            raise InputError(f"{type(self).__name__} takes a PDF and a {data_type}, but model={model!r:.60}.")
        if may_use_yields and model.conditions and model.expected is not None and model.expected.axes:
            raise InputError(
                f"The total yield {model.expected} of model must not depend on an observable. Move that "
                "factor into the PDF, as in n * (factor * pdf) or, for a category that pdf lacks, "
                "n * pdf * Generic(factor, category)."
            )

    def assign_channel(self, label: Hashable, joint_model: PDF) -> Self:
        """Internal: build this cost as the channel `label` of the `Simultaneous` model `joint_model`."""
        return self.evolve_state(channel=label)

    @property
    def terms(self) -> tuple[CostFunction, ...]:
        constraints = self.model.constraints if self.includes_constraints else ()
        return (self, *deduplicate_constraints(constraints)) if constraints else (self,)

    def _build_traits(self, row_formula: Expression | None = None, **fields: Any) -> TermTraits:
        is_convex = partial(_is_intensity_linear, self.templates.model)
        fields |= {"is_convex": is_convex, "uncertain_templates": self.templates.uncertain_templates}
        return super()._build_traits(row_formula, **fields)

    @cached_property
    def _profile(self) -> Profile | None:
        return (
            self._build_profile() if self.templates.uncertain_templates and self._state.is_profiled else None
        )

    def _build_profile(self) -> Profile | None:
        """Build the likelihood profiled over the template contents; None if that is not possible."""
        return None

    def bind(self, free: Sequence[Parameter]) -> BoundTerm:
        if self._profile is not None:
            return BoundProfile(self, self._profile, free)
        rules = self.model.all_sample_rules
        return BoundSampleFormula(self, rules, free) if rules else super().bind(free)

    def compute_gradient_variance(self, free: Sequence[Parameter], values: Array) -> Array | None:
        if (profile := self._profile) is not None:
            if self.extended and np.array_equal(profile.rows.variances, profile.rows.counts):
                return None
            return BoundProfile(self, profile, free).compute_gradient_variance(values)
        if not self.templates.uncertain_templates:
            return self._compute_data_variance(free, values)
        variance, jacobians = self.linearise_gradient(free, values)
        shifts = self.templates.compute_shifts(jacobians)
        return np.asarray(variance + shifts.T @ shifts)

    def compute_sample_shifts(self, free: Sequence[Parameter], values: Array) -> list[tuple[object, Array]]:
        """Compute the derivatives of the gradient by the log weights of each sample in `model`."""
        return compute_gradient_shifts(self, self.model.all_sample_rules, free, values)

    def _compute_data_variance(self, free: Sequence[Parameter], values: Array) -> Array | None:
        """Compute the gradient variance for exact templates; None if it is 2 H."""
        raise NotImplementedError

    @cached_property
    def _latest_calls(self) -> dict[Any, Any]:
        return {}

    @_cache_latest_call
    def linearise_gradient(
        self, free: Sequence[Parameter], values: Array
    ) -> tuple[Array, dict[Template, Array]]:
        """Compute the gradient's variance due to the data, and its derivatives by the bins of templates."""
        if (profile := self._profile) is not None:
            variance, derivatives = BoundProfile(self, profile, free).linearise_gradient(values)
            return variance, {
                t: profile.cells.distribute_derivatives(
                    t, self.templates.get_contents(t).counts, by_logarithm
                )
                for t, by_logarithm in zip(profile.components.templates, derivatives, strict=True)
            }
        jacobians = {
            t: self._differentiate_gradient(t, free, values) for t in self.templates.uncertain_templates
        }
        data_variance = self._compute_data_variance(free, values)
        if data_variance is None:
            data_variance = 2 * BoundFormula(self, free).expand(values, 2).dense_hessian
        return data_variance, jacobians

    def _differentiate_gradient(self, template: Template, free: Sequence[Parameter], values: Array) -> Array:
        return self._compute_bin_derivatives(
            lambda cost: cost.bind(free).expand(values, 1).gradient, template
        )

    def _compute_bin_derivatives(
        self, compute: Callable[[Self], Array], template: Template, *, includes_empty: bool = False
    ) -> Array:
        """Compute the derivatives of `compute(self)` by the content of each bin of `template`, in rows."""
        nominal, steps = compute(self), self.templates.compute_difference_steps(template)
        jacobian = np.zeros((len(steps), len(nominal)))
        for index in np.flatnonzero(steps * (includes_empty or self.templates.get_contents(template).counts)):
            shifted = self._shift_templates({template: steps * (np.arange(len(steps)) == index)})
            jacobian[index] = (compute(shifted) - nominal) / steps[index]
        return jacobian

    def _shift_templates(self, steps: Mapping[Template, Array]) -> Self:
        return self.evolve_state(templates=self.templates.shift_contents(steps))

    def has_sparse_templates(self, values: Array) -> bool:
        """Return whether the templates have few entries in so many bins that the fit may be biased."""
        if (profile := self._profile) is None:
            return has_many_noisy_bins(self.templates.get_uncertain_contents())
        if np.count_nonzero(profile.entries.min(axis=0) < SPARSE_ENTRY_THRESHOLD) < MIN_SPARSE_CELLS:
            return False
        return self._build_cell_model((), values).is_sparse

    def diagnose_sparse_templates(self, values: Array) -> str:
        """Describe why the templates are too sparse for any correction; empty if they are not."""
        return "" if self._profile is None else self._build_cell_model((), values).diagnose_entries()

    @_cache_latest_call
    def _build_cell_model(self, free: Sequence[Parameter], values: Array) -> CellModel:
        assert self._profile is not None
        return BoundProfile(self, self._profile, free).build_cell_model(values)

    @_cache_latest_call
    def compute_gradient_bias(self, free: Sequence[Parameter], values: Array) -> Array | None:
        """Compute independent columns whose sum estimates the mean gradient at the true `values`."""
        if (profile := self._profile) is None:
            return estimate_second_order_bias(
                lambda steps: self._shift_templates(steps).bind(free).expand(values, 1).gradient,
                self.templates.get_uncertain_contents(),
            )
        model = BoundProfile(self, profile, free).build_cell_model(values)
        is_solvable = (model.strengths >= 0).all() and (model.others >= 0).all()
        return profile.factor * profile.unit * model.estimate_biases() if is_solvable else None

    def replace_templates(self, contents: Mapping[Template, Contents]) -> Self:
        """Build the same cost with other `contents` in some templates."""
        return self.evolve_state(templates=self.templates.replace_contents(contents))

    def resample_templates(self, rng: np.random.Generator | None) -> Self:
        """Build the same cost with resampled templates; with their nominal contents if `rng` is None."""
        return self.evolve_state(templates=self.templates.resample_contents(rng))

    def build_generating_likelihood(self) -> Self | None:
        """Build -2 ln of the distribution of the toy data: `self` if they are equal, None if unknown."""
        if not self.templates.uncertain_templates:
            return self
        return self.evolve_state(
            templates=TemplateUncertainty(self.templates.model, self.extended), is_profiled=False
        )


def _is_intensity_linear(model: PDF, free: Sequence[Parameter]) -> bool:
    return is_linear_in(model.intensity, tuple(free))
