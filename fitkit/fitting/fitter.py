"""The user interface of a fit: one call, or separate steps as in Minuit."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import attrs
import numpy as np
from iminuit import Minuit

from fitkit.costs import CostFunction
from fitkit.costs.default_cost import build_default_cost
from fitkit.errors import FitError, InputError
from fitkit.estimates.formatting import format_html_table, format_text_table
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.envelope import minimise_envelope
from fitkit.fitting.intervals import Interval, Intervals
from fitkit.fitting.local_minimisation import classify_start
from fitkit.fitting.minimisation import minimise_problem
from fitkit.fitting.problem import Problem
from fitkit.fitting.residual_std import estimate_residual_stds
from fitkit.fitting.result import FitResult
from fitkit.graph import At, Parameter
from fitkit.graph.parameter import collect_parameters, find_parameter_index, get_name, resolve_values
lazy from fitkit.fitting.iminuit_fit import create_minuit, run_hesse, run_minuit_minimisation


class Fit:
    """A fit that is run in steps. It has its own values and fixed flags, and modifies no `Parameter`.

    Parameters
    ----------
    cost : CostFunction
        The cost to minimise.
    start : FitResult or mapping, optional
        Initial values. The default is the current value of each parameter.
    fix : str, Parameter, iterable or mapping, optional
        The parameters to fix in this fit, or a mapping from them to their values.
    errors : {"hesse", "fisher"}
        The covariance is from the observed Hessian, or from the expected one: (JᵀV⁻¹J)⁻¹ for least squares.
    search, minimiser : str
        As in `fit`.

    Examples
    --------
    >>> import fitkit as fk
    >>> a, b = fk.Parameter("a"), fk.Parameter("b")
    >>> fit = fk.Fit(fk.Constraint(a + b, 3, 1) + fk.Constraint(a - b, 1, 1))
    >>> fit.fix("b", 0)
    >>> round(fit.migrad().minimum, 6)
    2.0
    >>> fit.release("b")
    >>> round(fit.migrad().values["b"], 6)
    1.0
    """

    def __init__(
        self,
        cost: CostFunction,
        *,
        start: At = None,
        fix: Any = None,
        errors: str = "hesse",
        search: str = "auto",
        minimiser: str = "newton",
    ) -> None:
        _validate_choice("errors", errors, ("hesse", "fisher"))
        self._search = _validate_choice("search", search, ("auto", "local", "global"))
        self._minimiser = _validate_choice("minimiser", minimiser, ("newton", "minuit"))
        if (search, minimiser) == ("global", "minuit"):
            raise InputError('minimiser="minuit" is local, so it excludes search="global". Omit one of them.')
        if not isinstance(cost, CostFunction):
            raise InputError(f"Fit takes a cost, such as fk.NLL(model, data), but got {cost!r:.60}.")
        if not cost.parameters:
            raise InputError(f"{cost!r:.80} has no parameters to fit. Use fk.Parameter for free values.")
        self.cost, self._errors, self._problem = cost, errors, Problem.create_problem(cost)
        self._result: FitResult | None = None
        if start is not None:
            self._set_start(start)
        fix = [fix] if isinstance(fix, str | Parameter) else () if fix is None else fix
        if not np.iterable(fix):
            raise InputError(f'fix takes names, as in ["a", "b"], or values, as in {{"a": 1}}, not {fix!r}.')
        for name in fix:
            self.fix(name, fix[name] if isinstance(fix, Mapping) else None)

    def _set_start(self, start: Any) -> None:
        problem = self._problem.release_suspended()
        values = resolve_values(problem.parameters, start)
        if not isinstance(start, Mapping):
            # A result sets only the free parameters, so fixed ones keep their current values.
            values = np.where(problem.is_free, values, problem.values)
        for parameter, value in zip(problem.parameters, values.tolist(), strict=True):
            parameter.validate_value(value)
        names = set(map(get_name, start if isinstance(start, Mapping) else start.values))
        missing_starts = frozenset(p for p in problem.missing_starts if p.name not in names)
        self._problem = attrs.evolve(problem, values=values, missing_starts=missing_starts).select_candidates(
            {}
        )

    def fix(self, name: str | Parameter, value: float | None = None) -> None:
        """Fix a parameter in this fit.

        Parameters
        ----------
        name : str or Parameter
            The parameter.
        value : float, optional
            The default is its current value in this fit.

        Examples
        --------
        >>> import fitkit as fk
        >>> fit = fk.Fit(fk.Constraint(fk.Parameter("a"), 3, 0.5))
        >>> fit.fix("a", 2)
        >>> fit.migrad().minimum
        4.0
        """
        self._update_parameter(name, False, value)

    def release(self, name: str | Parameter) -> None:
        """Make a parameter free in this fit.

        Parameters
        ----------
        name : str or Parameter
            The parameter.

        Examples
        --------
        >>> import fitkit as fk
        >>> fit = fk.Fit(fk.Constraint(fk.Parameter("a", fixed=True), 3, 0.5))
        >>> fit.release("a")
        >>> fit.migrad().free
        ('a',)
        """
        self._update_parameter(name, True, None)

    def _update_parameter(self, name: str | Parameter, is_free: bool, value: float | None) -> None:
        index = find_parameter_index(self._problem.parameters, name)
        values, free_mask = self._problem.values.copy(), self._problem.release_suspended().is_free.copy()
        if isinstance(value, bool | np.bool_):
            raise InputError(f"{get_name(name)!r} cannot be fixed at {value}. Pass a number or only a name.")
        if value is not None:
            values[index] = self._problem.parameters[index].validate_value(value)
        free_mask[index] = is_free
        self._problem = attrs.evolve(self._problem, values=values).replace_free_flags(free_mask)
        self._result = None

    def migrad(self) -> FitResult:
        """Minimise from the current values, by trust-region Newton steps followed by MIGRAD.

        Returns
        -------
        FitResult
            It includes the covariance, so `hesse` is not needed.

        Examples
        --------
        >>> import fitkit as fk
        >>> fit = fk.Fit(fk.Constraint(fk.Parameter("a"), 3, 0.5))
        >>> fit.migrad().values["a"]
        3.0
        """
        problem, reason = self._problem, _check_data_in_range(self._problem)
        _validate_measurement_count(problem)
        minimise: Callable[..., Minimum] = partial(minimise_problem, search=self._search)
        if self._minimiser == "minuit" and problem.free:
            minimise = run_minuit_minimisation
        problem, minimum = (
            (problem, classify_start(problem)) if reason else minimise_envelope(problem, minimise)
        )
        self._result = FitResult(self.cost, problem, minimum, reason, self._errors)
        self._problem = self._result.problem
        return self._result

    def hesse(self) -> FitResult:
        """Compute the covariance 2 H⁻¹ at the current values, without minimising.

        Returns
        -------
        FitResult
            It is invalid unless the current values are at a minimum.

        Examples
        --------
        >>> import fitkit as fk
        >>> fit = fk.Fit(fk.Constraint(fk.Parameter("a"), 3, 0.5))
        >>> result = fit.hesse()
        >>> result.valid, round(result.errors["a"], 6)
        (False, 0.5)
        """
        if self._result is None:
            minimum = classify_start(problem := estimate_residual_stds(self._problem))
            if self._minimiser == "minuit" and problem.free:
                minimum = run_hesse(problem, minimum.is_converged, problem.start)
            reason = "" if minimum.is_converged else "These values are not at a minimum. Call migrad() first."
            self._result = FitResult(self.cost, problem, minimum, reason, self._errors)
        return self._result

    def minos(self, *names: str | Parameter, cl: float | None = None) -> Interval | Intervals:
        """Run `FitResult.minos`. Without `cl`, the intervals are also added to the table of `result`.

        Parameters
        ----------
        *names : str or Parameter
            The default is all free parameters.
        cl : float, optional
            The confidence level. The default is one standard deviation.

        Returns
        -------
        Interval or Intervals

        Examples
        --------
        >>> import fitkit as fk
        >>> fit = fk.Fit(fk.Constraint(fk.Parameter("a"), 3, 0.5))
        >>> result = fit.migrad()
        >>> fit.minos("a")
        a = 3.00 -0.50 +0.50
        """
        output = self.result.minos(*names, cl=cl)
        if cl is None:
            intervals = Intervals([(output.name, output)]) if isinstance(output, Interval) else output
            self._result = self.result.attach_intervals(intervals)
        return output

    @property
    def result(self) -> FitResult:
        """The result of the latest step, until a parameter is fixed or released."""
        if self._result is None:
            raise FitError("There is no result for the current values and fixed flags. Call migrad() first.")
        return self._result

    @property
    def problem(self) -> Problem:
        """Internal: the cost with the current values and fixed flags of this fit."""
        return self._problem

    @property
    def minuit(self) -> Minuit:
        """A new iminuit object at the same point, in the user's names and units, after HESSE if fitted.

        It receives only the cost, so its errors are not corrected for weights or a robust loss.
        """
        errors = 0 * self._problem.values if self._result is None else self._result.covariance.errors
        minuit = create_minuit(self._problem, errors)
        return minuit if self._result is None or not self._problem.free else minuit.hesse()

    def _build_start_table(self) -> tuple[list[str], list[list[str]], list[str]]:
        problem = self._problem
        states = zip(problem.parameters, problem.values.tolist(), problem.is_free, strict=True)
        rows = [[p.name, f"{value:.6g}", "" if is_free else "fixed"] for p, value, is_free in states]
        return ["parameter", "start", ""], rows, [f"Fit of {self.cost!r}, before migrad()."]

    def __repr__(self) -> str:
        if self._result is not None:
            return repr(self._result)
        header, rows, title_lines = self._build_start_table()
        return "\n".join([*title_lines, format_text_table(header, rows)])

    def _repr_html_(self) -> str:
        return (
            format_html_table(*self._build_start_table())
            if self._result is None
            else self._result._repr_html_()
        )


def _validate_choice(argument_name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        expected = " or ".join(f'"{choice}"' for choice in choices)
        raise InputError(f"{argument_name} must be {expected}, but got {value!r:.60}.")
    return value


def _validate_measurement_count(problem: Problem) -> None:
    counts = [term.measurements for term in problem.terms]
    if problem.row_count and None not in counts and (total := sum(filter(None, counts))) < len(problem.free):
        unit = "points" if problem.is_least_squares else "independent bins"
        raise InputError(
            f"{total} {unit} and constraints cannot determine the {len(problem.free)} free parameters "
            f"{[parameter.name for parameter in problem.free]}. Fix some of them, or add data."
        )


def _check_data_in_range(problem: Problem) -> str:
    """Return a failure reason if no event is in the range. A count of 0 still determines the yields."""
    if problem.row_count or all(traits.row_count is None for traits in problem.traits):
        return ""
    yields, auxiliary_terms = problem.total_yields, [t for t in problem.terms if t.traits.row_count is None]
    determined = {*collect_parameters(*yields), *(p for term in auxiliary_terms for p in term.own_parameters)}
    if yields and determined.issuperset(problem.free):
        return ""
    if not (count := sum(traits.excluded_count for traits in problem.traits)):
        raise InputError("The dataset is empty: it has 0 events to fit. Check the selection that created it.")
    return (
        f"There are no data in the range: all {count} events lie outside it. Check ranges=, the range of "
        "each observable and the units."
    )


def fit(
    model: Any,
    data: Any = None,
    *,
    start: At = None,
    fix: Any = None,
    ranges: Any = None,
    errors: str = "hesse",
    minos: bool | str | Parameter | Iterable[str | Parameter] = False,
    search: str = "auto",
    minimiser: str = "newton",
) -> FitResult:
    """Minimise a cost, or the default cost of a model and its data. No `Parameter` is modified.

    The cost is -2 ln L: a likelihood for events or a histogram, and a chi-square for points. It is minimised
    by trust-region Newton steps followed by MIGRAD, with restarts if the minimum is invalid or ambiguous.

    Parameters
    ----------
    model : CostFunction, PDF, expression or callable
        A cost, or a model for `data`. A Python function `f(x, a, b, ...)` is a curve with parameters a, b.
    data : Dataset, Histogram, Points or array_like, optional
        The data of a model.
    start : FitResult or mapping, optional
        Initial values. The default is the current value of each parameter.
    fix : str, Parameter, iterable or mapping, optional
        The parameters to fix in this fit, or a mapping from them to their values.
    ranges : sequence of (low, high), optional
        The windows of the observable to fit.
    errors : {"hesse", "fisher"}
        The covariance is from the observed Hessian, or from the expected one: (JᵀV⁻¹J)⁻¹ for least squares.
    minos : bool, str, Parameter or iterable
        The parameters whose MINOS intervals are computed, or True for all.
    search : {"auto", "local", "global"}
        "auto" searches for other minima if a start is missing or infeasible, or the fit is invalid or poor.
        "local" never leaves the basin of the start, and "global" always searches.
    minimiser : {"newton", "minuit"}
        "minuit" runs only iminuit's MIGRAD, HESSE and MINOS, with the exact gradient, and no search.

    Returns
    -------
    FitResult
        Check `valid`: a failed minimisation does not raise.

    Raises
    ------
    DomainError
        If the start is outside the domain of the model.

    Examples
    --------
    >>> import fitkit as fk
    >>> t, tau = fk.Observable("t", 0, 1000), fk.Parameter("tau", 1.0)
    >>> fk.fit(fk.Exponential(t, -1 / tau), fk.Dataset({"t": [1, 2, 3, 6]}))
    Valid fit. Converged.
    Minimum 16.7889, 4 entries.
    parameter  value  error
    -----------------------
    tau          3.0    1.5
    """
    if isinstance(model, CostFunction) and (data is not None or ranges is not None):
        raise InputError(f"{model!r:.60} is a cost, so it takes no data or ranges=. Call fit(cost).")
    cost = model if isinstance(model, CostFunction) else build_default_cost(model, data, ranges=ranges)
    fitter = Fit(cost, start=start, fix=fix, errors=errors, search=search, minimiser=minimiser)
    minos = [minos] if isinstance(minos, str | Parameter) else minos
    names = list(minos) if isinstance(minos, Iterable) else cost.parameters if minos else []
    for name in names:
        find_parameter_index(cost.parameters, name)  # Rejects an unknown name before the minimisation.
    result = fitter.migrad()
    names = [name for name in names if get_name(name) in result.free]
    if result.valid and names:
        fitter.minos(*names)
    return fitter.result
