"""The state of a fit result, with its properties and its printed table."""

import copy
import itertools
import math
from functools import cached_property
from typing import Any, Self

import attrs

from fitkit.costs import CostFunction
from fitkit.errors import InputError
from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.block_factor import expand_rows
from fitkit.estimates.formatting import format_rounded
from fitkit.fitting.covariances import apply_fisher_information, compute_sandwich_factor
from fitkit.fitting.diagnostics import Minimum, find_plateaus
from fitkit.fitting.intervals import Interval, Intervals
from fitkit.fitting.messages import format_status_message
from fitkit.fitting.missing_variances import diagnose_missing_variances
from fitkit.fitting.problem import Problem
from fitkit.fitting.residual_std import compute_residual_std_ndf
from fitkit.fitting.search.misfit import describe_misfit
from fitkit.fitting.template_errors import diagnose_template_sparsity
from fitkit.graph import Array, Parameter
from fitkit.graph.parameter import ByName, collect_labels, find_parameter_index


class ResultState(Estimate):
    """The base of `FitResult`, without the methods that scan or test the fit."""

    def __init__(
        self, cost: CostFunction, problem: Problem, minimum: Minimum, fault: str = "", errors: str = "hesse"
    ) -> None:
        if not minimum.is_valid and not fault:
            minimum = attrs.evolve(minimum, plateau_mask=find_plateaus(problem, minimum))
        if is_fisher := errors == "fisher" and minimum.is_converged and not fault:
            minimum = apply_fisher_information(problem, minimum)
        sandwich_factor = compute_sandwich_factor(problem, minimum, is_fisher=is_fisher)
        if minimum.is_valid and not fault:
            fault = diagnose_missing_variances(problem, minimum.point.x)
            fault = fault or diagnose_template_sparsity(problem, minimum, sandwich_factor)
        self._set_state(cost, problem, minimum, fault, sandwich_factor)

    @classmethod
    def restore_state(cls, *state: Any) -> Self:
        """Build a result from saved arguments of `_set_state`, without evaluating the cost."""
        result = object.__new__(cls)
        result._set_state(*state)
        return result

    def _set_state(
        self, cost: CostFunction, problem: Problem, minimum: Minimum, reason: str, sandwich: Array | None
    ) -> None:
        self._cost, self._minimum, self._failure_reason = cost, minimum, reason
        self._problem = problem.replace_start(minimum.point.x)
        self._intervals, self._is_weighted = Intervals([]), sandwich is not None
        self._factor = minimum.curvature.stored_factor if sandwich is None else sandwich
        names = [parameter.name for parameter in problem.parameters]
        self._values = ByName(zip(names, self._problem.values.tolist(), strict=True))
        self.record_blind_parameters(problem.parameters)
        self.parameter_labels = collect_labels(problem.parameters)

    @cached_property
    def _covariance(self) -> Covariance:  # type: ignore[override]
        return Covariance.from_factor(expand_rows(self._factor, self._problem.is_free), list(self._values))

    @property
    def valid(self) -> bool:
        """Whether the fit converged to a minimum with a positive definite Hessian, possibly on a limit."""
        return self._minimum.is_valid and not self._failure_reason

    @property
    def message(self) -> str:
        """The status message, which explains why the fit is valid or invalid."""
        stds = ", ".join(f"{std:.3g}" for std in self._problem.residual_stds.values())
        note = f" The points have no errors, so their scatter is estimated from the residuals: {stds}."
        status_message = self._failure_reason or format_status_message(self._problem, self._minimum)
        status_message += note if stds and not self._failure_reason else ""
        return " ".join(filter(None, [status_message, self._misfit_note, *self._minimum.notes]))

    @cached_property
    def _misfit_note(self) -> str:
        """It is computed on demand, because for events it costs a tenth of a small fit."""
        try:
            is_testable = self._minimum.is_converged and not self._failure_reason
            misfit = describe_misfit(self._problem, self._minimum.point) if is_testable else ""
        except InputError:  # A loaded model may lack its Python function.
            return ""
        return misfit and f"The goodness of fit is poor: {misfit}. Check the model and the errors."

    @property
    def methods(self) -> tuple[str, ...]:
        """The algorithms that led to the fitted values and their errors, in the order in which they ran."""
        if not self._intervals:
            return self._minimum.methods
        return (*self._minimum.methods, "MINOS" if self._minimum.is_from_minuit else "profile crossings")

    @property
    def minimum(self) -> float:
        """The value of the cost at the fitted values, plus the penalty of any `DiscreteProfile`."""
        cost = float(self._minimum.point.value) if self.scatter is None else self._cost(at=self)
        return cost + self._problem.penalty

    @property
    def minimiser_outcome(self) -> Minimum:
        """The classified minimum with its derivatives, as `restore_state` takes it."""
        return self._minimum

    @property
    def failure_reason(self) -> str:
        """The reason for an invalid fit other than a failure of the minimiser; otherwise empty."""
        return self._failure_reason

    @property
    def scatter(self) -> float | None:
        """For points without errors, the error of each as estimated from the residuals; otherwise None.

        If several terms have no errors, this is the estimate of the first.
        """
        return next(iter(self._problem.residual_stds.values()), None)

    def scatter_ndf(self, *names: str | Parameter) -> float:
        """Return the Welch-Satterthwaite degrees of freedom of errors that depend on `scatter`.

        Parameters
        ----------
        *names : str or Parameter
            Free parameters.

        Returns
        -------
        float
            The least value among `names`; infinite if all data have errors.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.fit(fk.Parameter("a"), fk.Points([0, 1, 2], [2, 3, 5])).scatter_ndf("a")
        2.0
        """
        return compute_residual_std_ndf(
            self._problem, [find_parameter_index(self._problem.free, name) for name in names]
        )

    @property
    def cost(self) -> CostFunction:
        """The cost that was minimised."""
        return self._cost

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """All parameters of the cost, free or fixed."""
        return self._problem.parameters

    @property
    def free(self) -> tuple[str, ...]:
        """The names of the parameters that were varied."""
        return tuple(parameter.name for parameter in self._problem.free)

    @property
    def at_limit(self) -> tuple[str, ...]:
        """The names of the parameters that are on a limit or on the boundary of the model's domain."""
        return tuple(itertools.compress(self.free, self._minimum.at_limit))

    @property
    def entries(self) -> int:
        """The number of events, bins and points that were fitted."""
        return self._problem.row_count

    @property
    def excluded(self) -> int:
        """The number of events that were excluded because they are outside the range."""
        return sum(traits.excluded_count for traits in self._problem.traits)

    @property
    def is_weighted(self) -> bool:
        """Whether the errors are corrected for weights, so that cost differences are not chi-square."""
        return self._is_weighted

    @property
    def problem(self) -> Problem:
        """The cost with the limits and fixed flags of this fit, starting at its fitted values."""
        return self._problem

    def apply(self) -> None:
        """Copy the fitted values into the `Parameter` objects, atomically.

        Raises
        ------
        InputError
            If a value is outside the current limits of its parameter. No parameter is changed then.

        Examples
        --------
        >>> import fitkit as fk
        >>> a = fk.Parameter("a")
        >>> fk.fit(fk.Constraint(a, 3, 0.5)).apply()
        >>> a.value
        3.0
        """
        values = [(p, p.validate_value(self.values[p])) for p in self._problem.release_suspended().free]
        for parameter, value in values:
            parameter.value = value

    @property
    def intervals(self) -> Intervals:
        """The MINOS intervals that were computed with the fit, as by `fit(..., minos=True)`."""
        return self._intervals

    def attach_intervals(self, intervals: Intervals) -> Self:
        """Return a copy with `intervals` added to its printed table."""
        clone = copy.copy(self)
        clone._intervals = Intervals({**self._intervals, **intervals}.items())
        return clone

    def format_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows of the printed table, as strings."""
        rows, errors, free, at_limit = [], self.errors, set(self.free), set(self.at_limit)
        suspended = self._problem.selection.suspended if self._problem.selection else ()
        notes = {p: "selected" if p in self._problem.candidate_counts else "unused" for p in suspended}
        for parameter in self.parameters:
            name = parameter.name
            value, error = format_rounded(self.values[name], errors[name])
            offsets = self._intervals[name].format_values()[1:] if name in self._intervals else ("", "")
            note = (
                notes.get(parameter, "fixed") if name not in free else "at limit" if name in at_limit else ""
            )
            error = "" if name not in free else error if math.isfinite(errors[name]) else "unknown"
            rows.append([name, value, error, *offsets, parameter.unit, note])
        return ["parameter", "value", "error", "MINOS -", "MINOS +", "unit", ""], rows

    def format_summary(self) -> list[str]:
        """Return the lines above the printed table."""
        details = [f"Minimum {self.minimum:.4f}"]
        details += [f"{self.entries} entries"] if self.entries else []
        details += [f"{self.excluded} outside the range left out"] if self.excluded else []
        details += ["errors from the sandwich formula"] if self._is_weighted else []
        return [f"{'Valid' if self.valid else 'INVALID'} fit. {self.message}", ", ".join(details) + "."]

    def build_records(self) -> dict[str, dict[str, Any]]:
        """Return one mapping of table columns per parameter name."""
        records, free, at_limit = super().build_records(), set(self.free), set(self.at_limit)
        for parameter, (name, record) in zip(self.parameters, records.items(), strict=True):
            if self._intervals:
                interval = self._intervals.get(name) or Interval(name, math.nan, math.nan, math.nan)
                record.update(lower=interval.lower, upper=interval.upper)
            record.update(unit=parameter.unit, fixed=name not in free, at_limit=name in at_limit)
        return records
