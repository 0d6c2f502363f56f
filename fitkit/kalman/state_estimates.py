"""Arrays of states and residuals. Indexing a single state returns an `Estimate`."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.errors import InputError, build_unknown_name_error
from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import Tabular, format_with_error, select_display_rows
from fitkit.graph import Array, Expression
from fitkit.graph.parameter import ByName, get_name


def _mask_factor(factor: Array, errors: Array) -> Array:
    """Reshape `factor` to square matrices, with rows of 0 where `errors` is 0 and of NaN where infinite."""
    rows, errors = factor.reshape(*errors.shape, errors.shape[-1]), errors[..., None]
    return np.where(np.isfinite(errors), np.where(errors == 0, 0.0, rows), np.nan)


class State(Estimate):
    """The estimate of one state. An undetermined component is NaN ± ∞."""

    def __init__(self, names: Sequence[str], values: Array, errors: Array, factor: Array) -> None:
        self._values = ByName(zip(names, values.tolist(), strict=True))
        self._covariance = Covariance.from_factor(_mask_factor(factor, errors), names)
        vars(self._covariance)["errors"] = set_read_only(errors.copy())


def _build_table(names: Sequence[str], values: Array, errors: Array) -> tuple[list[str], list[list[str]]]:
    """Build a table with a column per entry of the last axis, and the first and last rows of the others."""
    shape, rows = values.shape[:-1], []
    for k in select_display_rows(math.prod(shape)):
        if k is None:
            rows.append(["..."] * (len(names) + 1))
        else:
            index = np.unravel_index(k, shape)
            cells = map(format_with_error, values[index].tolist(), errors[index].tolist(), strict=True)
            rows.append([", ".join(map(str, index)), *cells])
    return ["", *names], rows


@attrs.frozen(repr=False, eq=False)
class ComponentEstimates(Tabular):
    """The values and errors of one quantity over steps, series or tracks."""

    value: Array
    error: Array

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        return _build_table(["value ± error"], self.value[..., None], self.error[..., None])


class States(Tabular):
    """An array of state estimates.

    `states[k]` is the `Estimate` at step k, or the `States` of series k. `states["vel"]` has the arrays
    `.value` and `.error` of one component.

    Parameters
    ----------
    names : sequence of str
        The names of the n components.
    values, errors : ndarray
        Shape (..., n).
    factor : callable
        Returns F, where the covariance is F Fᵀ. It is called on first access.
    covariance : callable, optional
        Returns the covariance matrices. By default they are computed from `factor`.

    Examples
    --------
    >>> import fitkit as fk
    >>> level = fk.Parameter("level")
    >>> run = fk.StateSpace([level], [level], [level], measurement_noise=1).smooth([1, 3, 5])
    >>> run.filtered["level"].value.round(6)
    array([1., 2., 3.])
    """

    def __init__(
        self,
        names: Sequence[str],
        values: Array,
        errors: Array,
        factor: Callable[[], Array],
        covariance: Callable[[], Array] | None = None,
    ) -> None:
        self.names, self.values, self.errors = tuple(names), set_read_only(values), set_read_only(errors)
        self._get_factor, self._get_covariance = factor, covariance

    @functools.cached_property
    def factor(self) -> Array:
        """F of shape (..., n, n), with covariance F Fᵀ. It retains the precision that the product loses."""
        return set_read_only(_mask_factor(self._get_factor(), self.errors))

    @functools.cached_property
    def covariance(self) -> Array:
        """The covariance matrices, of shape (..., n, n)."""
        if self._get_covariance is not None:
            return set_read_only(self._get_covariance().reshape(*self.errors.shape, len(self.names)))
        covariance = self.factor @ np.swapaxes(self.factor, -1, -2)
        np.einsum("...ii->...i", covariance)[...] = self.errors**2
        return set_read_only(covariance)

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str | Expression):
            if get_name(key) not in self.names:
                raise build_unknown_name_error("component", get_name(key), "The state", self.names)
            column = self.names.index(get_name(key))
            return ComponentEstimates(self.values[..., column], self.errors[..., column])
        index = key if isinstance(key, tuple) else (key,)
        if len(index) >= self.values.ndim or any(entry is Ellipsis for entry in index):
            raise InputError(
                f"States: the index {key!r} must select series and steps. For entries, use .values."
            )
        values, errors = self.values[index], self.errors[index]
        if values.ndim == 1:
            return State(self.names, values, errors, self.factor[index])
        return States(self.names, values, errors, functools.partial(_index_factor, self, index))

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        return _build_table(self.names, self.values, self.errors)


def _index_factor(states: States, index: tuple[Any, ...]) -> Array:
    return np.asarray(states.factor[index])


@attrs.frozen(repr=False, eq=False)
class Residuals(Tabular):
    """Measured minus fitted values, in the shape of the measurements; NaN where nothing was measured.

    Parameters
    ----------
    values : ndarray
        The residuals.
    errors : ndarray
        Their standard deviations.

    Examples
    --------
    >>> import fitkit as fk
    >>> level = fk.Parameter("level")
    >>> run = fk.StateSpace([level], [level], [level], measurement_noise=1).smooth([1, 2, 6])
    >>> run.residuals.values[:, 0].round(6)
    array([-2., -1.,  3.])
    """

    values: Array = attrs.field(converter=set_read_only)
    errors: Array = attrs.field(converter=set_read_only)

    @property
    def pulls(self) -> Array:
        """values / errors, which are standard normal for a correct model; NaN where the error is zero."""
        return np.asarray(self.values / np.where(self.errors > 0, self.errors, np.nan))

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        return _build_table([f"residual {j}" for j in range(self.values.shape[-1])], self.values, self.errors)
