"""Impacts of nuisance parameters, and the split of an error into statistical and systematic parts."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.costs import Constraint, LogNormalConstraint, PoissonConstraint
from fitkit.errors import FitError, InputError
from fitkit.estimates import Covariance
from fitkit.estimates.block_factor import BlockFactor
from fitkit.estimates.formatting import Tabular, format_rounded
from fitkit.estimates.hessian_operator import MIN_OPERATOR_SIZE
from fitkit.fitting import FitResult
from fitkit.graph import Parameter
from fitkit.graph.parameter import ByName, find_parameter_index
from fitkit.studies.arguments import validate_method, validate_result
from fitkit.studies.nuisance_shifts import GroupJob, ShiftJob
from fitkit.studies.parallel import run_all_tasks
from fitkit.studies.pseudo_experiments import fit_experiment, fix_parameters

_METHODS = ("refit", "covariance")
#: A smaller relative difference between two variances is rounding error, as when both ends are at a limit.
_MIN_RELATIVE_VARIANCE = 1e-12


@attrs.frozen(repr=False)
class Impact:
    """The effect of one nuisance parameter on the parameter of interest.

    Attributes
    ----------
    down, up : float
        The shifts of the parameter of interest with the nuisance parameter fixed at the lower and at the
        upper bound of its MINOS interval. For a group, its contributions to the lower and upper errors.
    pull : float
        (fitted - measured) / width for a parameter with its own constraint, and otherwise NaN.
    error_ratio : float
        The fitted error divided by that width. It is well below 1 if the data constrain the parameter.

    Examples
    --------
    >>> import fitkit as fk
    >>> mass, offset = fk.Parameter("mass"), fk.Parameter("offset")
    >>> result = fk.fit(fk.Constraint(mass + offset, 10, 0.4) + fk.Constraint(offset, 0, 0.3))
    >>> impact = fk.impacts(result, "mass")["offset"]
    >>> round(impact.down, 6), round(impact.up, 6), round(impact.error_ratio, 6)
    (0.3, -0.3, 1.0)
    """

    down: float
    up: float
    pull: float
    error_ratio: float

    def __repr__(self) -> str:
        down, up, pull = _format_impact(self)
        return f"{down} at -1σ, {up} at +1σ" + (f", pull {pull}" if pull else "")


def _format_impact(impact: Impact) -> list[str]:
    pull = "" if math.isnan(impact.pull) else f"{impact.pull:+.2f} ± {impact.error_ratio:.2f}"
    return [f"{impact.down:+.3g}", f"{impact.up:+.3g}", pull]


class Impacts(Tabular, ByName[Impact]):
    """A mapping from nuisance parameters to their `Impact`, in descending order of max(|down|, |up|).

    Parameters
    ----------
    name : str
        The parameter of interest.
    impacts : mapping of str to Impact
        The impacts, in any order.
    parameter_labels : mapping of str to str, optional
        The text that replaces a name in plots.

    Examples
    --------
    >>> import fitkit as fk
    >>> mass, scale, theory = fk.Parameter("mass"), fk.Parameter("scale"), fk.Parameter("theory")
    >>> cost = fk.Constraint([mass + scale + theory, scale, theory], [10, 0, 0], [0.4, 0.1, 0.3])
    >>> list(fk.impacts(fk.fit(cost), "mass"))
    ['theory', 'scale']
    """

    def __init__(
        self, name: str, impacts: Mapping[str, Impact], parameter_labels: Mapping[str, str] = frozendict()
    ) -> None:
        sizes = {key: np.nan_to_num(np.abs([i.down, i.up])).max() for key, i in impacts.items()}
        super().__init__(sorted(impacts.items(), key=lambda pair: -sizes[pair[0]]))
        self.name, self.parameter_labels = name, dict(parameter_labels)

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        rows = [[name, *_format_impact(impact)] for name, impact in self.items()]
        return [f"impact on {self.name}{self.remark}", "at -1σ", "at +1σ", "pull"], rows

    @property
    def remark(self) -> str:
        """Advice for tables and plots if every impact is 0, and otherwise an empty string."""
        is_zero = len(self) > 0 and not any(impact.down or impact.up for impact in self.values())
        return " (all 0; if it is at a limit, extend the limit)" * is_zero


@attrs.frozen(repr=False)
class Breakdown:
    """The components of an error, with statistical² + systematic² = total².

    Attributes
    ----------
    name : str
        The parameter of interest.
    value, total, statistical, systematic : float
        Its fitted value, its total error and the two components.
    groups : mapping of str to float
        √(total² - error²), with the error when only that group is fixed. They need not sum to `systematic`.

    Examples
    --------
    >>> import fitkit as fk
    >>> mass, offset = fk.Parameter("mass"), fk.Parameter("offset")
    >>> result = fk.fit(fk.Constraint(mass + offset, 10, 0.4) + fk.Constraint(offset, 0, 0.3))
    >>> errors = fk.error_breakdown(result, "mass", {"calibration": ["offset"]})
    >>> round(errors.total, 6), round(errors.statistical, 6), round(errors.groups["calibration"], 6)
    (0.5, 0.4, 0.3)
    """

    name: str
    value: float
    total: float
    statistical: float
    systematic: float
    groups: ByName[float]

    def __repr__(self) -> str:
        value, statistical, systematic = format_rounded(self.value, self.statistical, self.systematic)
        header = f"{self.name} = {value} ± {statistical} (stat) ± {systematic} (syst)"
        return "\n".join([header, *(f"  {group}: {error:.2g}" for group, error in self.groups.items())])


def impacts(
    result: FitResult,
    name: str | Parameter,
    nuisances: Sequence[str | Parameter] | None = None,
    *,
    groups: Mapping[str, Any] | None = None,
    method: str = "refit",
    prefit: bool = False,
    executor: Any = None,
    progress: bool | None = None,
) -> Impacts:
    """Compute the shift of a parameter when each nuisance parameter is fixed at ±1σ and the rest refitted.

    Parameters
    ----------
    result : FitResult
        A valid fit.
    name : str or Parameter
        The parameter of interest.
    nuisances : sequence of str or Parameter, optional
        The parameters to fix at the bounds of their MINOS intervals. The default is all other free ones. A
        name may contain `*`, and the name of a `ParameterArray` selects its elements.
    groups : mapping of str to list, optional
        Nuisance parameters by label, in place of `nuisances`. The impact of a group is ∓√(total² - error²),
        with the lower and the upper error when the group is fixed.
    method : {"refit", "covariance"}
        "covariance" is the linear approximation, ±cov(name, nuisance) / error(nuisance), and runs no fit.
    prefit : bool, default False
        Whether to move each parameter by the width of its constraint. One without a constraint is omitted.
    executor, progress : optional
        As in `toys`.

    Returns
    -------
    Impacts
        The impacts by nuisance parameter. A shift is NaN if the bound is infinite or the refit fails.

    Examples
    --------
    >>> import fitkit as fk
    >>> mass, offset = fk.Parameter("mass"), fk.Parameter("offset")
    >>> result = fk.fit(fk.Constraint(mass + offset, 10, 0.4) + fk.Constraint(offset, 0, 0.3))
    >>> round(fk.impacts(result, "mass")["offset"].up, 6)
    -0.3
    """
    target, method = _validate_target(result, name, "impacts"), validate_method(method, _METHODS)
    if groups is not None:
        if nuisances is not None or prefit:
            raise InputError("groups= excludes nuisances= and prefit=True. Omit them, or omit groups.")
        return _compute_group_impacts(result, target, groups, method, executor, progress)
    priors = collect_priors(result)
    names = result.free if nuisances is None else _select_free_names(result, target, nuisances)
    names = [other for other in names if other != target and (other in priors or not prefit)]
    ends = [priors[other].ends if prefit else None for other in names]
    if method == "refit":
        shifts = run_all_tasks(
            ShiftJob(result, target, names, ends), len(names), executor, progress, "impacts"
        )
    else:
        shifts = _predict_shifts(result, target, names, ends)
    pulls = (priors.get(other, _NO_PRIOR)[:2] for other in names)
    entries = {n: Impact(s[0], s[1], *p) for n, s, p in zip(names, shifts, pulls, strict=True)}
    return Impacts(target, entries, result.parameter_labels)


def _predict_shifts(
    result: FitResult, target: str, names: Sequence[str], ends: Sequence[tuple[float, float] | None]
) -> list[list[float]]:
    """Compute the shifts from the regression of `target` on each of `names`."""
    positions = {name: index for index, name in enumerate(result.names)}
    rows = result.covariance.select_factor_rows([positions[name] for name in [target, *names]])
    shifts = []
    for name, covariance, pair in zip(names, rows[1:] @ rows[0], ends, strict=True):
        error = np.float64(result.errors[name])
        offsets = [-error, error] if pair is None else [end - result.values[name] for end in pair]
        shifts.append([float(covariance / error**2 * offset) for offset in offsets])
    return shifts


def _compute_group_impacts(
    result: FitResult, target: str, groups: Any, method: str, executor: Any, progress: bool | None
) -> Impacts:
    if method == "covariance":
        errors = {label: (e, e) for label, e in error_breakdown(result, target, groups).groups.items()}
    else:
        members, total = _resolve_groups(result, target, groups), result.minos(target)
        job = GroupJob(result, target, list(members.values()))
        offsets = np.reshape(run_all_tasks(job, len(members), executor, progress, "groups"), (-1, 2))
        variances = np.maximum(np.square([total.lower, total.upper]) - offsets**2, 0.0)
        variances[variances < _MIN_RELATIVE_VARIANCE * offsets**2] = 0.0
        errors = dict(zip(members, np.sqrt(variances).tolist(), strict=True))
    entries = {k: Impact(0.0 - down, up, math.nan, math.nan) for k, (down, up) in errors.items()}
    return Impacts(target, entries, {k: k for k in entries} | dict(result.parameter_labels))


class Prior(NamedTuple):
    """A fitted parameter, relative to its own constraint."""

    pull: float
    error_ratio: float
    #: The fitted value, moved down and up by the width of the constraint.
    ends: tuple[float, float]


_NO_PRIOR = Prior(math.nan, math.nan, (math.nan, math.nan))


def collect_priors(result: FitResult) -> dict[str, Prior]:
    """Compare each parameter with its constraint. A count k measures k ± √k, and an empty count nothing."""
    priors, values, errors = {}, result.values, result.errors
    for term in result.problem.terms:
        if isinstance(term, Constraint):
            means, widths = term.mean, term.sigmas
        elif isinstance(term, PoissonConstraint):
            means, widths = term.mean / term.scale, np.sqrt(term.mean) / term.scale
        else:
            continue
        for quantity, mean, width in zip(term.quantities, means.tolist(), widths.tolist(), strict=True):
            if not (isinstance(quantity, Parameter) and width):
                continue
            value, error = values[quantity.name], errors[quantity.name]
            prior = Prior((value - mean) / width, error / width, (value - width, value + width))
            if isinstance(term, LogNormalConstraint):
                ends = value / math.exp(width), value * math.exp(width)
                prior = Prior(math.log(value / mean) / width, error / value / width, ends)
            priors[quantity.name] = prior
    return priors


def error_breakdown(
    result: FitResult, name: str | Parameter, groups: Mapping[str, Any] | None = None
) -> Breakdown:
    """Split the error of a parameter into statistical and systematic components.

    The statistical error is the error with all nuisance parameters fixed at their fitted values, and
    systematic = √(total² - statistical²).

    Parameters
    ----------
    result : FitResult
        A valid fit.
    name : str or Parameter
        The parameter of interest.
    groups : mapping of str to list, optional
        The nuisance parameters by label, as in `impacts`. By default each constrained parameter is a group.

    Returns
    -------
    Breakdown
        The two components, and the contribution of each group.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, mass, offset = fk.Observable("x", 0, 20), fk.Parameter("mass", 9), fk.Parameter("offset")
    >>> model = fk.Gaussian(x, mass + offset, 0.4).constrained(fk.Constraint(offset, 0, 0.3))
    >>> fk.error_breakdown(fk.fit(model, [10.0]), "mass")
    mass = 10.00 ± 0.40 (stat) ± 0.30 (syst)
      offset: 0.3
    """
    target = _validate_target(result, name, "error_breakdown")
    if groups is None:
        constrained = {p.name for t in result.problem.terms if t.is_constraint for p in t.own_parameters}
        groups = {other: [other] for other in result.free if other in constrained and other != target}
    members, total = _resolve_groups(result, target, groups), result.errors[target]
    nuisances = [member for group in members.values() for member in group]

    def compute_conditional_error(fixed_names: list[str]) -> float:
        if result.is_weighted:  # a sandwich covariance cannot be conditioned algebraically
            return fit_experiment(fix_parameters(result.problem, fixed_names)).errors[target]
        # The last diagonal element of the Cholesky factor is the error given all preceding parameters.
        covariance = result.covariance.select([*dict.fromkeys(fixed_names), target])
        if isinstance(factor := covariance.stored_factor, BlockFactor) and len(factor) > MIN_OPERATOR_SIZE:
            is_fixed = np.arange(len(factor)) < len(factor) - 1
            covariance = Covariance.from_factor(factor.condition_on_isolated_rows(is_fixed))
        return abs(float(covariance.compute_cholesky()[-1, -1]))

    def compute_contribution(names: list[str]) -> float:
        return math.sqrt(max(total**2 - compute_conditional_error(names) ** 2, 0.0)) if names else 0.0

    contributions = ByName((label, compute_contribution(group)) for label, group in members.items())
    statistical, systematic = compute_conditional_error(nuisances), compute_contribution(nuisances)
    return Breakdown(target, result.values[target], total, statistical, systematic, contributions)


def _resolve_groups(result: FitResult, target: str, groups: Any) -> dict[str, list[str]]:
    if not isinstance(groups, Mapping):
        raise InputError(f"groups must map labels to lists of parameters, but got {groups!r:.60}.")
    members = {label: _select_free_names(result, target, keys) for label, keys in groups.items()}
    if any(target in group for group in members.values()):
        raise InputError(f"{target!r} cannot be a source of its own error. Remove it from groups.")
    return members


def _validate_target(result: FitResult, key: str | Parameter, caller_name: str) -> str:
    if not validate_result(result, caller_name).valid:
        raise FitError(f"{caller_name} requires a valid fit, but result.valid is False: {result.message}")
    return _get_free_name(result, key)


def _get_free_name(result: FitResult, key: str | Parameter) -> str:
    index = find_parameter_index(result.parameters, key)
    if not result.problem.is_free[index]:
        raise FitError(f"Parameter {result.names[index]!r} is fixed in result. Release it and fit again.")
    return result.names[index]


def _select_free_names(result: FitResult, target: str, keys: Any) -> list[str]:
    """Return the free parameters that `keys` select. An array or a pattern never selects `target`."""
    names: list[str] = []
    for key in [keys] if isinstance(keys, str | Parameter) else keys:
        matches = []
        if isinstance(key, str) and key not in result.values:
            pattern = key.replace("[", "[[]").replace("?", "[?]")
            matches = [n for n in result.free if fnmatch.fnmatchcase(n, pattern) or n.startswith(f"{key}[")]
        names += [match for match in matches if match != target] or [_get_free_name(result, key)]
    return list(dict.fromkeys(names))
