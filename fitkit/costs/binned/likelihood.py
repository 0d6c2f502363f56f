"""The binned likelihood, and the base class of all costs for histograms."""

from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.costs.bin_contents import Contents
from fitkit.costs.bin_statistics import COUNT, EXCESS, TOTAL, VARIANCE, WEIGHT, compute_deviances
from fitkit.costs.binned.integrals import build_bin_expectation, integrate_bin, is_channel
from fitkit.costs.evaluation import BoundTerm, Term
from fitkit.costs.formula import expose_field, select_subsample
from fitkit.costs.pdf_cost import PDFCost, PDFCostState
from fitkit.costs.templates.components import split_model
from fitkit.costs.templates.uncertainty import TemplateUncertainty
from fitkit.costs.traits import TermTraits
from fitkit.data import Dataset, Histogram
from fitkit.engine import Evaluator
from fitkit.errors import InputError
from fitkit.graph import Array, At, Expression, Parameter
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.parameter import resolve_values
from fitkit.graph.tables import Bindings
from fitkit.pdfs import PDF, Template
from fitkit.pdfs.domain import DomainCheck
lazy from fitkit.costs.binned.bins import Bins
lazy from fitkit.costs.binned.channels import ChannelData, MergedChannels, build_channel_traits
lazy from fitkit.costs.binned.compact_sum import CompactSum
lazy from fitkit.costs.binned.compaction import compact_model
lazy from fitkit.costs.binned.formulae import (
    SCALE,
    ExpectationBuilder,
    Windows,
    compute_assumed_variances,
    get_expectation,
    get_formula,
    get_squared_residuals,
)
lazy from fitkit.costs.binned.template_rows import TemplateRows
lazy from fitkit.costs.binned.validation import (
    reject_conditional_model,
    validate_channel_edges,
    validate_contents,
)
lazy from fitkit.costs.templates.cells import build_bin_cells, has_nested_bins
lazy from fitkit.costs.templates.profile import BoundProfile, Profile
lazy from fitkit.costs.templates.simulations import group_templates_by_simulation
lazy from fitkit.pdfs import Channel


@attrs.frozen(eq=False, kw_only=True)
class _BinnedState(PDFCostState):
    bins: Bins
    data: Histogram
    contents: Contents
    excluded_count: int
    variance: str = "poisson"
    #: For a subsample, the values of TOTAL and SCALE, which otherwise follow from `contents`.
    slot_overrides: Bindings = frozendict()


class BinnedCost(PDFCost):
    """A comparison of a histogram with the integral of the model over each bin."""

    #: The histogram with the axes of the model, restricted to the ranges of the observables.
    data: Histogram = expose_field("_state.data")
    #: The mask of the fitted bins, shaped like `data.counts`. Residuals are in its order.
    selection: NDArray[np.bool_] = expose_field("_state.bins.selection")
    #: The source of the variance of a bin: "poisson", "pearson" or "neyman".
    variance: str = expose_field("_state.variance")
    excluded_count: int = expose_field("_state.excluded_count")
    bins: Bins = expose_field("_state.bins")
    contents: Contents = expose_field("_state.contents")
    #: `model`, or its array-level form on these bins.
    _evaluated_model: PDF = expose_field("_state.templates.model")
    #: Builds ν, from which the cost, the residuals and the toys follow.
    build_expectation: ExpectationBuilder = staticmethod(build_bin_expectation)

    def __init__(self, model: PDF, data: Any, *, ranges: Any = None) -> None:
        name = type(self).__name__
        self._validate_model(model, "Histogram")
        reject_conditional_model(model)
        if isinstance(data, Dataset):
            raise InputError(f"{name} needs a histogram, not data={data!r:.60}. Use data.binned(x, bins).")
        histogram = data if isinstance(data, Histogram) else Histogram(data)
        bins = Bins.create_bins(model, histogram, ranges)
        if is_channel(model):
            validate_channel_edges(model, bins)
        self.model, self.extended, self.windows = model, model.extended, bins.windows
        counts, variances = bins.histogram.counts[bins.selection], bins.histogram.variances[bins.selection]
        validate_contents(name, bins, counts, variances, self.extended)
        self._state = _BinnedState(
            templates=TemplateUncertainty(self._compact_model(bins, model), self.extended),
            bins=bins,
            data=bins.histogram,
            contents=Contents(counts, variances if bins.histogram.weighted else None),
            excluded_count=max(round(float(histogram.counts.sum() - counts.sum())), 0),
        )

    def _compact_model(self, bins: Bins, joint_model: PDF) -> PDF:
        can_compact = self.build_expectation is build_bin_expectation
        return compact_model(self.model, bins, joint_model) if can_compact else self.model

    def assign_channel(self, label: Hashable, joint_model: PDF) -> Self:
        templates = attrs.evolve(self.templates, model=self._compact_model(self.bins, joint_model))
        return self.evolve_state(channel=label, templates=templates)

    def expected_counts(self, *, at: At = None) -> Array:
        """Compute the content ν that the model predicts for every bin, including those outside `ranges`.

        Parameters
        ----------
        at : mapping or FitResult, optional
            Values that replace the current values of some or all parameters.

        Returns
        -------
        ndarray
            ν, shaped like `data.counts`.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.BinnedNLL(8 * fk.Uniform(fk.Observable("x", 0, 4)), ([1, 5], [0, 1, 4])).expected_counts()
        array([2., 6.])
        """
        return self._evaluate_all_bins(self._evaluated_model, get_expectation(*self._formula_key), at)

    def probabilities(self, component: PDF, *, at: At = None) -> Array:
        """Integrate one of the PDFs of the model over every bin.

        Parameters
        ----------
        component : PDF
            The model or one of its components.
        at : mapping or FitResult, optional
            Values that replace the current values of some or all parameters.

        Returns
        -------
        ndarray
            The probabilities, shaped like `data.counts`.

        Examples
        --------
        >>> import fitkit as fk
        >>> uniform = fk.Uniform(fk.Observable("x", 0, 4))
        >>> fk.BinnedNLL(8 * uniform, ([1, 5], [0, 1, 4])).probabilities(uniform)
        array([0.25, 0.75])
        """
        formula = stabilise_value(integrate_bin(component, self.model.observables))
        return self._evaluate_all_bins(component, formula, at)

    def _evaluate_all_bins(self, pdf: PDF, formula: Expression, at: At) -> Array:
        all_bins = attrs.evolve(self.bins, selection=np.ones(self.data.shape, dtype=bool))
        bindings = all_bins.build_bindings(attrs.evolve(self.templates, model=pdf).compute_probabilities())
        bindings[TOTAL] = self.bindings[TOTAL]
        per_bin = Evaluator([formula], self.model.parameters, bindings)(self._validate_values(at))[0]
        return np.asarray(per_bin.reshape(self.data.shape))

    def _validate_values(self, at: At) -> Array:
        values = resolve_values(self.model.parameters, at)
        self._domain_check(values)
        return values

    @cached_property
    def _domain_check(self) -> DomainCheck:
        return DomainCheck(self.requirements, self.model.parameters, self.bindings)

    @property
    def _formula_key(self) -> tuple[PDF, Windows, ExpectationBuilder]:
        return self._evaluated_model, self.windows, self.build_expectation

    @cached_property
    def _channel_data(self) -> ChannelData | None:
        """For a `Channel`, the data with which it joins the other channels, instead of having a formula."""
        model = self._evaluated_model
        if model is not self.model and isinstance(model, CompactSum) and len(model.pdfs) == 1:
            model = model.channel
        if not is_channel(model):
            return None
        return ChannelData(model, self.channel, self.bins, self.contents, self._scale)

    @property
    def _scale(self) -> float:
        default = 1 / self.contents.mean_weight if self.variance == "poisson" else 1.0
        return float(self._state.slot_overrides.get(SCALE, default))

    @cached_property
    def own_parameters(self) -> tuple[Parameter, ...]:
        return data.channel.yield_parameters if (data := self._channel_data) else super().own_parameters

    @property
    def merge_key(self) -> Hashable | None:
        return self._channel_data and (Channel, self.variance)

    def merge_terms(self, terms: Sequence[Any]) -> Sequence[Term]:
        parts, cache = [term._channel_data for term in terms], self._latest_calls
        merged: Any = cache.get(MergedChannels)
        if merged is None or list(map(id, merged.parts)) != list(map(id, parts)):
            merged = cache[MergedChannels] = MergedChannels(parts, self.variance)
        return [merged]

    def bind(self, free: Sequence[Parameter]) -> BoundTerm:
        return self.merge_terms([self])[0].bind(free) if self._channel_data else super().bind(free)

    @cached_property
    def formula(self) -> Expression:
        return get_formula(*self._formula_key, self.variance)

    @cached_property
    def bindings(self) -> Bindings:
        contents, is_poisson = self.contents, self.variance == "poisson"
        bindings: dict[Expression, Any] = self.bins.build_bindings(self.templates.compute_probabilities())
        bindings |= {COUNT: contents.counts, TOTAL: contents.counts.sum()}
        bindings |= {SCALE: self._scale, **self._state.slot_overrides}
        if contents.is_weighted or not is_poisson:
            bindings |= {
                VARIANCE: contents.variances,
                WEIGHT: contents.weights,
                EXCESS: contents.excess_variances,
            }
        return bindings

    @property
    def rows(self) -> int:
        return len(self.contents.counts)

    @property
    def measurements(self) -> int:
        return self.rows - (not self.extended)

    def _compute_traits(self) -> TermTraits:
        if data := self._channel_data:
            return build_channel_traits(data.channel, row_count=self.rows, excluded_count=self.excluded_count)
        # The piecewise bin integral is smooth unless `model.density` or its derivative is discontinuous.
        return self._build_traits(self._evaluated_model.density, excluded_count=self.excluded_count)

    def thinned(self, stride: int) -> Self:
        """Build an estimate of this term from one bin in every `stride`."""
        if self.templates.uncertain_templates or self._channel_data:
            return self
        rows, contents = select_subsample(self.rows, stride), self.contents
        total, scale = self.bindings[TOTAL], self.bindings[SCALE]
        return self.evolve_state(
            bins=self.bins.select_rows(rows),
            contents=Contents(
                contents.counts[rows], contents.variances[rows] if contents.is_weighted else None
            ),
            slot_overrides={TOTAL: total, SCALE: scale * self.rows / len(rows)},
        )

    def residuals(self, values: Array) -> Array:
        """Compute the normalised residual of each fitted bin at `values` of `own_parameters`."""
        if self.representative is not self:
            return self.representative.residuals(values)
        if self._profile is not None:
            return BoundProfile(self, self._profile, ()).compute_residuals(values)
        compute_residuals, templates = (
            partial(self._compute_residuals, values),
            self.templates.uncertain_templates,
        )
        residuals = compute_residuals(self.bindings)
        is_independent = len(group_templates_by_simulation(templates)) == len(templates)
        if is_independent and all(map(self._is_uncorrelated, templates)):
            variances = np.ones(self.rows)
            for template, contents in self.templates.get_uncertain_contents().items():
                jacobian = self._get_rows(template).compute_jacobian(compute_residuals)
                variances += jacobian.power(2).T @ contents.variances
            return np.asarray(residuals / np.sqrt(variances))
        # The templates make the covariance of the residuals 1 + U Uᵀ. Whiten with its inverse square root.
        u = self.templates.compute_shifts(
            {
                t: self._compute_bin_derivatives(lambda cost: compute_residuals(cost.bindings), t)
                for t in templates
            }
        )
        _, singular_values, basis = np.linalg.svd(u, full_matrices=False)
        return np.asarray(residuals + ((1 / np.hypot(1, singular_values) - 1) * (basis @ residuals)) @ basis)

    def compute_expected_hessian(self, free: Sequence[Parameter], values: Array) -> Array:
        if self._profile is not None:
            at = {p.name: value for p, value in zip(self.own_parameters, values.tolist(), strict=True)}
            return self.remeasured(at, None).bind(free).expand(values, 2).dense_hessian
        _, jacobian, scores = self._compute_scores(free, values)
        return np.asarray(2 * scores @ jacobian.T)

    def _compute_data_variance(self, free: Sequence[Parameter], values: Array) -> Array | None:
        if not self.contents.is_weighted or (self.extended and self.variance != "poisson"):
            return None
        expected, _, scores = self._compute_scores(free, values)
        if not self.extended:  # every bin also contributes to TOTAL, which scales the model
            scores = scores - (scores @ expected / expected.sum())[:, None]
        return np.asarray(4 * (scores * self.contents.variances) @ scores.T)

    def _differentiate_gradient(self, template: Template, free: Sequence[Parameter], values: Array) -> Array:
        if not self._is_uncorrelated(template):
            return super()._differentiate_gradient(template, free, values)
        outputs = [SCALE * get_squared_residuals(*self._formula_key, self.variance, False)]
        bind = partial(Evaluator, outputs, self.own_parameters, by=free, order=1)
        slopes = self._get_rows(template).compute_derivatives(lambda bindings: bind(bindings)(values)[1:])
        return np.asarray(self._get_rows(template).build_incidence() @ slopes.T)

    def linearise_expectation(
        self, free: Sequence[Parameter], values: Array
    ) -> tuple[Array, Array, dict[Template, Any]]:
        """Compute ν, and its derivatives by `free` and by the bins of each uncertain template, in rows."""
        expected, by_free, _ = self._compute_scores(free, values)
        outputs = [get_expectation(*self._formula_key)]

        def compute_expected_counts(bindings: Bindings) -> Array:
            return np.asarray(Evaluator(outputs, self.own_parameters, bindings)(values)[0])

        by_template = {
            t: self._get_rows(t).compute_jacobian(compute_expected_counts)
            if self._is_uncorrelated(t)
            else self._compute_bin_derivatives(
                lambda cost: compute_expected_counts(cost.bindings), t, includes_empty=True
            )
            for t in self.templates.uncertain_templates
        }
        return expected, by_free, by_template

    def remeasured(self, at: At, rng: np.random.Generator | None) -> Self:
        """Build this term for a histogram generated at the true values `at`; Asimov data if `rng` is None."""
        return self.generate_toys(at, rng, 1)[0]

    def generate_toys(self, at: At, rng: np.random.Generator | None, count: int) -> list[Self]:
        """Build this term for `count` histograms generated at the true values `at`."""
        if (channel := self._channel_data) is None:
            expected = self._expectation(self._validate_values(at))[0]
        else:
            expected = channel.compute_valid_counts(self.model, at)
        return [self._draw_toy(expected, rng) for _ in range(count)]

    def _draw_toy(self, expected: Array, rng: np.random.Generator | None) -> Self:
        templates = self.templates.resample_contents(rng)
        contents = self.contents.draw_contents(expected, rng, keep_total=not self.extended)
        arrays = np.zeros((2, *self.data.shape))
        arrays[0][self.selection], arrays[1][self.selection] = contents.counts, contents.variances
        data = self.data.replace_contents(*arrays)
        return self.evolve_state(
            templates=templates, contents=contents, data=data, includes_constraints=False
        )

    def build_generating_likelihood(self) -> Self | None:
        if self.contents.is_weighted:
            return None
        if self.variance != "poisson":
            return self.evolve_state(variance="poisson").build_generating_likelihood()
        return super().build_generating_likelihood()

    def _build_profile(self) -> Profile | None:
        components = split_model(self._evaluated_model, self.windows, self.extended, integrate_bin)
        contents = self.contents
        has_cancellation = ((contents.counts <= 0) & (contents.variances > 0)).any()
        if components is None or self.variance != "poisson" or has_cancellation:
            return None
        bindings, scale = self.bindings, self.bindings[SCALE]
        cells = build_bin_cells(self.templates.uncertain_templates, self.bins.edges, self.selection, contents)
        return cells and self.templates.build_profile(cells, components, contents, bindings, factor=scale)

    def diagnose_failure(self, values: Array) -> str:
        expected, squares = self._evaluate_bins(values, self.bindings)
        rows = np.flatnonzero(~np.isfinite(squares))
        if not rows.size:
            return "the model is zero or undefined in the entire range. Choose other starting values"
        other_bins = f", and likewise in {rows.size - 1} more" if rows.size > 1 else ""
        has_templates = self.templates.compute_probabilities()
        advice = "Merge bins where a template is empty" if has_templates else "Choose other starting values"
        return (
            f"{self.bins.describe_row(rows[0])} has the content {self.contents.counts[rows[0]]:g}, but the "
            f"model expects {expected[rows[0]]:g}{other_bins}. {advice}, add a component that covers the "
            "bin, or narrow the range"
        )

    @cached_property
    def _expectation(self) -> Evaluator:
        return Evaluator([get_expectation(*self._formula_key)], self.model.parameters, self.bindings)

    def _is_uncorrelated(self, template: Template) -> bool:
        """Return whether each bin of `template` affects only one bin of the data."""
        is_in_normalisation = not self.extended or template.bin_probabilities in set(
            sort_nodes_topologically([self.formula])
        )
        return not is_in_normalisation and has_nested_bins(template, self.bins.edges)

    def _get_rows(self, template: Template) -> TemplateRows:
        return TemplateRows(template, self.bins, self.templates, self.bindings)

    def _compute_residuals(self, values: Array, bindings: Bindings) -> Array:
        """Compute the residuals without the errors of the templates."""
        expected, squares = self._evaluate_bins(values, bindings)
        return np.asarray(np.sign(self.contents.counts - expected) * np.sqrt(np.maximum(squares, 0.0)))

    def _evaluate_bins(self, values: Array, bindings: Bindings) -> Array:
        """Evaluate the expected content and the squared residual of each fitted bin."""
        if self._channel_data and self.variance == "poisson" and not self.contents.is_weighted:
            expected = self._channel_data.compute_expected_counts(values)
            return np.array([expected, compute_deviances(self.contents.counts, expected)])
        squares = get_squared_residuals(*self._formula_key, self.variance, self.contents.is_weighted)
        outputs = [get_expectation(*self._formula_key), squares]
        return Evaluator(outputs, self.own_parameters, bindings)(values)

    def _compute_scores(self, free: Sequence[Parameter], values: Array) -> tuple[Array, Array, Array]:
        """Compute ν, its Jacobian, and the Jacobian divided by the variance that the cost assumes per bin."""
        outputs = [get_expectation(*self._formula_key)]
        table = Evaluator(outputs, self.own_parameters, self.bindings, by=free, order=1)(values)
        expected, jacobian = table[0], table[1:]
        variances = compute_assumed_variances(self.contents, expected, self.variance)
        scores = np.divide(jacobian, variances, out=np.zeros_like(jacobian), where=variances > 0)
        return expected, jacobian, scores

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model}, {self.rows} bins)"


class BinnedNLL(BinnedCost):
    """The binned likelihood 2 Σ (ν - k + k ln(k / ν)), for the bin contents k and the model's integrals ν.

    For a model with yields this is the Poisson likelihood. Without yields, ν is scaled to the sum of the
    data, which gives the multinomial likelihood. The minimum is the deviance, a goodness of fit.
    For a weighted histogram the sum is divided by the mean weight Σw² / Σw, and the errors use the variances.

    Parameters
    ----------
    model : PDF
        The model. For a `Simultaneous` model, the result is the sum of one cost per channel.
    data : Histogram
        Or any input of `Histogram`, such as the output of `np.histogram`.
    ranges : tuple, mapping or list of these, optional
        The windows to fit, whose bounds must be bin edges. Yields still refer to the full range.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.Parameter("n", 5) * fk.Uniform(fk.Observable("x", 0, 6))
    >>> result = fk.fit(fk.BinnedNLL(model, fk.Histogram([0, 1, 2, 0, 5, 4], range(7))))
    >>> round(result.values["n"], 6), round(result.errors["n"], 4), round(result.minimum, 4)
    (12.0, 3.4641, 13.3218)
    """
