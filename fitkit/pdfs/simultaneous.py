"""Models with several channels, which share parameters."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.data import Dataset
from fitkit.errors import DomainError, InputError, build_unknown_name_error
from fitkit.graph import At, Category, Expression, Observable, Parameter
from fitkit.graph.blinding import SamplingValues, reject_blind_sampling
from fitkit.graph.expression import ZERO
from fitkit.graph.parameter import ByName, deduplicate_parameters, get_name, resolve_values
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.sampling import Seed, create_generator, validate_count
lazy from fitkit.pdfs.integration import Box


class Simultaneous(PDF):
    """One model per channel. A fit minimises Σ cost(channel), and counts a shared constraint once.

    Parameters
    ----------
    channels : mapping
        Maps each label to the PDF of that channel. The data are a mapping from the same labels to datasets
        or histograms.
    category : str, Observable or Category, optional
        The column that holds each event's label. With it, the data may also be a single dataset. For a
        `Category`, the keys of `channels` and the column may each hold its labels or its values.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, n = fk.Observable("x", 0, 1), fk.Parameter("n", 1)
    >>> model = fk.Simultaneous({"barrel": n * fk.Uniform(x), "endcap": 2 * n * fk.Uniform(x)})
    >>> data = {"barrel": [0.1, 0.2], "endcap": fk.Histogram([3, 4], [0, 0.5, 1])}
    >>> round(fk.fit(model, data).values["n"], 6)
    3.0
    """

    channels: Mapping[Any, PDF] = attrs.field(converter=lambda c: dict(c) if isinstance(c, Mapping) else c)
    category: str | Category | None = attrs.field(
        default=None, converter=lambda c: c if isinstance(c, Category) else get_name(c)
    )

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        if not isinstance(self.channels, dict) or not self.channels:
            raise InputError(f"Simultaneous takes a mapping from labels to PDFs, not {self.channels!r:.80}.")
        for label, pdf in self.channels.items():
            if not isinstance(pdf, PDF) or isinstance(pdf, Simultaneous):
                raise InputError(f"Channel {label!r} must be the PDF of a single channel, not {pdf!r:.80}.")
        if isinstance(self.category, Category):
            self._validate_index(self.category)
        elif not isinstance(self.category, str | None):
            raise InputError(f"category must be the name of the label column, not {self.category!r:.60}.")
        return deduplicate_parameters(p for c in (*self.components, *self.constraints) for p in c.parameters)

    def _validate_index(self, index: Category) -> None:
        if len(set(map(index.get_code, self.channels))) < len(self.channels):
            raise InputError(f"Two of the channels {list(self.channels)} have the same value of {index!r}.")
        for label, pdf in self.channels.items():
            if index in set(pdf.observables):
                raise InputError(
                    f"Channel {label!r} is normalised over the index {index.name!r}, which is constant in a "
                    f"channel. Use pdf.replace({{{index.name!r}: {index.get_code(label)}}}), or fit the PDF "
                    "without Simultaneous."
                )

    @property
    def components(self) -> tuple[PDF, ...]:
        return tuple(self.channels.values())

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        return tuple(dict.fromkeys(x for pdf in self.components for x in pdf.observables))

    @cached_property
    def conditions(self) -> tuple[Observable, ...]:
        return tuple(dict.fromkeys(x for pdf in self.components for x in pdf.conditions))

    @cached_property
    def expected(self) -> Expression | None:
        """The sum of the yields of all channels, or None unless every channel is extended."""
        yields = [pdf.expected for pdf in self.components if pdf.expected is not None]
        return sum(yields, ZERO) if len(yields) == len(self.channels) else None

    @cached_property
    def density(self) -> Expression:
        label = next(iter(self.channels))
        raise InputError(f"Simultaneous has one density per channel. Select one, as in model[{label!r}].")

    def integrate_box(self, box: Box) -> Expression:
        return self.density

    def projection(self, observables: Any, window: Any = None) -> Simultaneous:
        """Apply `PDF.projection` to each channel."""
        channels = {label: pdf.projection(observables, window) for label, pdf in self.channels.items()}
        return Simultaneous(channels, self.category).constrained(*self.own_constraints)

    def conditional_on(self, *observables: Observable | str) -> Simultaneous:
        """Apply `PDF.conditional_on` to each channel that depends on any of `observables`."""
        names, channels = self._resolve_condition_names(observables), dict(self.channels)
        for label, pdf in self.channels.items():
            if conditions := [x for x in (*pdf.conditions, *pdf.categories) if x.name in names]:
                channels[label] = pdf.conditional_on(*conditions)
        return Simultaneous(channels, self.category).constrained(*self.own_constraints)

    def sample(self, n: Any = None, *, seed: Seed = None, at: At = None, given: Any = None) -> Any:
        """Draw random events in each channel.

        Parameters
        ----------
        n : int or mapping, optional
            The number of events for each label. A single number is the total if all channels have yields,
            and otherwise that of each channel.
        seed, at
            As for `PDF.sample`.
        given : mapping, optional
            Maps the label of each conditional channel to the values of its conditions.

        Returns
        -------
        dict or Dataset
            A dataset for each label or, with `category`, one dataset with that column. A column that a
            channel lacks is then NaN in its rows.

        Examples
        --------
        >>> import fitkit as fk
        >>> flat = fk.Uniform(fk.Observable("x", 0, 1))
        >>> len(fk.Simultaneous({"a": flat, "b": flat}).sample({"a": 3, "b": 5}, seed=1)["b"])
        5
        """
        reject_blind_sampling(self.parameters, at)
        rng, point = create_generator(seed), SamplingValues.resolve_point(self.parameters, at)
        counts, conditions = (
            self._draw_event_counts(n, rng, point),
            self.validate_labels(given or {}, "given"),
        )
        events = {
            label: pdf.sample(counts.get(label), seed=rng, at=point, given=conditions.get(label))
            for label, pdf in self.channels.items()
        }
        return events if self.category is None else _concatenate_channels(events, self.category)

    def _draw_event_counts(self, n: Any, rng: np.random.Generator, at: ByName[float]) -> Mapping[Any, Any]:
        if isinstance(n, Mapping):
            return self.validate_labels(n, "n")
        if n is None or not self.extended:
            return dict.fromkeys(self.channels, n)
        yields = np.array(
            [c.validate_point(resolve_values(c.parameters, at), {})[1] for c in self.components]
        )
        if not yields.sum() > 0:
            raise DomainError(f"{self} has a total yield of zero, so it cannot be sampled. Increase a yield.")
        counts = rng.multinomial(validate_count(n, "The number of events"), yields / yields.sum())
        return dict(zip(self.channels, counts.tolist(), strict=True))

    def validate_labels(self, entries: Any, argument_name: str) -> Mapping[Any, Any]:
        """Return `entries`, or raise `InputError` unless it is a mapping whose keys are channel labels."""
        if not isinstance(entries, Mapping):
            raise InputError(f"{argument_name} must map channel labels to values, but got {entries!r:.60}.")
        for label in entries:
            self[label]  # raises for an unknown label
        return entries

    def split(self, data: Any) -> dict[Any, Any]:
        """Split data by channel.

        Parameters
        ----------
        data : mapping or Dataset
            A mapping from every label to its data, or a table with the `category` column.

        Returns
        -------
        dict
            The data for each label, in the order of `channels`.

        Examples
        --------
        >>> import fitkit as fk
        >>> flat = fk.Uniform(fk.Observable("x", 0, 1))
        >>> model = fk.Simultaneous({"a": flat, "b": flat}, category="region")
        >>> model.split({"x": [0.1, 0.2, 0.3], "region": ["b", "a", "b"]})["b"]["x"]
        array([0.1, 0.3])
        """
        if self.category is not None and (
            not isinstance(data, Mapping) or get_name(self.category) in map(get_name, data)
        ):
            return self._split_table(data if isinstance(data, Dataset) else Dataset(data), self.category)
        if not isinstance(data, Mapping):
            raise InputError(
                f"A Simultaneous model is fitted to a mapping from its labels to data, but got {data!r:.60}. "
                'For one dataset with a column of labels, write Simultaneous({...}, category="its name").'
            )
        self.validate_labels(data, "The data")
        if missing := [label for label in self.channels if label not in data]:
            raise InputError(
                f"There are no data for the channel {missing[0]!r}. If it has no events, pass empty data; "
                "otherwise remove it from the model."
            )
        return {label: data[label] for label in self.channels}

    def _split_table(self, data: Dataset, category: str | Category) -> dict[Any, Dataset]:
        keys = (
            {category.get_code(key): key for key in self.channels} if isinstance(category, Category) else {}
        )
        groups = _group_rows(data[category], len(self.channels))
        rows = {keys.get(label, label): group for label, group in groups.items()}
        for label in rows:
            if label not in self.channels:
                row = np.arange(len(data))[rows[label]][0]
                raise InputError(
                    f"Row {row} has {category} = {label!r}, but the model has no such channel, "
                    f"only {list(self.channels)!r:.200}. Add a model for it, or remove those events."
                )
        return {label: data[rows.get(label, slice(0, 0))] for label in self.channels}

    def _format_labels(self) -> Sequence[str]:
        return [f"{label}: " for label in self.channels]

    def _validate_product_operand(self) -> NoReturn:
        raise InputError(
            "A Simultaneous model cannot be multiplied. Multiply the PDFs of its channels, "
            f"{list(self.channels)}."
        )

    def __getitem__(self, label: Hashable) -> PDF:
        if label not in self.channels:
            raise build_unknown_name_error("channel", label, "The model", map(str, self.channels))
        return self.channels[label]

    __iter__ = None  # disables the fallback iteration through __getitem__

    def __repr__(self) -> str:
        entries = [f"{label!r}: {pdf}" for label, pdf in list(self.channels.items())[:4]]
        return f"Simultaneous({{{', '.join(entries)}{', ...' if len(self.channels) > 4 else ''}}})"


def _group_rows(labels: NDArray[Any], max_count: int) -> dict[Any, Any]:
    """Return the rows of each label, of which `max_count` are expected: slices if they are contiguous."""
    if not len(labels):
        return {}
    starts = _find_run_starts(labels)
    if len(starts) <= max_count and len(set(distinct := labels[starts].tolist())) == len(starts):
        return dict(zip(distinct, map(slice, starts, [*starts[1:], None], strict=True), strict=True))
    sort_keys = labels
    if labels.dtype.kind == "f" and np.abs(labels).max() < 2**15:
        integers = labels.astype(np.int16)  # NumPy sorts these in linear time
        sort_keys = integers if (integers == labels).all() else labels
    order = np.argsort(sort_keys, kind="stable")
    starts = _find_run_starts(sort_keys[order])
    return dict(zip(labels[order[starts]].tolist(), np.split(order, starts[1:]), strict=True))


def _find_run_starts(labels: NDArray[Any]) -> NDArray[np.intp]:
    return np.concatenate([[0], np.flatnonzero(labels[1:] != labels[:-1]) + 1])


def _concatenate_channels(events: dict[Any, Dataset], category: str | Category) -> Dataset:
    columns, labels = {}, np.array(list(events))
    for name, dtype in {name: d[name].dtype for d in events.values() for name in d.names}.items():
        null = "" if dtype.kind == "U" else np.nan
        columns[name] = np.concatenate(
            [d[name] if name in d else np.full(len(d), null) for d in events.values()]
        )
    if isinstance(category, Category):
        labels = category.decode_labels(np.array([category.get_code(key) for key in events], dtype=float))
    return Dataset({**columns, get_name(category): np.repeat(labels, list(map(len, events.values())))})
