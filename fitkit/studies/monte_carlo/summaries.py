"""The table of estimates from toys or resamples, and its summary statistics."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fitkit.costs.curves.matrix_products import factorise_gram_matrix
from fitkit.errors import FitError, InputError, build_unknown_name_error
from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import Tabular
from fitkit.estimates.propagation_results import Measurement
from fitkit.fitting.intervals import format_blind_caption, validate_confidence_level
from fitkit.graph import Array, Parameter
from fitkit.graph.blinding import BlindValue
from fitkit.graph.parameter import ByName, collect_labels, get_name
from fitkit.studies.arguments import ONE_SIGMA
from fitkit.studies.monte_carlo.sample_fits import Outcome

NAN_MEASUREMENT = Measurement(math.nan, math.nan)


class SampleJob(Protocol):
    """Regenerates one sample of a study from its task index."""

    def generate_data(self, index: int) -> Any: ...
    def compute_result(self, index: int) -> Any: ...


class Study(Tabular):
    """The estimates from toys or resamples, with one row per sample, failed ones included.

    Returned by `toys` and `bootstrap`. Arrays and summaries are mappings by name. A summary uses only the
    valid rows, and has a `value` and a statistical `error`.

    Attributes
    ----------
    kind : {"toys", "resamples"}
        The type of the samples.
    names : tuple of str
        The estimated quantities.
    truth : mapping of str to float
        The generating values; for a bootstrap, the estimates from the observed data.
    values, errors : mapping of str to ndarray
        The estimate and its error in each row.
    valid : ndarray of bool
        Whether each row is valid.
    messages : tuple of str
        The failure reason of each row, or "".
    minimum, entries : ndarray
        The minimum of the cost, and the number of events, bins or points, of each fit.
    interrupted : bool
        Whether Ctrl-C ended the study early.
    blind : tuple of Parameter
        The parameters whose values are blinded.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, mean = fk.Observable("x", -50, 50), fk.Parameter("mean", 0.0)
    >>> study = fk.toys(fk.Gaussian(x, mean, 1), 400, events=25, seed=1)
    >>> study.pulls["mean"].shape, round(study.spread["mean"].value, 1)
    ((400,), 0.2)
    """

    def __init__(
        self,
        outcomes: Mapping[int, Outcome],
        maker: SampleJob,
        truth: Mapping[Any, float],
        kind: str,
        interrupted: bool,
        parameters: Iterable[Parameter] = (),
    ) -> None:
        self._job = maker
        self._task_indices = sorted(outcomes)
        self.kind = kind
        self.interrupted = interrupted
        rows = list(map(outcomes.__getitem__, self._task_indices))
        names, values, errors, valid, messages, minima, entries, offsets = (
            list(map(operator.itemgetter(field), rows)) for field in range(len(Outcome._fields))
        )
        # A run is a sequence of consecutive rows with the same names.
        runs = [(run_names, len(list(run))) for run_names, run in itertools.groupby(names)]
        self.names: tuple[str, ...] = tuple(dict.fromkeys(name for run in runs for name in run[0]))
        if not (self.names or any(valid)):
            raise FitError(f"All {len(rows)} {kind} failed, the first with {rows[0].message}")
        parameters = tuple(parameters)
        #: By name, the `label` of each parameter that has one.
        self.parameter_labels = collect_labels(parameters)
        self.blind = tuple(p for p in parameters if isinstance(p, BlindValue) and p.name in self.names)
        true_values = {get_name(key): float(value) for key, value in truth.items()}
        self.truth = ByName((name, true_values.get(name, math.nan)) for name in self.names)
        self.values, self.errors = self._build_columns(runs, values), self._build_columns(runs, errors)
        self._offsets = None
        if not all(map(operator.is_none, offsets)):
            self._offsets = [
                self._build_columns(runs, [_get_offsets(i, row) for row in rows]) for i in (0, 1)
            ]
        has_all_names = np.repeat([run[0] == self.names for run in runs], [run[1] for run in runs])
        self.valid: NDArray[np.bool_] = np.fromiter(valid, bool) & has_all_names
        self.valid.flags.writeable = False
        self.messages: tuple[str, ...] = tuple(messages)
        self.minimum, self.entries = (set_read_only(np.fromiter(c, float)) for c in (minima, entries))

    def _build_columns(self, runs: list[tuple[tuple[str, ...], int]], rows: Sequence[Array]) -> ByName[Array]:
        table, start = np.full((len(self.names), len(rows)), math.nan), 0
        for names, count in runs:
            run = slice(start, start := start + count)
            table[list(map(self.names.index, names)), run] = np.concatenate(rows[run]).reshape(count, -1).T
        return ByName(zip(self.names, set_read_only(table), strict=True))

    def __len__(self) -> int:
        return len(self.valid)

    @property
    def failed(self) -> int:
        """The number of invalid rows."""
        return int((~self.valid).sum())

    @functools.cached_property
    def pulls(self) -> ByName[Array]:
        """(value - truth) / error in each row; NaN where the truth or the error is unknown."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return ByName((n, set_read_only(self._compute_residuals(n) / self.errors[n])) for n in self.names)

    @property
    def has_minos(self) -> bool:
        """Whether the study has MINOS intervals, in `lower` and `upper`."""
        return self._offsets is not None

    @property
    def lower(self) -> ByName[Array]:
        """The negative MINOS offsets."""
        return self._get_minos_offsets()[0]

    @property
    def upper(self) -> ByName[Array]:
        """The positive MINOS offsets."""
        return self._get_minos_offsets()[1]

    def _get_minos_offsets(self) -> list[ByName[Array]]:
        if self._offsets is None:
            raise FitError("The study has no MINOS intervals. Run it with minos=True.")
        return self._offsets

    @property
    def mean(self) -> ByName[Measurement]:
        """The mean of the estimates."""
        return self._summarise_columns(_estimate_mean, self.values.values())

    @property
    def bias(self) -> ByName[Measurement]:
        """The mean of estimate - truth."""
        return self._summarise_columns(_estimate_mean, map(self._compute_residuals, self.names))

    @property
    def spread(self) -> ByName[Measurement]:
        """The standard deviation of the estimates. For a bootstrap, the error of the observed estimate."""
        return self._summarise_columns(_estimate_std, self.values.values())

    @property
    def pull_mean(self) -> ByName[Measurement]:
        """The mean of the pulls, which is 0 for an unbiased fit."""
        return self._summarise_columns(_estimate_mean, self.pulls.values())

    @property
    def pull_width(self) -> ByName[Measurement]:
        """The standard deviation of the pulls, which is 1 if the errors are correct."""
        return self._summarise_columns(_estimate_std, self.pulls.values())

    @property
    def coverage(self) -> ByName[Measurement]:
        """The fraction of ±1σ intervals, from MINOS if it was run, that contain the truth; nominally 0.6827.

        A valid fit without an error, as of a yield without events, has no interval and counts as a miss.
        """

        def compute_indicators(name: str) -> Array:
            error, offset = self.errors[name], -self._compute_residuals(name)
            lower, upper = (-error, error) if self._offsets is None else (o[name] for o in self._offsets)
            is_unknown = np.isnan(offset) | np.isnan(lower).all()
            return np.where(is_unknown, math.nan, (lower <= offset) & (offset <= upper))

        return self._summarise_columns(_estimate_mean, map(compute_indicators, self.names))

    @property
    def covariance(self) -> Covariance:
        """The sample covariance of the estimates."""
        table = self._stack_valid_rows()
        centred = (table - table.mean(axis=0)) / math.sqrt(len(table) - 1)
        return Covariance.from_factor(factorise_gram_matrix(centred.T).T, self.names)

    @property
    def estimate(self) -> Estimate:
        """`truth` with `covariance`: for a bootstrap, the observed estimates with their bootstrap errors."""
        return Estimate(self.truth, self.covariance).record_blind_parameters(self.blind)

    def interval(self, name: str | Parameter, cl: float = ONE_SIGMA) -> tuple[float, float]:
        """Compute the central percentile interval of the valid estimates.

        Parameters
        ----------
        name : str or Parameter
            The estimated quantity.
        cl : float, default 0.6827
            The fraction of the estimates inside the interval.

        Returns
        -------
        tuple of float
            The quantiles at (1 - cl) / 2 and (1 + cl) / 2.

        Examples
        --------
        >>> import numpy as np, fitkit as fk
        >>> fk.bootstrap(np.max, [1.0, 2.0], 100, seed=1).interval("estimate", 0.9)
        (1.0, 2.0)
        """
        if name not in self.values:
            raise build_unknown_name_error("parameter", get_name(name), "The study", self.names)
        tail = (1 - validate_confidence_level(cl)) / 2
        column = self._stack_valid_rows()[:, self.names.index(get_name(name))]
        low, high = np.quantile(column, [tail, 1 - tail]).tolist()
        return low, high

    def data(self, row: int) -> Any:
        """Regenerate the data of one row.

        Parameters
        ----------
        row : int
            The row index.

        Returns
        -------
        Dataset, Histogram, Points, ndarray or mapping
            The data that the fit or the estimator received.

        Examples
        --------
        >>> import fitkit as fk
        >>> model = fk.Gaussian(fk.Observable("x", -50, 50), fk.Parameter("mean"), 1)
        >>> len(fk.toys(model, 3, events=25, seed=1).data(0))
        25
        """
        return self._job.generate_data(self._get_task_index(row))

    def result(self, row: int) -> Any:
        """Repeat the fit of one row, to inspect a failure or to plot it.

        Parameters
        ----------
        row : int
            The row index.

        Returns
        -------
        FitResult or object
            The full result, or the return value of the estimator.

        Examples
        --------
        >>> import fitkit as fk
        >>> model = fk.Gaussian(fk.Observable("x", -50, 50), fk.Parameter("mean"), 1)
        >>> round(fk.toys(model, 3, events=25, seed=1).result(0).errors["mean"], 6)
        0.2
        """
        return self._job.compute_result(self._get_task_index(row))

    def _get_task_index(self, row: int) -> int:
        if not isinstance(row, int | np.integer) or not -len(self) <= row < len(self):
            raise InputError(f"row must be an integer from 0 to {len(self) - 1}, but got {row!r}.")
        return self._task_indices[row]

    def _compute_residuals(self, name: str) -> Array:
        return self.values[name] - self.truth[name]

    def _stack_valid_rows(self) -> Array:
        if self.valid.sum() < 2:
            raise FitError(
                f"This statistic requires at least two valid rows: {' '.join(self.format_summary())}"
            )
        return np.column_stack([column[self.valid] for column in self.values.values()])

    def _summarise_columns(
        self, statistic: Callable[[Array], Measurement], columns: Iterable[Array]
    ) -> ByName[Measurement]:
        samples = (column[self.valid & np.isfinite(column)] for column in columns)
        summaries = (statistic(sample) if len(sample) > 1 else NAN_MEASUREMENT for sample in samples)
        return ByName(zip(self.names, summaries, strict=True))

    def format_summary(self) -> list[str]:
        """Return the lines above the printed table: the row counts and the commonest failure reasons."""
        lines = [f"{len(self)} {self.kind}{' before Ctrl-C' * self.interrupted}, {self.failed} failed."]
        reasons = collections.Counter(filter(None, self.messages)).most_common(3)
        lines += [f"{count} × {message}" for message, count in reasons]
        for name, errors in self.errors.items() if self.kind == "toys" else ():
            is_missing = np.isnan(errors[self.valid])
            if is_missing.any() and not is_missing.all():
                lines.append(f"{is_missing.sum()} valid toys have no error on {name!r}, and so no pull.")
        return lines

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        columns = {"mean": self.mean, "bias": self.bias, "spread": self.spread}
        if self.kind == "toys":
            columns |= {"pull mean": self.pull_mean, "pull width": self.pull_width, "coverage": self.coverage}
        rows = []
        for name, truth in self.truth.items():
            mean, *cells = (str(c[name]) if math.isfinite(c[name].value) else "" for c in columns.values())
            # The mean is printed only if the truth, and therefore the bias, is unknown.
            rows.append([name, *(["", mean] if math.isnan(truth) else [f"{truth:.6g}", ""]), *cells])
        return ["parameter", "true" if self.kind == "toys" else "value", *columns], rows

    def _format_caption(self) -> list[str]:
        return [*self.format_summary(), *format_blind_caption([p.name for p in self.blind])]


def _get_offsets(side: int, row: Outcome) -> Array:
    return row.values * math.nan if row.offsets is None else np.asarray(row.offsets[side])


def _estimate_mean(sample: Array) -> Measurement:
    return Measurement(float(sample.mean()), float(sample.std(ddof=1)) / math.sqrt(len(sample)))


def _estimate_std(sample: Array) -> Measurement:
    """Estimate the standard deviation. Its error uses the kurtosis, so it holds for non-Gaussian tails."""
    count, std = len(sample), float(sample.std(ddof=1))
    kurtosis = float(np.mean(np.square((sample - sample.mean()) / (std or 1)) ** 2))
    return Measurement(std, 0.5 * std * math.sqrt(max(kurtosis - (count - 3) / (count - 1), 0) / count))
