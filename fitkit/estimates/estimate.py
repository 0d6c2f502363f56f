"""Named values with a covariance, and first-order error propagation."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self, overload, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from fitkit.engine import Evaluator
from fitkit.engine.evaluation import bind_points, reshape_output
from fitkit.engine.floats import convert_to_floats
from fitkit.engine.tracing import convert_function, is_python_function
from fitkit.errors import DomainError, InputError, import_extra
from fitkit.estimates.completion import CompletableProperty
from fitkit.estimates.covariance import Covariance
from fitkit.estimates.formatting import Tabular, format_rounded
from fitkit.estimates.propagation_results import Measurement, Prediction
from fitkit.estimates.validation import build_named_covariance
from fitkit.graph import Argument, Array, At, Expression, Parameter, convert_to_expression
from fitkit.graph.blinding import BlindValue, bind_zero_offsets, reveal_blinding_offset
from fitkit.graph.caching import weak_cache
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.parameter import ByName, collect_labels, collect_parameters, get_name, resolve_values
from fitkit.graph.tables import Bindings, collect_observables
lazy from fitkit.engine.call_fusion import fuse_coupled_calls
lazy from fitkit.estimates.latex import escape_latex, format_latex_label, format_latex_table


@runtime_checkable
class HasIntensity(Protocol):
    """A PDF, as far as `Estimate.predict` uses it."""

    @property
    def intensity(self) -> Expression: ...


class Estimate(Tabular):
    """Named values with a covariance: the base class of fit results, averages and Kalman states.

    Parameters
    ----------
    values : mapping of str or Parameter to float
    covariance : Covariance or array_like, optional
        The covariance matrix, which may be semi-definite.
    errors : mapping or array_like, optional
        Independent standard deviations, instead of `covariance`.

    Examples
    --------
    >>> import fitkit as fk
    >>> estimate = fk.Estimate({"a": 0.55, "b": 10.04}, covariance=[[0.04, -0.03], [-0.03, 0.11]])
    >>> estimate.propagate(fk.Parameter("a") + fk.Parameter("b"))
    10.59 ± 0.30
    """

    _blind_parameters: tuple[BlindValue, ...] = ()
    #: The names of values that were propagated from blind values, and so cannot be unblinded.
    derived_from_blind: tuple[str, ...] = ()
    #: In the result of `unblind`, the blind value of each parameter that was unblinded.
    blind_values: Mapping[str, float] = frozendict()
    #: By name, the `label` of each parameter that has one.
    parameter_labels: Mapping[str, str] = frozendict()

    def __init__(
        self,
        values: Mapping[Any, float],
        covariance: Covariance | ArrayLike | None = None,
        *,
        errors: Mapping[Any, float] | ArrayLike | None = None,
    ) -> None:
        if not isinstance(values, Mapping):
            raise InputError(f"Estimate: values must be a mapping from names to floats, not {values!r:.60}.")
        names = [get_name(key) for key in values]
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError(f"Estimate: values needs one or more string keys, but got {values!r:.60}.")
        numbers = convert_to_floats(list(values.values()), "The values of an Estimate")
        for name, number in zip(names, numbers.tolist(), strict=True):
            if numbers.ndim > 1 or not math.isfinite(number):
                raise InputError(f"Estimate: the value of {name!r} must be a finite number, not {number}.")
        self._values = ByName(zip(names, numbers.tolist(), strict=True))
        self._covariance = build_named_covariance(names, covariance, errors)
        self.parameter_labels = collect_labels(key for key in values if isinstance(key, Parameter))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the values, in order."""
        return self._covariance.names

    @CompletableProperty
    def values(self) -> ByName[float]:
        """The values, indexed by name or parameter."""
        return self._values

    @CompletableProperty
    def errors(self) -> ByName[float]:
        """The standard deviations, indexed by name or parameter."""
        return _get_named_errors(self._covariance)

    @CompletableProperty
    def covariance(self) -> Covariance:
        """The covariance of the values."""
        return self._covariance

    @property
    def free(self) -> tuple[str, ...]:
        """The names of the values that are not fixed."""
        return self.names

    @property
    def valid(self) -> bool:
        """Whether the values and errors are reliable. Only a fit result can be invalid."""
        return True

    @property
    def blind(self) -> ByName[BlindValue]:
        """The parameters whose entries in `values` include a blinding offset."""
        return ByName((p.name, p) for p in self._blind_parameters if p.name in self._values)

    @property
    def blind_names(self) -> tuple[str, ...]:
        """The names in `blind` and in `derived_from_blind`."""
        return (*self.blind, *self.derived_from_blind)

    def record_blind_parameters(self, parameters: Iterable[Parameter], derived: Iterable[str] = ()) -> Self:
        """Internal: record the blind `parameters` and the names `derived` from blind values, in place."""
        self._blind_parameters = tuple(p for p in parameters if isinstance(p, BlindValue))
        self.derived_from_blind = tuple(name for name in derived if name in self._values)
        return self

    def unblind(self, *phrases: str) -> Estimate:
        """Subtract the blinding offsets from the values. The covariance is unchanged.

        Parameters
        ----------
        *phrases : str
            The phrase of each blind parameter.

        Returns
        -------
        Estimate
            The true values. It is valid as `at=` or `start=` for blind and non-blind models.

        Examples
        --------
        >>> import fitkit as fk
        >>> mass = fk.BlindParameter("mass", 91.0, phrase="no peeking", scale=1)
        >>> fk.fit(fk.Constraint(mass, 91.19, 0.02)).unblind("no peeking")
        Unblinded: mass.
        name   value  error
        -------------------
        mass  91.190  0.020
        """
        self.reject_derived_blind_values(self.names, "unblind")
        if not self.blind or not self.valid:
            reason = (
                "no parameter is blind"
                if self.valid
                else "the fit is invalid. See result.message, and refit until result.valid is True"
            )
            raise InputError(f"This result cannot be unblinded: {reason}.")
        true_values = {
            name: self.values[name] - reveal_blinding_offset(p, phrases) for name, p in self.blind.items()
        }
        blind_values = {name: self.values[name] for name in true_values}
        return Unblinded({**self.values, **true_values}, self.covariance, blind_values).inherit_labels(self)

    def inherit_labels(self, source: Estimate) -> Self:
        """Internal: copy the `parameter_labels` of `source`, in place."""
        self.parameter_labels = source.parameter_labels
        return self

    def reject_derived_blind_values(self, names: Sequence[str], caller_name: str) -> None:
        """Internal: raise `InputError` if any of `names` is in `derived_from_blind`."""
        for name in filter(self.derived_from_blind.__contains__, names):
            raise InputError(
                f"{caller_name}: {name!r} was propagated from a blind value, so its offset is unknown. "
                "Pass the original result instead, and call propagate afterwards."
            )

    def select(self, names: Sequence[Any]) -> Estimate:
        """Return the marginal estimate of a subset of the values.

        Parameters
        ----------
        names : sequence of str or Parameter
            The quantities, in the order of the result.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> import fitkit as fk
        >>> estimate = fk.Estimate({"a": 3.0, "b": 1.0}, errors=[0.3, 0.4])
        >>> estimate.select(["b"]).names
        ('b',)
        """
        if not self.valid:
            raise InputError(
                f"select: the fit is invalid, and the subset names={names!r:.80} would lose valid=False. See "
                "result.message, and refit."
            )
        covariance = self._covariance.select([names] if isinstance(names, str | Expression) else names)
        subset = Estimate({name: self.values[name] for name in covariance.names}, covariance).inherit_labels(
            self
        )
        return subset.record_blind_parameters(self.blind.values(), self.derived_from_blind)

    @overload
    def propagate(self, formula: Argument) -> Measurement: ...
    @overload
    def propagate(self, formula: Mapping[str, Argument] | Sequence[Argument]) -> Estimate: ...
    def propagate(self, formula: Any) -> Measurement | Estimate:
        """Propagate the errors through a formula to first order, σ² = Jᵀ C J, with exact derivatives.

        Parameters are matched by name, and one that the estimate lacks must be fixed. A blind parameter
        enters with its blind value, and the result is marked as blind.

        Parameters
        ----------
        formula : Expression, or a mapping or list of them

        Returns
        -------
        Measurement or Estimate
            For a mapping or a list, an `Estimate` that includes the correlations.

        Examples
        --------
        >>> import fitkit as fk
        >>> estimate = fk.Estimate({"a": 3.0, "b": 1.0}, errors=[0.3, 0.4])
        >>> estimate.propagate(fk.Parameter("a") + fk.Parameter("b"))
        4.00 ± 0.50
        """
        is_collection = isinstance(formula, Mapping | list | tuple)
        formulae = (
            formula.values() if isinstance(formula, Mapping) else formula if is_collection else [formula]
        )
        expressions = [convert_to_expression(item) for item in formulae]
        for observable in collect_observables(*expressions):
            raise InputError(
                f"The formula depends on the observable {observable.name!r}, so it is not a scalar. "
                "Use predict(formula, points) for a curve."
            )
        values, factor = self._linearise_at_reported_values(expressions)
        for expression, value, row in zip(expressions, values, factor, strict=True):
            has_infinite_gradient = not np.isfinite(row).all() and np.isfinite(self._covariance.errors).all()
            if has_infinite_gradient or not np.isfinite(value):
                at = {p.name: self.values.get(p.name, p.value) for p in collect_parameters(expression)}
                raise DomainError(
                    f"{expression!s:.200} has no finite value or gradient at {at}, so no error can be "
                    "propagated. Check the formula, or transform the bounds of an interval instead."
                )
        is_blind = [bool(self._find_blind_names(item)) for item in expressions]
        if not is_collection:
            error = float(Covariance.from_factor(factor).errors[0])
            return Measurement(float(values[0]), error, blind=is_blind[0])
        names = list(formula) if isinstance(formula, Mapping) else [str(item) for item in expressions]
        estimate = Estimate(dict(zip(names, values, strict=True)), Covariance.from_factor(factor, names))
        return estimate.record_blind_parameters((), itertools.compress(estimate.names, is_blind))

    def _find_blind_names(self, formula: Expression) -> tuple[str, ...]:
        """Include parameters that are blind only in `formula`, as for values copied from a blind result."""
        blind, parameters = set(self.blind_names), collect_parameters(formula)
        blind |= {p.name for p in parameters if isinstance(p, BlindValue)}.difference(self.blind_values)
        return tuple(parameter.name for parameter in parameters if parameter.name in blind)

    def _linearise_at_reported_values(
        self, formulae: Sequence[Expression], columns: Bindings = frozendict()
    ) -> tuple[Array, Array]:
        """Linearise at the values that this estimate reports, which may be blind."""
        zero_offsets = bind_zero_offsets(collect_parameters(*formulae))
        return self.linearise_formulae(formulae, {**columns, **zero_offsets}, at=self.values)

    def predict(self, curve: Any, points: Any) -> Prediction:
        """Evaluate a curve at `points`, with the covariance J C Jᵀ between them.

        Parameters
        ----------
        curve : Expression, PDF or callable
            For a PDF, the curve is the density times the total yield. A callable is f(x, *parameters).
        points : array_like, or mapping of names to arrays

        Returns
        -------
        Prediction
            A blind parameter enters with its blind value, and the prediction is marked as blind.

        Examples
        --------
        >>> import fitkit as fk
        >>> x, slope = fk.Observable("x"), fk.Parameter("slope")
        >>> fk.Estimate({"slope": 2.0}, errors=[0.1]).predict(slope * x, [1, 10])
        <Prediction: 2.00 ± 0.10, 20.0 ± 1.0>
        """
        if is_python_function(curve):
            curve = convert_function(curve, points, self.values)
        formula = (
            stabilise_value(curve.intensity)
            if isinstance(curve, HasIntensity)
            else convert_to_expression(curve)
        )
        bindings, shape = bind_points(collect_observables(formula), points)
        values, factors = self._linearise_at_reported_values(
            [fuse_coupled_calls(formula, bindings)], bindings
        )
        factor = np.broadcast_to(factors[0], (math.prod(shape), factors.shape[-1]))
        errors, blind = Covariance.from_factor(factor).errors, self._find_blind_names(formula)
        return Prediction(reshape_output(values[0], shape), reshape_output(errors, shape), factor, blind)

    def linearise_formulae(
        self, formulae: Sequence[Expression], bindings: Bindings | None = None, at: At = None
    ) -> tuple[Array, Array]:
        """Internal: return the values of `formulae` and the covariance factor J F (last axis: that of F)."""
        parameters = collect_parameters(*formulae)
        for parameter in parameters:
            if parameter.name not in self._values and not parameter.fixed:
                raise InputError(
                    f"The formula depends on the free parameter {parameter.name!r}, but the estimate has "
                    f"only {list(self.names)}. Fix that parameter, or use an estimate that includes it."
                )
        errors = self.errors
        variables = [parameter for parameter in parameters if errors.get(parameter.name, 0.0) != 0]
        evaluator = Evaluator(formulae, parameters, bindings, by=variables, order=1)
        results = evaluator(resolve_values(parameters, at or self))
        formula_count = len(formulae)
        jacobian = results[formula_count:].reshape(formula_count, len(variables), *results.shape[1:])
        factor = self._covariance.select_factor_rows(list(map(self._covariance.get_index, variables)))
        has_error = np.isfinite(factor).all(axis=1)
        with np.errstate(invalid="ignore"):  # jacobian may hold infinities
            propagated = np.moveaxis(jacobian[:, has_error], 1, -1) @ factor[has_error]
        propagated[jacobian[:, ~has_error].any(axis=1)] = np.nan
        return results[:formula_count], propagated

    def format_summary(self) -> list[str]:
        """Internal: return the lines that are printed above the table."""
        return []

    def format_table(self) -> tuple[list[str], list[list[str]]]:
        """Internal: return the header and the rows of the printed table."""
        errors = self.errors
        rows = [[name, *format_rounded(value, errors[name])] for name, value in self._values.items()]
        return ["name", "value", "error"], rows

    def build_records(self) -> dict[str, dict[str, Any]]:
        """Internal: return the fields of each name for `to_pandas` and `to_latex`."""
        errors, blind = self.errors, self.blind_names
        return {
            name: {"value": value, "error": errors[name], **({"blind": name in blind} if blind else {})}
            for name, value in self._values.items()
        }

    def to_pandas(self) -> Any:
        """Convert to a pandas data frame, at full precision.

        Returns
        -------
        pandas.DataFrame
            One row per name. `attrs["valid"]` holds `valid`.

        Examples
        --------
        >>> import fitkit as fk
        >>> estimate = fk.Estimate({"a": 3.0, "b": 1.0}, errors=[0.3, 0.4])
        >>> estimate.to_pandas()["error"].tolist()
        [0.3, 0.4]
        """
        pandas = import_extra("pandas", "to_pandas")
        frame = pandas.DataFrame.from_dict(self.build_records(), orient="index").rename_axis("name")
        frame.attrs["valid"] = self.valid
        return frame

    def to_latex(self, labels: Mapping[Any, str] | None = None) -> str:
        r"""Format a LaTeX table, with values rounded to their errors or to their computed MINOS intervals.

        Parameters
        ----------
        labels : mapping, optional
            LaTeX that replaces names, such as {"tau": r"$\tau$"}. The default is each parameter's `label`.
            Other names and their units are escaped.

        Returns
        -------
        str
            A `tabular` environment.

        Examples
        --------
        >>> import fitkit as fk
        >>> print(fk.Estimate({"n_sig": 301.3}, errors=[19.6]).to_latex().splitlines()[4])
        n\_sig & $301 \pm 20$ \\
        """
        if not isinstance(labels, Mapping | None):
            raise InputError(f'labels maps names to LaTeX, as in {{"a": "$a_0$"}}, but got {labels!r:.60}.')
        records = ByName(self.build_records().items())
        labels_by_name = {name: format_latex_label(text) for name, text in self.parameter_labels.items()}
        labels_by_name |= {get_name(key): label for key, label in (labels or {}).items() if records[key]}
        for name, record in records.items():
            convert_unit = format_latex_label if name in self.parameter_labels else escape_latex
            record["unit"] = convert_unit(record.get("unit", ""))
        return format_latex_table(records, labels_by_name, self.valid)

    def _format_caption(self) -> list[str]:
        blind = self.blind_names
        return [*self.format_summary(), *([f"Blind: {', '.join(blind)}."] if blind else [])]

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        return self.format_table()


class Unblinded(Estimate):
    """The result of `Estimate.unblind`."""

    def __init__(
        self, values: Mapping[str, float], covariance: Covariance, blind_values: Mapping[str, float]
    ) -> None:
        super().__init__(values, covariance)
        self.blind_values = dict(blind_values)

    @property
    def free(self) -> tuple[str, ...]:
        return tuple(name for name, error in self.errors.items() if error)

    def select(self, names: Sequence[Any]) -> Estimate:
        subset = super().select(names)
        blind = {name: value for name, value in self.blind_values.items() if name in subset.values}
        return Unblinded(subset.values, subset.covariance, blind).inherit_labels(self)

    def format_summary(self) -> list[str]:
        return [f"Unblinded: {', '.join(self.blind_values)}."] if self.blind_values else []


@weak_cache
def _get_named_errors(covariance: Covariance) -> ByName[float]:
    """Return a cached mapping, so that a loop over `result.errors[name]` takes linear time."""
    return ByName(zip(covariance.names, covariance.errors.tolist(), strict=True))
