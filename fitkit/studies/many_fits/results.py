"""The table of results that `fit_many` returns."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.errors import FitError, InputError, import_extra
from fitkit.estimates.covariance import ReadOnlyArrays, set_read_only
from fitkit.estimates.formatting import Tabular
from fitkit.estimates.validation import Mask
from fitkit.fitting import FitResult
from fitkit.fitting.intervals import format_blind_caption
from fitkit.graph import Array, Parameter
from fitkit.graph.parameter import ByName
from fitkit.studies.many_fits.batch_solver import CONVERGED


class FitResults(Tabular, ReadOnlyArrays):
    """The results of `fit_many`, with one row per dataset. `results[index]` is a full `FitResult`.

    Attributes
    ----------
    names, free : tuple of str
        All parameters, and the free ones.
    values, errors : mapping of str to ndarray
        The value and the error in each row. They are NaN if the fit raised an exception.
    valid : ndarray of bool
        Whether each fit is valid.
    messages : tuple of str
        The status message of each fit.
    minimum : ndarray
        The minimum of each cost.
    blind : tuple of Parameter
        The parameters whose values are blinded.

    Examples
    --------
    >>> import fitkit as fk
    >>> results = fk.fit_many(fk.Parameter("level"), fk.Points([0, 1], [[1, 3], [5, 7]], error=1))
    >>> results.values["level"].round(6).tolist(), results[1].goodness_of_fit().ndf
    ([2.0, 6.0], 1)
    """

    def __init__(
        self,
        values: Mapping[str, Array],
        errors: Mapping[str, Array],
        free: Sequence[str],
        valid: Mask,
        messages: Sequence[str],
        minimum: Array,
        blind: Iterable[Parameter] = (),
        compute_result: Callable[[int], FitResult] | None = None,
    ) -> None:
        self.names, self.free, self.blind = tuple(values), tuple(free), tuple(blind)
        self.values, self.errors = (
            ByName((name, set_read_only(table[name])) for name in values) for table in (values, errors)
        )
        self.valid, self.messages, self.minimum = valid, tuple(messages), set_read_only(minimum)
        self.valid.flags.writeable = False
        self._compute_result = compute_result

    @property
    def failed(self) -> int:
        """The number of invalid fits."""
        return int((~self.valid).sum())

    def __len__(self) -> int:
        return len(self.valid)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> FitResult:
        """Fit one dataset in full, for its covariance, intervals or plot. A bad dataset raises its error."""
        if not isinstance(index, int | np.integer):
            raise InputError(f"index must be an integer, but got {index!r:.60}. For a column, use .values.")
        if not -len(self) <= index < len(self):
            raise IndexError(f"index must be from 0 to {len(self) - 1}, but got {index}.")
        if self._compute_result is None:
            raise FitError(
                f"Loaded results hold only the table, without the data of fit {index}. Call fk.fit on that "
                "dataset, with its row of .values as start=."
            )
        return self._compute_result(int(index) % len(self))

    def to_pandas(self) -> Any:
        """Convert to a pandas data frame with one row per fit.

        Returns
        -------
        pandas.DataFrame
            The columns `name` and `name_error` for each parameter, then `valid`, `minimum` and `message`.

        Examples
        --------
        >>> import fitkit as fk
        >>> results = fk.fit_many(fk.Parameter("a"), fk.Points([0, 1], [[1, 3], [5, 7]], error=1))
        >>> list(results.to_pandas())
        ['a', 'a_error', 'valid', 'minimum', 'message']
        """
        columns: list[tuple[str, Any]] = []
        for name in self.names:
            columns += [(name, self.values[name]), (f"{name}_error", self.errors[name])]
        columns += [("valid", self.valid), ("minimum", self.minimum), ("message", self.messages)]
        # The columns are labelled afterwards, so that a parameter named "minimum" is not overwritten.
        frame = import_extra("pandas", "to_pandas").DataFrame(dict(enumerate(c for _, c in columns)))
        return frame.set_axis([name for name, _ in columns], axis=1).rename_axis("fit")

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        rows = []
        for name in self.names if self.valid.any() else ():
            values, errors = self.values[name][self.valid], self.errors[name][self.valid]
            cells = [f"{value:.6g}" for value in np.quantile(values, [0.5, 0, 1])]
            rows.append([name, *cells, f"{np.median(errors):.2g}" if name in self.free else "fixed"])
        return ["parameter", "median", "lowest", "highest", "median error"], rows

    def _format_caption(self) -> list[str]:
        counts = collections.Counter(message for message in self.messages if message != CONVERGED)
        lines = [f"{count} × {message}" for message, count in counts.most_common(3)]
        if other_count := counts.total() - sum(count for _, count in counts.most_common(3)):
            lines.append(f"{other_count} further fits have a remark in .messages.")
        blind_lines = format_blind_caption([parameter.name for parameter in self.blind])
        return [f"{len(self)} fits, {self.failed} failed.", *lines, *blind_lines]
