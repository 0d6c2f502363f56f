"""sWeights, which unfold one component of a fitted sum in observables that were not fitted."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.curves.matrix_products import factorise_gram_matrix
from fitkit.costs.fit_ranges import compute_range_mask, integrate_windows
from fitkit.costs.protocols import ModelTerm, get_channel
from fitkit.costs.unbinned import UnbinnedCost, convert_to_dataset
from fitkit.costs.unbinned.distributed import DistributedNLL, build_partitioned_data_error, is_partitioned
from fitkit.data import Dataset, Histogram
from fitkit.data.sweighted import WeightVariation, build_fitted_observable_error, create_sweighted_dataset
from fitkit.engine import Evaluator
from fitkit.errors import FitError, InputError, build_unknown_name_error
from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import Tabular
from fitkit.fitting import FitResult
from fitkit.graph import Array, Expression, Observable
from fitkit.graph.expression import ZERO
from fitkit.graph.logarithms import build_stable_log, stabilise_value
from fitkit.graph.parameter import ByName, collect_parameters, get_name, resolve_values
from fitkit.pdfs import PDF, Sum
from fitkit.pdfs.sampling import Events
from fitkit.studies.arguments import validate_result
from fitkit.studies.splot_variation import Sensitivity, compute_weight_variation

_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 200, 1e-11
#: The step of the finite differences by the shapes, in standard deviations.
_SHAPE_STEP = 0.01


class SWeights(Tabular, Mapping[str, Array]):
    """A mapping from each yield to one sWeight per row of the data. Returned by `sweights`.

    A key is a yield, its name or its component PDF. Rows outside the fit range have the weight 0.

    Parameters
    ----------
    model : PDF
        The fitted sum.
    data : Dataset
        All events.
    used : ndarray of bool
        For each row of `data`, whether it is in the fit range.
    weights : ndarray
        One row per yield, and one column per event in the fit range.
    yields : Estimate
        The yields in the fit range with the shapes fixed. Each equals the sum of its weights.
    sensitivity : Sensitivity or callable, optional
        The dependence of the weights on the data, or a function that computes it on first use. Without it,
        fits treat the weights as constants.

    Examples
    --------
    >>> import fitkit as fk
    >>> x = fk.Observable("x", 0, 2)
    >>> model = fk.Parameter("n_sig", 1) * fk.Generic(x < 1, x) + fk.Parameter("n_bkg", 1) * fk.Uniform(x)
    >>> weights = fk.sweights(fk.fit(model, [0.5, 0.5, 0.5, 1.5]))
    >>> list(weights), round(weights.yields.values["n_sig"], 9)
    (['n_sig', 'n_bkg'], 2.0)
    """

    def __init__(
        self,
        model: Sum,
        data: Dataset,
        used: NDArray[np.bool_],
        weights: Array,
        yields: Estimate,
        sensitivity: Sensitivity | Callable[[], Sensitivity] | None = None,
    ) -> None:
        self._sensitivity = sensitivity
        self.model, self.data, self.used, self.yields = model, data, used, yields
        table = np.zeros((len(weights), len(data)))
        for row, row_weights in zip(table, weights, strict=True):
            row[used] = row_weights
        self._weights: dict[str, Array] = dict(zip(yields.names, set_read_only(table), strict=True))

    @property
    def sensitivity(self) -> Sensitivity | None:
        """Internal: the dependence of the weights on the data."""
        source = self._sensitivity
        self._sensitivity = sensitivity = source() if callable(source) else source
        return sensitivity

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sensitivity": self.sensitivity}

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, PDF) and key in self.model.pdfs:
            key = self.model.coefficients[self.model.pdfs.index(key)]
        if str(get_name(key)) not in self._weights:
            raise build_unknown_name_error("yield", get_name(key), "The model", self._weights)
        return self._weights[str(get_name(key))]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def dataset(self, component: Any) -> Dataset:
        """Build the events in the fit range, weighted for one component.

        Parameters
        ----------
        component : str, Parameter or PDF
            A yield, its name or its component.

        Returns
        -------
        Dataset
            All columns except the fitted observables, whose weighted distributions are biased. An unbinned
            fit of these events includes the statistical variation of the weights in its errors.

        Examples
        --------
        >>> import fitkit as fk
        >>> x = fk.Observable("x", 0, 2)
        >>> model = fk.Parameter("s", 1) * fk.Generic(x < 1, x) + fk.Parameter("b", 1) * fk.Uniform(x)
        >>> weights = fk.sweights(fk.fit(model, {"x": [0.5, 0.5, 0.5, 1.5], "t": [1, 2, 7, 8]}))
        >>> weights.dataset("s").weights.round(9)
        array([ 1.,  1.,  1., -1.])
        """
        weights, variation = self[component], None
        if self.sensitivity is not None:
            index = [row is weights for row in self.values()].index(True)
            table = np.array([row[self.used] for row in self.values()])
            variation = compute_weight_variation(self.sensitivity, table, index)
        return self._build_dataset(weights, variation)

    def _build_dataset(self, weights: Array, variation: WeightVariation | None) -> Dataset:
        fitted_names = frozenset(x.name for x in self.model.observables)
        columns = {name: self.data[name][self.used] for name in self.data.names if name not in fitted_names}
        if not columns:
            raise build_fitted_observable_error(min(fitted_names))
        dataset = Dataset.adopt_arrays(columns, weights[self.used], self.data.units)
        return create_sweighted_dataset(dataset, fitted_names, variation)

    def histogram(self, component: Any, observables: Observable | list[Observable], bins: Any) -> Histogram:
        """Build the distribution of one component in observables that were not fitted.

        Parameters
        ----------
        component : str, Parameter or PDF
            A yield, its name or its component.
        observables, bins
            As in `Dataset.binned`.

        Returns
        -------
        Histogram
            The contents Σw, with the variances Σw².

        Examples
        --------
        >>> import fitkit as fk
        >>> x, t = fk.Observable("x", 0, 2), fk.Observable("t", 0, 10)
        >>> model = fk.Parameter("s", 1) * fk.Generic(x < 1, x) + fk.Parameter("b", 1) * fk.Uniform(x)
        >>> weights = fk.sweights(fk.fit(model, {"x": [0.5, 0.5, 0.5, 1.5], "t": [1, 2, 7, 8]}))
        >>> weights.histogram("b", t, 2).counts.round(9) + 0
        array([0., 2.])
        """
        return self._build_dataset(self[component], None).binned(observables, bins)

    def _format_caption(self) -> list[str]:
        return [f"sWeights of {len(self.data)} events, which add up to these yields:"]

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        return self.yields.format_table()


def sweights(result: FitResult, data: Any = None, *, channel: Any = None) -> SWeights:
    """Compute sWeights wₖ(x) = Σⱼ Vₖⱼ fⱼ(x) / D(x), with D = Σ Nⱼ fⱼ and V⁻¹ = Σ over events of f fᵀ / D².

    The shapes f are those of `result`. The yields N are solved again without limits or constraints, so that
    the weights of each event sum to 1 and those of each component sum to its yield.

    Parameters
    ----------
    result : FitResult
        The fit of a sum of components, each with one yield or fraction.
    data : Dataset or array_like, optional
        The events to weight. The default is the fitted events; required for a binned fit.
    channel : optional
        The channel of a simultaneous fit, or the index among the PDF terms of a sum of costs.

    Returns
    -------
    SWeights
        The weights by yield.

    Raises
    ------
    FitError
        If a yield is blind, or the events do not determine the yields.

    Examples
    --------
    >>> import fitkit as fk
    >>> x = fk.Observable("x", 0, 2)
    >>> signal, background = fk.Generic(x < 1, x), fk.Uniform(x)
    >>> model = fk.Parameter("n_sig", 10) * signal + fk.Parameter("n_bkg", 10) * background
    >>> fk.sweights(fk.fit(model, fk.Dataset({"x": [0.5, 0.5, 0.5, 1.5]})))["n_sig"].round(9)
    array([ 1.,  1.,  1., -1.])
    """
    term = _select_term(validate_result(result, "sweights"), channel)
    model = term.model
    if not isinstance(model, Sum) or len(model.pdfs) < 2 or any(n.axes for n in model.coefficients):
        raise InputError(f"sweights requires a sum of PDFs with one yield or fraction each, but got {model}.")
    # The yields are solved again, so result.valid matters only if a shape parameter is free.
    if not result.valid and set(result.free) & {p.name for pdf in model.pdfs for p in pdf.parameters}:
        raise FitError(f"sweights requires a valid fit, but result.valid is False: {result.message}")
    for name in {p.name for p in collect_parameters(*model.coefficients)} & set(result.blind):
        raise FitError(f"The sum of the sWeights would reveal the blind {name!r}. Unblind it and fit again.")
    if is_partitioned(data) or (data is None and isinstance(term, DistributedNLL)):
        raise build_partitioned_data_error("sweights")
    if data is None and not isinstance(term, UnbinnedCost):
        raise InputError(
            "sweights got data=None, but a binned fit has no events to weight. Pass them, as in "
            "fk.sweights(result, data)."
        )
    events = term.data if data is None else convert_to_dataset(model, data)
    selection = compute_range_mask(model, events, term.windows)
    in_range, rows = np.zeros(len(events), dtype=bool), slice(None) if selection is None else selection
    in_range[rows] = True
    event_weights = (np.ones(len(events)) if events.weights is None else events.weights)[rows]
    columns = {x: events[x][rows] for x in model.observables + model.conditions}
    values = resolve_values(model.parameters, result)
    names, shapes, sizes = _evaluate_components(model, term.windows, values, columns)
    weights = _solve_weights(shapes, event_weights, sizes * event_weights.sum() / sizes.sum(), names)
    yields = ByName(zip(names, weights.sum(axis=1), strict=True))
    estimate = Estimate(yields, Covariance.from_factor(factorise_gram_matrix(weights).T))
    sensitivity = partial(_compute_sensitivity, result, term, columns, event_weights, weights)
    return SWeights(model, events, in_range, weights, estimate, sensitivity)


def _compute_sensitivity(
    result: FitResult, term: ModelTerm, columns: Events, event_weights: Array, weights: Array
) -> Sensitivity:
    """Differentiate `weights` by solving for them again with each shift of the shapes."""
    model = term.model
    assert isinstance(model, Sum)
    values = resolve_values(model.parameters, result)
    names, shapes, _ = _evaluate_components(model, term.windows, values, columns)
    sums, shifts = weights.sum(axis=1), _compute_shape_shifts(result, model)
    derivatives = np.zeros((shifts.shape[1], *weights.shape))
    for derivative, shift in zip(derivatives, shifts.T, strict=True):
        shifted = _evaluate_components(model, term.windows, values + _SHAPE_STEP * shift, columns)[1]
        derivative[:] = (_solve_weights(shifted, event_weights, sums, names) - weights) / _SHAPE_STEP
    influences = np.zeros((len(derivatives), len(event_weights)))
    if len(derivatives) and _is_fitted_sample(term, event_weights):
        influences = _compute_shape_influences(result, term, columns, event_weights, shifts)
    explained, axes = np.linalg.eigh(influences @ influences.T)
    has_other_measurements = len(result.problem.terms) > 1 or not influences.any()
    external = (axes * np.maximum(1 - explained, 0) * has_other_measurements) @ axes.T
    return Sensitivity(shapes / (sums @ shapes), derivatives, influences, external)


def _compute_shape_shifts(result: FitResult, model: Sum) -> Array:
    """Return a factor of the covariance of the shapes, with one row for each of `model.parameters`."""
    names = {p.name for pdf in model.pdfs for p in pdf.parameters} & set(result.free) - set(result.at_limit)
    mask = np.array([p.name in names for p in model.parameters], dtype=bool)
    rows = [result.names.index(p.name) for p in model.parameters if p.name in names]
    shifts = np.zeros((len(mask), len(rows)))
    if rows:
        shifts[mask] = factorise_gram_matrix(np.nan_to_num(result.covariance.factor[rows])).T
    return shifts


def _is_fitted_sample(term: ModelTerm, event_weights: Array) -> bool:
    """Return whether the fitted data have the sum of `event_weights`, and so are the same events."""
    if isinstance(term, BinnedCost):
        total: Any = term.contents.counts.sum()
    else:
        total = (
            term.weights.sum() if isinstance(term, UnbinnedCost) and term.weights is not None else term.rows
        )
    return math.isclose(total or 0, event_weights.sum())


def _compute_shape_influences(
    result: FitResult, term: ModelTerm, columns: Events, event_weights: Array, shifts: Array
) -> Array:
    """Return each event's effect 2 H⁻¹ score on the shapes, in units of the columns of `shifts`."""
    model, is_shape = term.model, shifts.any(axis=1)
    free = [p for p in model.parameters if p.name in result.free]
    log_density = build_stable_log(model.intensity if term.extended else model.density)
    evaluator = Evaluator([log_density], model.parameters, columns, by=free, order=1)
    scores = evaluator(resolve_values(model.parameters, result)).reshape(len(free) + 1, -1)[1:]
    if not term.extended:  # The gradient of the normalisation in the fit range equals the mean score.
        scores = scores - np.average(scores, axis=1, weights=event_weights)[:, None]
    factor = np.nan_to_num(result.minimiser_outcome.curvature.factor)
    shape_rows, free_rows = (
        factor[[result.free.index(p.name) for p in parameters]]
        for parameters in (itertools.compress(model.parameters, is_shape), free)
    )
    return np.asarray(np.linalg.solve(shifts[is_shape], shape_rows @ free_rows.T) @ scores * event_weights)


def _select_term(result: FitResult, channel: Any) -> ModelTerm:
    terms = [term for term in result.problem.terms if isinstance(term, ModelTerm)]
    labels = [index if (label := get_channel(term)) is None else label for index, term in enumerate(terms)]
    if channel is None and len(terms) == 1:
        return terms[0]
    if channel not in labels:
        raise InputError(f"sweights requires one PDF. Choose channel= from {labels}, but got {channel!r}.")
    return terms[labels.index(channel)]


def _evaluate_components(
    model: Sum, windows: Any, values: Array, columns: Events
) -> tuple[list[str], Array, Array]:
    """Return each distinct coefficient's name, density (up to a factor per event) and size in `windows`."""
    components: dict[Expression, list[PDF]] = {}
    for coefficient, pdf in zip(model.coefficients, model.pdfs, strict=True):
        components.setdefault(coefficient, []).append(pdf)
    log_densities, sizes = [], []
    for coefficient, pdfs in components.items():
        integral = sum((1 if windows is None else integrate_windows(pdf, windows) for pdf in pdfs), ZERO)
        log_densities.append(build_stable_log(sum((pdf.density for pdf in pdfs), ZERO) / integral))
        sizes.append(stabilise_value(coefficient * integral))
    log_table, size_table = (
        Evaluator(outputs, model.parameters, columns)(values).reshape(len(components), -1)
        for outputs in (log_densities, sizes)
    )
    log_table -= reduce(np.maximum, log_table)
    shape = len(components), len(columns[model.observables[0]])
    shapes = np.broadcast_to(np.exp(log_table, out=log_table), shape)
    return [str(get_name(coefficient)) for coefficient in components], shapes, size_table.mean(axis=1)


def _solve_weights(shapes: Array, event_weights: Array, yields: Array, names: list[str]) -> Array:
    """Solve for the yields by Newton steps N → 2 N - V·1, and return the sWeights with one row per yield."""
    weight_scale = float(np.abs(event_weights).mean()) if len(event_weights) else 1.0
    previous_norm, ratios, weighted = np.inf, np.empty(shapes.shape), np.empty(shapes.shape)
    for _ in range(_MAX_NEWTON_STEPS):
        np.divide(shapes, np.matmul(yields, shapes, out=weighted[0]), out=ratios)
        information = np.vecdot(np.multiply(ratios, event_weights, out=weighted)[:, None], ratios)
        with np.errstate(all="ignore"):
            scale = information.diagonal() ** -0.5
            scaled = information * scale * scale[:, None]
        if not (np.isfinite(scaled).all() and np.linalg.eigvalsh(scaled)[0] > 1e-12):
            break
        covariance, gradient = np.linalg.inv(scaled) * scale * scale[:, None], ratios @ event_weights - 1
        step = covariance @ gradient
        step_norm = np.sqrt(max(float(step @ gradient), 0.0) / weight_scale)  # in standard deviations
        # step_norm stops decreasing once rounding errors dominate.
        if step_norm < _NEWTON_TOLERANCE or 0.5 * previous_norm <= step_norm < 1e-6:
            return np.asarray(np.matmul(covariance, weighted, out=ratios))
        # Damping by 1 + step_norm keeps the total density positive at every event.
        yields, previous_norm = yields + step / (1 + step_norm * (step_norm > 0.1)), step_norm
    raise FitError(
        f"The events do not determine the yields {names}: two shapes are degenerate, or one has no events in "
        "its support. Merge or remove components."
    )
