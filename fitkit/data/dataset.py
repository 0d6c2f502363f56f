"""Unbinned data: named columns of events."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitkit.data.axes import HistogramAxis
from fitkit.data.binning import build_edges, fill_histogram
from fitkit.data.columns import (
    can_adopt_column,
    convert_to_column,
    copy_column,
    get_named_columns,
    validate_row_selection,
)
from fitkit.data.histogram import Histogram
from fitkit.data.histogram_parts import HistogramParts
from fitkit.data.origins import identify_events
from fitkit.engine.floats import convert_to_floats, has_masked_entries
from fitkit.errors import InputError, build_unknown_name_error, import_extra
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import format_html_columns
from fitkit.estimates.validation import reject_datetime_values, require_finite_values
from fitkit.graph import Array, Category, Observable
from fitkit.graph.parameter import get_name
from fitkit.graph.quantities import Unit, split_quantity, strip_unit
lazy from fitkit.data.concatenation import concatenate_column, require_same_columns
lazy from fitkit.data.readers import read_chunks
lazy from fitkit.data.readers.cuts import build_cut
lazy from fitkit.data.readers.file_errors import expand_paths, prefix_errors_with_path, split_object_name
lazy from fitkit.data.readers.selection import Request, normalise_names


class Dataset:
    """Unbinned events, as columns that are matched to observables by name.

    Index it with a name for a column, or with a mask, a slice or row indices for a subset of the events.

    Parameters
    ----------
    columns : mapping of arrays, data frame or structured array
        Stored as a read-only copy in double precision. Text columns remain text, for selections. Rows with a
        masked entry are excluded.
    weights : array_like or str, optional
        One weight per event, or the name of the column of weights.

    Examples
    --------
    >>> import fitkit as fk
    >>> data = fk.Dataset({"mass": [3.0, 3.1, 3.7], "charge": [0, 2, 0]})
    >>> data[data["charge"] == 0]["mass"]
    array([3. , 3.7])
    """

    def __init__(self, columns: Any, weights: ArrayLike | str | None = None) -> None:
        if isinstance(columns, Dataset):
            weights = columns.weights if weights is None else weights
            self._convert_and_store({}, weights, columns, columns._get_arrays())
        else:
            self._convert_and_store(get_named_columns(columns), weights)

    def _convert_and_store(
        self,
        columns: dict[str, Any],
        weights: Any,
        base: Dataset | None = None,
        shared_arrays: Sequence[Any] = (),
    ) -> None:
        """Add `columns` to those of `base`. Each array is popped, and copied unless in `shared_arrays`."""
        units = {} if base is None else dict(base.units)
        for name in columns:
            columns[name], unit = split_quantity(columns[name])
            units.pop(name, None)
            units |= {} if unit is None else {name: unit}
        columns = columns if base is None else base._columns | columns
        if isinstance(weights, str) and weights not in columns:
            raise build_unknown_name_error("column", weights, "The data", columns)
        names = list(columns)
        labels = [f"Column {name!r}" for name in names]
        sources = [columns.pop(name) for name in names]
        if weights is not None and not isinstance(weights, str):
            labels, sources = [*labels, "The weights"], [*sources, strip_unit(weights, None, "The weights")]
        masks = [np.ma.getmaskarray(source) for source in sources if has_masked_entries(source)]
        arrays = [convert_to_column(source, label) for source, label in zip(sources, labels, strict=True)]
        del sources  # so that each array from a file reader is freed once it is copied
        if len(set(map(len, arrays))) > 1:
            lengths = ", ".join(f"{label}: {len(a)}" for label, a in zip(labels, arrays, strict=True))
            raise InputError(f"The columns of a Dataset must have the same length. {lengths}.")
        row_mask = ~functools.reduce(np.logical_or, masks) if masks else None
        weight_index = names.index(weights) if isinstance(weights, str) else -1
        if weights is not None:
            require_finite_values(
                convert_to_floats(arrays[weight_index], "The weights"), "The weights", row_mask
            )
        for index, label in enumerate(labels):
            if row_mask is not None or not any(arrays[index] is array for array in shared_arrays):
                arrays[index] = copy_column(arrays[index], row_mask, label)
        weights = None if weights is None else convert_to_floats(arrays[weight_index], "The weights")
        self._store_columns(dict(zip(names, arrays, strict=False)), weights, units)

    def _get_arrays(self) -> list[NDArray[Any]]:
        return [*self._columns.values(), *([] if self._weights is None else [self._weights])]

    def _replace_columns(self, columns: dict[str, Any], weights: Any) -> Dataset:
        dataset = object.__new__(Dataset)
        dataset._convert_and_store(columns, weights, self, self._get_arrays())
        return dataset

    def _store_columns(
        self, columns: dict[str, NDArray[Any]], weights: Array | None, units: Mapping[str, Any]
    ) -> None:
        self._columns, self._weights = columns, weights
        self._units = {name: unit for name, unit in units.items() if name in columns}
        self._extents: dict[tuple[str, str], tuple[float, float]] = {}
        self._origins: dict[str, str] = {}
        for array in self._get_arrays():
            array.flags.writeable = False

    @classmethod
    def adopt_arrays(
        cls,
        columns: dict[str, NDArray[Any]],
        weights: Array | None = None,
        units: Mapping[str, Unit] = frozendict(),
    ) -> Dataset:
        """Internal: take ownership of float64 arrays of equal length, without validation or copies."""
        dataset = object.__new__(cls)
        dataset._store_columns(columns, weights, units)
        return dataset

    @classmethod
    def read(
        cls, path: Any, *, columns: Any = None, cut: Any = None, weights: Any = None, **options: Any
    ) -> Dataset:
        """Read events from text tables or from ROOT, Parquet, Feather, xlsx or NumPy files.

        Parameters
        ----------
        path : str, path-like or sequence of them
            A file, a URL, a pattern such as "run*.root" or a Parquet directory. Suffixes select the format.
        columns : sequence of str or Observable, optional
            The columns to read. By default, all that have one value per event.
        cut : str, Expression or callable, optional
            The condition for keeping a row, such as "pt > 20 && abs(eta) < 2.4". It is applied while reading,
            and may use columns outside `columns`. Text is parsed, and never executed as Python code.
        weights : str or array_like, optional
            The name of the column of weights, or one weight for each row that is kept.
        **options
            `tree` for a ROOT file and `sheet` for a workbook that has several. For text tables and sheets:
            `table`, `delimiter`, `decimal`, `thousands`, `header`, `names`, `skip`, `footer`, `comment`,
            `missing`, `text` and `encoding`; see `TableOptions`.

        Returns
        -------
        Dataset

        Examples
        --------
        >>> import pathlib, tempfile, fitkit as fk
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "decay.csv")
        ...     _ = path.write_text("time; rate\\n0,5; 120,25\\n1,5; 71,5\\n")
        ...     fk.Dataset.read(path, columns="time")["time"]
        array([0.5, 1.5])
        """
        condition = None if cut is None or (isinstance(cut, str) and not cut.strip()) else build_cut(cut)
        names = None if columns is None else normalise_names(columns) + [weights] * isinstance(weights, str)
        request = Request(names, None if condition is None else condition.names)
        path, tree = split_object_name(path, options.pop("tree", None))
        options |= {} if tree is None else {"tree": tree}
        files, chunks = expand_paths(path), list[Dataset]()
        for file in files:
            with (
                prefix_errors_with_path(file) as location,
                contextlib.closing(read_chunks(location, request, **options)) as reader,
            ):
                for arrays in reader:
                    chunk = object.__new__(Dataset)
                    chunk._convert_and_store(
                        arrays, None, None, list(filter(can_adopt_column, arrays.values()))
                    )
                    if condition is not None:
                        mask = condition.compute_mask(chunk)
                        chunk = Dataset.adopt_arrays(
                            {name: chunk[name][mask] for name in names or chunk}, None, chunk.units
                        )
                    chunks.append(chunk)
                    require_same_columns(chunk, chunks[0], str(files[0]))
        with prefix_errors_with_path(files[0]) if len(files) == 1 else contextlib.nullcontext():
            # Each column of the chunks is freed once it is concatenated.
            merged = {n: concatenate_column([c._columns.pop(n) for c in chunks], n) for n in chunks[0].names}
            return cls.adopt_arrays(merged, None, chunks[0].units).with_weights(weights)

    @classmethod
    def concatenate(cls, datasets: Iterable[Any]) -> Dataset:
        """Join the events of datasets that have the same columns. `first + second` does the same.

        Columns are converted to the units of the first dataset. If any dataset is weighted, the events of an
        unweighted one have the weight 1.

        Parameters
        ----------
        datasets : iterable of Dataset, or of any input of `Dataset`

        Returns
        -------
        Dataset

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Dataset.concatenate([fk.Dataset({"x": [1.0]}), fk.Dataset({"x": [2.0, 3.0]})])["x"]
        array([1., 2., 3.])
        """
        parts = [] if isinstance(datasets, Dataset | Mapping) else list(map(Dataset, datasets))
        if not parts:
            raise InputError(f"concatenate needs a list of one or more datasets, not {datasets!r:.60}.")
        units, columns = parts[0].units, {}
        for index, part in enumerate(parts):
            if difference := (set(part) ^ set(parts[0])) or (part.units.keys() ^ units.keys()):
                raise InputError(
                    f"Datasets 0 and {index} differ in the presence or the unit of the columns "
                    f"{sorted(difference)!s:.300}. Give all datasets the same columns, with or without units."
                )
        for name in parts[0]:
            key = Observable(name, unit=units[name].text) if name in units else name
            columns[name] = concatenate_column([part[key] for part in parts], name)
        if all(part.weights is None for part in parts):
            return cls.adopt_arrays(columns, None, units)
        weights = [np.ones(len(part)) if part.weights is None else part.weights for part in parts]
        return cls.adopt_arrays(columns, np.concatenate(weights), units)

    def __add__(self, other: Dataset) -> Dataset:
        return Dataset.concatenate([self, other]) if isinstance(other, Dataset) else NotImplemented

    def to_pandas(self) -> Any:
        """Copy the columns to a data frame. Weights that are not a column are added as "weight".

        Returns
        -------
        pandas.DataFrame

        Examples
        --------
        >>> import fitkit as fk
        >>> list(fk.Dataset({"x": [1.0, 2.0]}, weights=[0.5, 2.0]).to_pandas())
        ['x', 'weight']
        """
        columns, weights = dict(self._columns), self._weights
        if weights is not None and not any(np.array_equal(weights, column) for column in columns.values()):
            name = min({"weight" + "_" * k for k in range(len(columns) + 1)} - columns.keys())
            columns[name] = weights
        return import_extra("pandas", "to_pandas").DataFrame(columns, copy=True)

    @property
    def names(self) -> tuple[str, ...]:
        """The column names."""
        return tuple(self._columns)

    @property
    def weights(self) -> Array | None:
        """One weight for each event, or None if the events are not weighted."""
        return self._weights

    @property
    def units(self) -> Mapping[str, Unit]:
        """The unit of each column that was given as a quantity of astropy or pint, by name."""
        return frozendict(self._units)

    def keys(self) -> tuple[str, ...]:
        """Return the column names, as the mapping protocol requires."""
        return self.names

    def get_finite_column(self, key: str | Observable) -> Array:
        """Internal: return a column as floats, after validating that all values are finite."""
        self.get_column_range(key)
        return np.asarray(self[key], dtype=float)

    def get_column_range(self, key: str | Observable) -> tuple[float, float]:
        """Internal: return the cached minimum and maximum of a column, which must be finite and numeric."""
        name = get_name(key)
        cache_key = name, repr(key) if isinstance(key, Category) else getattr(key, "unit", "")
        if cache_key not in self._extents:
            values = self[key]
            values = values.astype(float) if values.dtype == object else values  # integers with nulls
            if values.dtype.kind not in "fiu":
                reject_datetime_values(values, f"Column {name!r}")
                raise _build_text_column_error(name, values)
            low, high = (float(values.min()), float(values.max())) if len(values) else (np.inf, -np.inf)
            if not np.isfinite([low, high]).all():
                require_finite_values(values, f"Column {name!r}")
            self._extents[cache_key] = low, high
        return self._extents[cache_key]

    def with_columns(self, columns: Mapping[Any, ArrayLike]) -> Dataset:
        """Return a dataset with columns added or replaced. It shares the other columns and the weights.

        Parameters
        ----------
        columns : mapping of str or Observable to array_like

        Returns
        -------
        Dataset

        Examples
        --------
        >>> import fitkit as fk
        >>> data = fk.Dataset({"x": [1.0, 2.0]})
        >>> data.with_columns({"y": 2 * data["x"]})["y"]
        array([2., 4.])
        """
        return self._replace_columns(get_named_columns(columns), self._weights)

    def with_weights(self, weights: ArrayLike | str | None) -> Dataset:
        """Return a dataset with the same columns and other weights.

        Parameters
        ----------
        weights : array_like, str or None
            One weight per event, the name of a column, or None for unweighted events.

        Returns
        -------
        Dataset

        Examples
        --------
        >>> import fitkit as fk
        >>> data = fk.Dataset({"x": [1.0, 2.0]})
        >>> data.with_weights("x").weights
        array([1., 2.])
        """
        return self._replace_columns({}, weights)

    def binned(self, observables: Observable | Sequence[Observable], bins: Any = None) -> Histogram:
        """Fill a histogram, which for weighted events includes the sums of squared weights.

        A bin includes its lower edge, and the last bin also its upper edge. Other events are excluded.

        Parameters
        ----------
        observables : Observable or sequence of Observable
        bins : int or array_like
            The number of uniform bins over the observable's range, or the edges. For several observables,
            one number for all, or a list with one such item for each. A `Category` has one bin per value,
            unless it is given edges.

        Returns
        -------
        Histogram

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Dataset({"x": [0.5, 1.0, 2.0]}).binned(fk.Observable("x", 0, 2), 2).counts
        array([1., 2.])
        """
        is_sequence = isinstance(observables, list | tuple)
        keys: list[Any] = list(observables) if isinstance(observables, list | tuple) else [observables]
        axes = [Observable(key) if isinstance(key, str) else key for key in keys]
        bins_per_axis = list(bins) if is_sequence and np.iterable(bins) else [bins] * len(axes)
        if not all(isinstance(axis, Observable) for axis in axes):
            raise InputError(f"binned takes observables or column names, but got {observables!r:.60}.")
        if not axes or len(bins_per_axis) != len(axes):
            raise InputError(f"binned needs one entry of bins for each of {axes}, but got {bins!r:.60}.")
        units = [self._units.get(axis.name) for axis in axes]
        edges = list(map(build_edges, axes, bins_per_axis, units, strict=True))
        columns = list(map(self.get_finite_column, axes))
        counts, variances = fill_histogram(
            columns, edges, self._weights, list(map(self.get_column_range, axes))
        )
        units = [
            unit and attrs.evolve(unit, text=x.unit or unit.text) for x, unit in zip(axes, units, strict=True)
        ]
        histogram_axes = list(map(HistogramAxis, edges, [axis.name for axis in axes], units, strict=True))
        for k, x in enumerate(axes):
            if isinstance(x, Category) and np.array_equal(edges[k], x.edges):
                histogram_axes[k] = attrs.evolve(histogram_axes[k], labels=x.labels)
        if (key := repr(axes)) not in self._origins:
            self._origins[key] = identify_events(columns, self._weights)
        return Histogram(HistogramParts(histogram_axes, counts, variances, origin=self._origins[key]))

    @overload
    def __getitem__(self, key: str | Observable) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, key: slice | Sequence[Any] | NDArray[Any]) -> Dataset: ...
    def __getitem__(self, key: Any) -> Any:
        """Return a column by name, or the events and weights that a mask, a slice or row indices select."""
        if isinstance(key, str | Observable):
            if get_name(key) not in self._columns:
                raise build_unknown_name_error("column", get_name(key), "The dataset", self._columns)
            values, unit = self._columns[get_name(key)], self._units.get(get_name(key))
            if isinstance(key, Category):
                return set_read_only(key.encode_column(values))
            if unit is None or isinstance(key, str) or not key.unit:
                return values
            return set_read_only(unit.convert_values(values, key.unit, f"Column {key.name!r}"))
        rows = validate_row_selection(key, len(self), "a Dataset")
        columns = {name: np.ascontiguousarray(values[rows]) for name, values in self._columns.items()}
        weights = None if self._weights is None else np.ascontiguousarray(self._weights[rows])
        return Dataset.adopt_arrays(columns, weights, self._units)

    def __contains__(self, key: object) -> bool:
        return get_name(key) in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __repr__(self) -> str:
        kind = "events" if self._weights is None else "weighted events"
        return f"<Dataset of {len(self)} {kind}: {', '.join(self._columns)}>"

    def _repr_html_(self) -> str:
        weights = [] if self._weights is None else [("(weight)", self._weights)]
        return format_html_columns([*self._columns.items(), *weights], repr(self)[1:-1].partition(":")[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset.adopt_arrays, (self._columns, self._weights, self._units)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._columns)


def _build_text_column_error(name: str, values: NDArray[Any]) -> InputError:
    example = ""
    for row, text in enumerate(values.tolist()):
        try:
            float(text)
        except TypeError, ValueError:
            example = f", such as {text!r} in row {row}"
            break
    return InputError(f"Column {name!r} holds text{example}, but a fit needs numbers. Correct or convert it.")
