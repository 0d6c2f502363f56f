"""Measured points, for fitting curves."""

import contextlib
import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitkit.data.columns import get_named_columns, has_named_columns, match_names, validate_row_selection
from fitkit.data.dataset import Dataset
from fitkit.data.point_errors import build_y_budget, match_x_option, select_side_errors, sum_x_uncertainties
from fitkit.data.point_rows import PointRows, is_table
from fitkit.errors import InputError
from fitkit.estimates.covariance import Covariance, ReadOnlyArrays, set_read_only
from fitkit.estimates.formatting import format_html_columns
from fitkit.estimates.sources import ErrorBudget, Sources
from fitkit.estimates.validation import (
    Mask,
    copy_clean_errors,
    copy_clean_vector,
    find_unmasked_rows,
    select_finite_values,
    validate_scale_error,
)
from fitkit.graph import Array, Expression, Observable
from fitkit.graph.quantities import Unit, split_quantity, strip_error_unit
lazy from fitkit.data.point_tables import read_point_table
lazy from fitkit.data.readers.file_errors import (
    expand_paths,
    get_suffix,
    prefix_errors_with_path,
    split_object_name,
)
lazy from fitkit.data.readers.graphs import read_graph

#: The x variable that is 0 in the rows of real parts and 1 in those of imaginary parts.
IMAGINARY_PART = Observable("imaginary part")
_X_OPTIONS = ("x_error", "x_relative_error", "x_scale_error", "x_covariance")


class Points(ReadOnlyArrays):
    """Values y measured at known x, with their uncertainties.

    The covariance of y is the sum of diag(`error`²), `covariance` and `sources`, each of which is optional.
    The input is copied, and rows with a masked entry are excluded. The errors of astropy or pint quantities
    are converted to the unit of their values.

    Parameters
    ----------
    xs : array_like, or mapping of names to arrays
    ys : array_like
        Real or complex values. With the shape (fits, points) the result is a sequence of `Points` for
        `fit_many`, and x and the independent errors may have one row per fit too.
    error : float or array_like, optional
        Independent standard deviations of y. For complex y, a real error applies to each of the two parts,
        and a complex error gives both.
    error_minus, error_plus : float or array_like, optional
        Independent asymmetric errors, instead of `error`, `covariance`, `sources` and `scale_error`.
    x_error : float, array_like, Source or list of Source, optional
        Standard deviations of x. With several variables, each x option is a mapping by name.
    x_relative_error : float or array_like, optional
        Independent standard deviations of x, as fractions of |x|.
    x_scale_error : float, optional
        A relative uncertainty of x that is common to all points.
    x_covariance : Covariance or array_like, optional
        A covariance matrix of x. All x options add.
    scale_error : float, optional
        A relative uncertainty common to all points, which multiplies the model.
    covariance : Covariance or array_like, optional
        For n complex values it is 2n × 2n: the real parts, then the imaginary parts.
    sources : mapping of str to Source or array_like, optional
        Named uncertainties of y.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.Points([0, 1, 2], [1.01, 1.98, 3.01], error=0.5)
    <Points: 3 with independent errors>
    """

    #: The names of the x variables, or None for a single one without a name.
    names: tuple[str, ...] | None = None
    #: One array for each x variable.
    xs: tuple[Array, ...]
    #: The standard deviations of each x variable, or None for one that is exact.
    x_errors: tuple[Array | None, ...] = (None,)
    #: The covariance matrix of each x variable, or None for one whose errors are independent.
    x_covariances: tuple[Array | None, ...] = (None,)
    #: The units of the x variables and of y, or None for values without a unit.
    x_units: tuple[Unit | None, ...] = (None,)
    y_unit: Unit | None = None
    y: Array
    #: The lower and upper errors of y, or None if they are equal. `budget` then holds their mean.
    side_errors: tuple[Array, Array] | None = None
    #: The relative uncertainty of the common scale, or 0.
    scale_error: float = 0.0
    #: The covariance of y with its factor, without the x and scale errors; None if no errors were given.
    budget: ErrorBudget | None = None

    def __new__(cls, xs: Any = None, ys: Any = None, error: Any = None, **options: Any) -> Any:
        if is_table(ys):
            return PointRows(cls, {"xs": xs, "ys": ys, "error": error, **options})
        return object.__new__(cls)

    def __init__(
        self,
        xs: Any,
        ys: ArrayLike,
        error: ArrayLike | None = None,
        *,
        error_minus: ArrayLike | None = None,
        error_plus: ArrayLike | None = None,
        x_error: Any = None,
        x_relative_error: ArrayLike | Mapping[Any, ArrayLike] | None = None,
        x_scale_error: float | Mapping[Any, float] | None = None,
        x_covariance: Any = None,
        scale_error: float | None = None,
        covariance: Covariance | ArrayLike | None = None,
        sources: Sources | None = None,
    ) -> None:
        x_arguments = x_error, x_relative_error, x_scale_error, x_covariance
        other_arguments = *x_arguments, error_minus, error_plus, scale_error, covariance, sources
        if not any(map(operator.is_not_none, other_arguments)) and self._store_clean_arrays(xs, ys, error):
            return
        if isinstance(next(iter(error), None) if np.iterable(error) else error, Expression):
            raise InputError(
                "Points: error must be numeric, not a formula. To fit the errors, make y an observable and "
                "fit fk.Gaussian(y, curve, sigma) to a Dataset; sigma may be any formula."
            )
        columns = self._split_x_units(xs)
        x_options = {
            _X_OPTIONS[k]: match_x_option(_X_OPTIONS[k], argument, self.names)
            for k, argument in enumerate(x_arguments)
            if argument is not None
        }
        ys, self.y_unit = split_quantity(ys)
        error, error_minus, error_plus = [
            None if errors is None else strip_error_unit(errors, self.y_unit, "Points: the errors")
            for errors in (error, error_minus, error_plus)
        ]
        x_errors = [] if x_error is None else [split_quantity(e)[0] for e in x_options["x_error"].values()]
        row_mask = self._store_y(ys, error, error_minus, error_plus, *columns.values(), *x_errors)
        self.xs = tuple(
            [select_finite_values(x, row_mask, f"Points: {k} values") for k, x in columns.items()]
        )
        self.x_errors = self.x_covariances = (None,) * len(columns)
        if x_options:
            self._store_x_uncertainties(columns, x_options, row_mask)
        self.scale_error = validate_scale_error(scale_error)
        if error_minus is not None or error_plus is not None:
            has_other_errors = any(argument is not None for argument in (error, covariance, sources))
            if has_other_errors or self.scale_error or self.is_complex or self.has_correlated_x:
                raise InputError(
                    "Points: asymmetric errors are for independent real values. Pass error_minus= and "
                    "error_plus= without error=, covariance=, sources=, scale_error= or correlated x errors."
                )
            minus, plus = select_side_errors(error_minus, error_plus, row_mask)
            self.side_errors = None if np.array_equal(minus, plus) else (minus, plus)
            error, row_mask = (minus + plus) / 2, row_mask[row_mask]
        self.budget = build_y_budget(row_mask, self.is_complex, self.y_unit, error, covariance, sources)

    def _store_clean_arrays(self, xs: Any, ys: Any, error: Any) -> bool:
        """Store input that has no unit, mask or invalid value, and return whether it was such."""
        length = ys.size if type(ys) is np.ndarray else len(ys) if type(ys) is list else 0
        x, y = copy_clean_vector(xs, length), copy_clean_vector(ys, length)
        if x is None or y is None or not length:
            return False
        if error is not None:
            if (errors := copy_clean_errors(error, length)) is None:
                return False
            self.budget = ErrorBudget.adopt_errors(errors)
        self.xs, self.y = (x,), y
        return True

    def _split_x_units(self, xs: Any) -> dict[str, Any]:
        """Set `names` and `x_units`, and return the magnitudes of each x variable."""
        if not has_named_columns(xs):
            magnitude, unit = split_quantity(xs)
            self.names, self.x_units = None, (unit,)
            return {"x": magnitude}
        columns = get_named_columns(xs)
        self.names = tuple(columns)
        magnitudes, self.x_units = zip(*map(split_quantity, columns.values()), strict=True)
        if isinstance(xs, Dataset):
            self.x_units = tuple(map(xs.units.get, columns))
        return dict(zip(columns, magnitudes, strict=True))

    def _store_y(self, ys: Any, *other_arrays: Any) -> Mask:
        """Set `y`, and return the mask of the input rows that are unmasked in all arrays."""
        try:
            is_complex = ys.dtype.kind == "c" if isinstance(ys, np.ndarray) else np.iscomplexobj(ys)
            parts = [np.real(ys), np.imag(ys)] if is_complex else [ys]
        except TypeError, ValueError:  # `find_unmasked_rows` describes input that is not an array
            parts = [ys]
        row_mask = find_unmasked_rows(parts[0], "Points: y values", *other_arrays)
        self.y = select_finite_values(parts[0], row_mask, "Points: y values")
        if len(parts) > 1:
            y: Any = self.y + 1j * select_finite_values(parts[1], row_mask, "Points: y values")
            self.y = set_read_only(y)
        return row_mask

    def _store_x_uncertainties(
        self, columns: dict[str, Any], options: dict[str, dict[str, Any]], row_mask: Mask
    ) -> None:
        uncertainties = []
        for (name, x), unit in zip(columns.items(), self.x_units, strict=True):
            arguments = {key: by_name[name] for key, by_name in options.items() if name in by_name}
            uncertainties.append(
                sum_x_uncertainties(name, x, unit, row_mask, arguments) if arguments else (None, None)
            )
        self.x_errors, self.x_covariances = zip(*uncertainties, strict=True)
        if self.is_complex and any(errors is not None for errors in self.x_errors):
            raise InputError(
                "Points: complex y values cannot have x errors, which would correlate the real and "
                "imaginary parts. Omit x_error=, or include its effect in covariance=."
            )

    @classmethod
    def read(cls, path: Any, name: str | None = None, **options: Any) -> Points:
        """Read points from a table, or from a TGraph, TProfile or TEfficiency in a ROOT file.

        Parameters
        ----------
        path : str, path-like or sequence of them
            As for `Dataset.read`. The rows of several tables are joined.
        name : str, optional
            The object's path in a ROOT file. Required if the file has several.
        x, y, error, error_minus, error_plus, x_error : str, optional
            The column names in a table or tree; for several x variables, a list. Without `x` and `y`, the
            columns must have these names, or be only x and y.
        **options
            `cut` and the other options of `Dataset.read`.

        Returns
        -------
        Points

        Examples
        --------
        >>> import tempfile, uproot, fitkit as fk
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     with uproot.recreate(f"{directory}/run.root") as file:
        ...         file["graph"] = uproot.as_TGraph({"x": [1.0, 2.0], "y": [3.0, 5.0]})
        ...     fk.Points.read(f"{directory}/run.root").y
        array([3., 5.])
        """
        paths, name = split_object_name(path, name)
        files = expand_paths(paths)
        if options or get_suffix(files[0]) != "root":
            arguments = read_point_table(files, **options, **({} if name is None else {"tree": name}))
            with prefix_errors_with_path(files[0]) if len(files) == 1 else contextlib.nullcontext():
                return cls(**arguments)
        if len(files) > 1:
            raise InputError(f"path gives {len(files)} ROOT files, but a graph needs exactly one.")
        with prefix_errors_with_path(files[0]) as file:
            return cls(**read_graph(file, name))

    @property
    def x(self) -> Array:
        """The values of the only x variable."""
        if len(self.xs) > 1:
            raise InputError(f"These points have several x variables, {self.names}. Index them by name.")
        return self.xs[0]

    @property
    def is_complex(self) -> bool:
        """Whether y is complex."""
        return self.y.dtype.kind == "c"

    @property
    def error(self) -> Array | None:
        """The total standard deviation of each y, or None without errors. It is complex for complex y."""
        if self.budget is None:
            return None
        return self.budget.errors.reshape(2, -1).T @ [1, 1j] if self.is_complex else self.budget.errors

    @property
    def error_minus(self) -> Array | None:
        """The lower error of each y."""
        return self.error if self.side_errors is None else self.side_errors[0]

    @property
    def error_plus(self) -> Array | None:
        """The upper error of each y."""
        return self.error if self.side_errors is None else self.side_errors[1]

    @property
    def covariance(self) -> Array | None:
        """The total covariance matrix of y, or None without errors."""
        return None if self.budget is None else self.budget.matrix

    @property
    def has_correlated_x(self) -> bool:
        """Whether the errors of an x variable are correlated between points."""
        return any(map(operator.is_not_none, self.x_covariances))

    @property
    def correlated(self) -> bool:
        """Whether a covariance matrix or a correlated source was given, for y or for x."""
        return self.has_correlated_x or (self.budget is not None and self.budget.factor is not None)

    def align_variables(self, observables: Sequence[Observable]) -> Points:
        """Internal: order the x variables like `observables`, and convert them to their units."""
        points = self.__copy__()
        if self.names is None and len(observables) == 1 and self.x_units[0] is None:
            points.names = (observables[0].name,)
            return points
        order = match_names(self.names, len(self.xs), observables, "Points", "x variable")
        points.names = tuple(observable.name for observable in observables)
        variables = [self._convert_variable(k, x) for k, x in zip(order, observables, strict=True)]
        fields = zip(*variables, strict=True) if variables else [()] * 4
        points.xs, points.x_errors, points.x_covariances, points.x_units = fields
        return points

    def _convert_variable(self, index: int, x: Observable) -> tuple[Any, ...]:
        """Return the values, errors, covariance and unit of an x variable, in the unit of `x` if any."""
        values, errors, matrix = self.xs[index], self.x_errors[index], self.x_covariances[index]
        unit, label = self.x_units[index], f"Points: {x.name} values"
        if unit is None or not x.unit:
            return values, errors, matrix, unit
        one, zero = unit.convert_values(np.array([1.0, 0.0]), x.unit, label)
        return (
            set_read_only(np.array(unit.convert_values(values, x.unit, label))),
            None if errors is None else set_read_only(errors * (one - zero)),
            None if matrix is None else set_read_only(matrix * (one - zero) ** 2),
            Unit(unit.library, x.unit, unit.registry),
        )

    def stack_complex_components(self) -> Points:
        """Internal: return complex points as twice as many real ones, labelled by `IMAGINARY_PART`."""
        points = copy.copy(self)
        points.y = np.concatenate([self.y.real, self.y.imag])
        points.names = (*(self.names or ()), IMAGINARY_PART.name)
        points.xs = (*(np.tile(x, 2) for x in self.xs), np.repeat([0.0, 1.0], len(self)))
        points.x_errors = points.x_covariances = (None,) * len(points.xs)
        points.x_units = (*self.x_units, None)
        return points

    def _select_rows(self, rows: Any) -> Points:
        points = copy.copy(self)
        points.y = set_read_only(self.y[rows])
        points.xs = tuple(set_read_only(x[rows]) for x in self.xs)
        points.x_errors = tuple(None if e is None else set_read_only(e[rows]) for e in self.x_errors)
        points.x_covariances = tuple(
            None if matrix is None else set_read_only(matrix[np.ix_(rows, rows)])
            for matrix in self.x_covariances
        )
        if self.side_errors is not None:
            points.side_errors = (
                set_read_only(self.side_errors[0][rows]),
                set_read_only(self.side_errors[1][rows]),
            )
        budget_rows = np.concatenate([rows, rows + len(self)]) if self.is_complex else rows
        points.budget = self.budget and self.budget.select_rows(budget_rows, "Points: the covariance matrix")
        return points

    def __getitem__(self, key: Any) -> Any:
        """Return an x variable by name, or the points that a mask, a slice or row indices select."""
        if isinstance(key, str | Observable):
            return self.xs[match_names(self.names, len(self.xs), [key], "Points", "x variable")[0]]
        rows = np.arange(len(self))[validate_row_selection(key, len(self), "Points")]
        if not rows.size:
            raise InputError(
                f"The selection {key!r:.60} includes none of the {len(self)} points. Select at least one."
            )
        return self._select_rows(rows)

    def __copy__(self) -> Points:
        points = object.__new__(type(self))
        points.__dict__ = self.__dict__.copy()
        return points

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        is_correlated = self.budget is not None and self.budget.factor is not None
        kind = "no" if self.budget is None else "correlated" if is_correlated else "independent"
        kind = "asymmetric" if self.side_errors else kind
        variables = " complex" * self.is_complex + (f" in {', '.join(self.names)}" if self.names else "")
        has_x_errors = any(error is not None for error in self.x_errors)
        x_errors = ", correlated x errors" if self.has_correlated_x else ", x errors" * has_x_errors
        scale = f", a scale error of {100 * self.scale_error:g}%" if self.scale_error else ""
        return f"<Points: {len(self)}{variables} with {kind} errors{x_errors}{scale}>"

    def _repr_html_(self) -> str:
        columns: list[tuple[str, Array | None]] = []
        for name, x, error in zip(self.names or ["x"] * len(self.xs), self.xs, self.x_errors, strict=True):
            columns += [(name, x), (f"{name} error", error)]
        y_columns = {"y": self.y, "error": self.error}
        if self.side_errors:
            y_columns = {"y": self.y, "error minus": self.error_minus, "error plus": self.error_plus}
        for name, values in y_columns.items():
            if self.is_complex and values is not None:
                columns += [(f"Re {name}", values.real), (f"Im {name}", values.imag)]
            else:
                columns.append((name, values))
        return format_html_columns([column for column in columns if column[1] is not None], repr(self)[1:-1])

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.names or ())
