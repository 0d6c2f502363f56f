"""`fit_many`: its arguments, and the assembly of its results."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.costs import Chi2, CostFunction
from fitkit.costs.default_cost import build_default_cost
from fitkit.data import Dataset, Histogram, Points
from fitkit.data.point_rows import PointRows
from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.validation import Mask
from fitkit.fitting import Fit, FitResult
from fitkit.fitting.problem import Problem
from fitkit.graph import Array
from fitkit.graph.blinding import BlindValue
from fitkit.graph.parameter import find_parameter_index, get_name
from fitkit.studies.many_fits.job import ManyFitsJob, create_failed_row
from fitkit.studies.many_fits.results import FitResults
from fitkit.studies.parallel import run_tasks_until_interrupted


def fit_many(
    model: Any,
    datasets: Any,
    *,
    start: Any = None,
    fix: Any = None,
    ranges: Any = None,
    search: str = "auto",
    executor: Any = None,
    progress: bool | None = None,
) -> FitResults:
    """Fit one model to each of many datasets, with the cost and the results of `fit`.

    The fits run in batches. Those that are invalid, ambiguous or poor are repeated individually.

    Parameters
    ----------
    model : PDF, expression or callable
        As in `fit`. Parameters without start values get them from the data.
    datasets : Points or sequence
        `Points` with y values of shape (fits, points), or a sequence of `Dataset`, `Histogram` or `Points`.
    start : mapping, FitResult or FitResults, optional
        Initial values: a number for all fits, or an array with one entry per fit.
    fix : str, Parameter, iterable or mapping, optional
        The parameters to fix, or a mapping from them to numbers or arrays.
    ranges, search : optional
        As in `fit`.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Where to run the fits. The default is this process, with local workers for a long job.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 1 s in a terminal or notebook.

    Returns
    -------
    FitResults
        One row per dataset. A bad dataset, or one that Ctrl-C left unfitted, gives an invalid row.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> t = np.arange(5.0)
    >>> points = fk.Points(t, [9 * np.exp(-t / 2), 5 * np.exp(-t / 3), t * np.nan], error=0.1)
    >>> results = fk.fit_many(lambda t, height, tau: height * np.exp(-t / tau), points)
    >>> results.values["tau"].round(4).tolist(), results.valid.tolist()
    ([2.0, 3.0, nan], [True, True, False])
    """
    datasets = _validate_datasets(datasets)
    cost = _build_first_cost(model, datasets, ranges)
    if isinstance(cost, Chi2) and len(cost.parts) == 1:
        model = cost.model  # A Python function is traced once.
    problem, values, has_own_start = _resolve_starts(cost, len(datasets), start, fix, search)
    job = ManyFitsJob(model, datasets, problem, values, has_own_start, ranges, search)
    outcomes = run_tasks_until_interrupted(job, len(datasets), executor, progress, "fits")
    unfitted = create_failed_row(problem, "Ctrl-C interrupted fit_many before this fit.")
    rows = list(map(outcomes.get, range(len(datasets)), itertools.repeat(unfitted)))
    x, free_errors, valid, messages, minima, is_batched = zip(*rows, strict=True)
    table, errors = values.T.copy(), np.zeros(values.T.shape)
    table[problem.is_free], errors[problem.is_free] = np.array(x).T, np.array(free_errors).T
    names = [parameter.name for parameter in problem.parameters]
    return FitResults(
        dict(zip(names, table, strict=True)),
        dict(zip(names, errors, strict=True)),
        [parameter.name for parameter in problem.free],
        np.array(valid),
        messages,
        np.array(minima),
        [parameter for parameter in problem.parameters if isinstance(parameter, BlindValue)],
        functools.partial(_compute_result, job, table[problem.is_free].T, np.array(is_batched)),
    )


def _compute_result(job: ManyFitsJob, minima: Array, is_batched: Mask, index: int) -> FitResult:
    return job.compute_result(index, minima[index] if is_batched[index] else None)


def _validate_datasets(datasets: Any) -> Sequence[Any]:
    if isinstance(datasets, PointRows):
        return datasets
    if isinstance(datasets, Dataset | Histogram | Points | Mapping | str) or not np.iterable(datasets):
        raise InputError(
            "datasets must be Points with y values of shape (fits, points), or a sequence of Dataset, "
            f"Histogram or Points, but got {datasets!r:.60}. For one dataset, call fk.fit."
        )
    if not (datasets := list(datasets)):
        raise InputError("datasets is empty. Pass one or more.")
    return datasets


def _build_first_cost(model: Any, datasets: Sequence[Any], ranges: Any) -> CostFunction:
    """Build the cost of the first usable dataset. If there is none, raise the error of the first."""
    errors = []
    for index in range(len(datasets)):
        try:
            return build_default_cost(model, datasets[index], ranges=ranges)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _resolve_starts(
    cost: CostFunction, count: int, start: Any, fix: Any, search: str
) -> tuple[Problem, Array, Mask]:
    """Return the problem, its values per fit, and the free parameters whose start is an array."""
    if isinstance(start, FitResults):
        free_names = {parameter.name for parameter in cost.parameters if not parameter.fixed}
        start = {name: column for name, column in start.values.items() if name in free_names}
    arrays: dict[int, Array] = {}

    def extract_arrays(argument: Any, argument_name: str) -> Any:
        """Move the arrays in `argument` to `arrays`, and put valid numbers in their place."""
        if not isinstance(argument, Mapping):
            return argument
        scalars = {}
        for key, value in argument.items():
            parameter = cost.parameters[index := find_parameter_index(cost.parameters, key)]
            scalars[key] = parameter.value if np.ndim(value) else value
            arrays.pop(index, None)
            if np.ndim(value):
                label = f"{argument_name}[{get_name(key)!r}]"
                arrays[index] = convert_to_floats(value, label, parameter.unit)
                if arrays[index].shape != (count,):
                    raise InputError(
                        f"{label} must be one number or {count}, one per fit, not shape {np.shape(value)}."
                    )
        return scalars

    fitter = Fit(cost, start=extract_arrays(start, "start"), fix=extract_arrays(fix, "fix"), search=search)
    problem = fitter.problem.release_suspended()
    problem = attrs.evolve(problem, missing_starts=problem.missing_starts.intersection(problem.free))
    values = np.tile(problem.values, (count, 1))
    for index, column in arrays.items():
        values[:, index] = column
    return (
        problem,
        values,
        np.array([index in arrays for index in range(len(problem.values))])[problem.is_free],
    )
