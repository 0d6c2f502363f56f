"""The yields of the samples of HistFactory channels with their errors, before or after a fit."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.errors import FitError, InputError, build_unknown_name_error, import_extra
from fitkit.estimates import Estimate, Measurement
from fitkit.estimates.formatting import format_html_table, format_rounded, format_text_table
from fitkit.estimates.latex import escape_latex, format_latex_label, format_latex_number, format_tabular
from fitkit.fitting import FitResult
from fitkit.graph.blinding import BlindValue
from fitkit.pdfs import Channel
from fitkit.studies.nuisance_parameters import compute_prefit_estimate, fix_errorless_parameters

#: A text or LaTeX table with more columns is split into several tables.
_MAX_COLUMNS = 5


@attrs.frozen(repr=False)
class YieldTable:
    """Yields with errors. A column is a channel's label, or (label, bin index) in a table per bin.

    Attributes
    ----------
    samples : mapping
        By column, a mapping from the name of each sample or group to its `Measurement`.
    total : mapping
        By column, the sum of all samples. Its error includes their correlations.
    observed : mapping
        By column, the count in the data.
    caption : str
        "Pre-fit yields" or "Post-fit yields".
    group_labels : tuple of str
        The rows that are groups. In LaTeX, their labels may hold formulae.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.build_histfactory({"SR": [fk.Sample("top", [20, 30], [fk.NormFactor("mu")])]})
    >>> table = fk.compute_yield_table(fk.fit(model, {"SR": fk.Histogram([45, 55], [0, 1, 2])}))
    >>> round(table.samples["SR"]["top"].value), round(table.total["SR"].error), table.observed["SR"]
    (100, 10, 100.0)
    """

    samples: Mapping[Hashable, Mapping[str, Measurement]]
    total: Mapping[Hashable, Measurement]
    observed: Mapping[Hashable, float]
    caption: str
    group_labels: tuple[str, ...] = ()

    def to_pandas(self) -> Any:
        """Convert to a pandas data frame, at full precision.

        Returns
        -------
        pandas.DataFrame
            The columns "value" and "error", indexed by "channel" and "sample". Each channel ends with the
            rows "Total" and "Data", which has no error.

        Examples
        --------
        >>> import fitkit as fk
        >>> model = fk.build_histfactory({"SR": [fk.Sample("top", [50], [fk.NormFactor("mu")])]})
        >>> table = fk.compute_yield_table(fk.BinnedNLL(model, {"SR": fk.Histogram([45], [0, 1])}))
        >>> table.to_pandas().loc["SR", "value"].to_dict()
        {'top': 50.0, 'Total': 50.0, 'Data': 45.0}
        """
        rows = [
            (column, name, entry.value, entry.error)
            for column, samples in self.samples.items()
            for name, entry in [
                *samples.items(),
                ("Total", self.total[column]),
                ("Data", Measurement(self.observed[column], math.nan)),
            ]
        ]
        frame = import_extra("pandas", "to_pandas").DataFrame(
            rows, None, ["channel", "sample", "value", "error"]
        )
        return frame.set_index(["channel", "sample"])

    def to_latex(self) -> str:
        r"""Format LaTeX tables of at most five channels each. Names are escaped.

        Returns
        -------
        str
            One or more `tabular` environments, separated by empty lines.

        Examples
        --------
        >>> import fitkit as fk
        >>> model = fk.build_histfactory({"SR": [fk.Sample("t_t", [50], [fk.Lumi("lumi", 0.1)])]})
        >>> table = fk.compute_yield_table(fk.BinnedNLL(model, {"SR": fk.Histogram([45], [0, 1])}))
        >>> print(table.to_latex().splitlines()[4])
        t\_t & $50.0 \pm 5.0$ \\
        """

        def format_row(name: str, *cells: Sequence[str]) -> list[str]:
            label = format_latex_label(name) if name in self.group_labels else escape_latex(name)
            return [label, *(format_latex_number(*cell) if cell else "--" for cell in cells)]

        tables = []
        for columns in itertools.batched(self.total, _MAX_COLUMNS, strict=False):
            header = [escape_latex(text) for text in _format_header(columns)]
            rows = [format_row(*row) for row in self._build_rows(columns)]
            tables.append(format_tabular("l" + "r" * len(columns), [header], rows[:-2], rows[-2:]))
        return "\n\n".join(tables)

    def _build_rows(self, columns: Sequence[Hashable]) -> list[list[Any]]:
        """Return each row's name and cells. A cell is the rounded value and error, or empty."""
        names = dict.fromkeys(name for column in columns for name in self.samples[column])
        return [
            *([name, *(_round_yield(self.samples[c].get(name)) for c in columns)] for name in names),
            ["Total", *(_round_yield(self.total[column]) for column in columns)],
            ["Data", *([f"{self.observed[column]:.10g}"] for column in columns)],
        ]

    def _format_table(self, columns: Sequence[Hashable]) -> tuple[list[str], list[list[str]]]:
        rows = [[name, *(" ± ".join(c) or "-" for c in cells)] for name, *cells in self._build_rows(columns)]
        return _format_header(columns), rows

    def __repr__(self) -> str:
        batches = itertools.batched(self.total, _MAX_COLUMNS, strict=False)
        return f"{self.caption}\n" + "\n\n".join(format_text_table(*self._format_table(b)) for b in batches)

    def _repr_html_(self) -> str:
        return format_html_table(*self._format_table(list(self.total)), [self.caption])


def _format_header(columns: Sequence[Hashable]) -> list[str]:
    return ["Sample", *(" ".join(map(str, c)) if isinstance(c, tuple) else str(c) for c in columns)]


def _round_yield(entry: Measurement | None) -> list[str]:
    if entry is None:
        return []
    if max(abs(entry.value), entry.error) < 5e-4:  # such as a signal whose strength is on its limit
        return ["0.000"]
    return format_rounded(entry.value, entry.error) if entry.error else [f"{entry.value:.6g}"]


def compute_yield_table(
    source: FitResult | CostFunction,
    *,
    at: Estimate | None = None,
    groups: Mapping[str, str | Sequence[str]] = frozendict(),
    per_bin: bool = False,
) -> YieldTable:
    """Compute the yield of each sample in each HistFactory channel, with the error √(Jᵀ C J).

    J is the derivative of the yield by the parameters, and C their covariance. Only fitted bins count. A
    parameter that has no error because it is on a limit counts as fixed.

    Parameters
    ----------
    source : FitResult or cost
        A result gives post-fit yields. A cost, such as `workspace.cost`, gives pre-fit yields: at the
        current values, with C from the constraints alone, so that an unconstrained factor adds no error.
    at : Estimate, optional
        Other values and their covariance, such as a fit of the control regions or an unblinded result.
    groups : mapping of str to list of str, optional
        The names of the samples to sum into one row, by the label of that row.
    per_bin : bool, default False
        Whether each bin has a column, instead of each channel.

    Returns
    -------
    YieldTable
        The yields, their totals and the observed counts.

    Examples
    --------
    >>> import fitkit as fk
    >>> signal = fk.Sample("signal", [10], [fk.NormFactor("mu")])
    >>> model = fk.build_histfactory({"SR": [signal, fk.Sample("top", [50], [fk.Lumi("lumi", 0.1)])]})
    >>> fk.compute_yield_table(fk.fit(model, {"SR": fk.Histogram([70], [0, 1])}))
    Post-fit yields
    Sample          SR
    ------------------
    signal  20.0 ± 9.7
    top     50.0 ± 5.0
    Total   70.0 ± 8.4
    Data            70
    """
    if not isinstance(source, FitResult | CostFunction) or not isinstance(at, Estimate | None):
        raise InputError(
            "compute_yield_table takes a result or a cost, such as workspace.cost, and a result or an "
            f"Estimate as at=, but got {source!r:.60} and at={at!r:.60}."
        )
    cost = source.cost if isinstance(source, FitResult) else source
    terms = [t for t in cost.terms if isinstance(t, BinnedCost) and isinstance(t.model, Channel)]
    if not terms:
        raise InputError(
            f"{cost!r:.80} has no binned fit of a Channel with samples. For the yields of another model, use "
            "result.propagate."
        )
    channels: list[Any] = [term.model for term in terms]
    labels = _invert_groups(groups, {sample.name for channel in channels for sample in channel.samples})
    at = source if at is None and isinstance(source, FitResult) else at
    estimate = compute_prefit_estimate(cost) if at is None else fix_errorless_parameters(at)
    _validate_estimate(estimate, channels)
    keys = [index if term.channel is None else term.channel for index, term in enumerate(terms)]
    if len(set(keys)) < len(keys):
        raise InputError(f"The channels {keys!r:.200} have equal labels. Tabulate each cost with at=result.")
    samples, total, observed = {}, {}, {}
    for key, term, channel in zip(keys, terms, channels, strict=True):
        values, factors = estimate.linearise_formulae([channel.yields.cells])
        # The last axis holds a yield, and then its row of the covariance factor.
        cells = np.column_stack([values[0], factors[0]]).reshape(
            len(channel.samples), len(term.selection), -1
        )
        names = np.array([labels.get(sample.name, sample.name) for sample in channel.samples])
        bins = np.flatnonzero(term.selection).tolist()
        for column, indices in [((key, k), [k]) for k in bins] if per_bin else [(key, bins)]:
            sums = cells[:, indices].sum(axis=1)
            samples[column] = {name: _sum_rows(sums[names == name]) for name in dict.fromkeys(names.tolist())}
            total[column], observed[column] = _sum_rows(sums), float(term.data.counts[indices].sum())
    return YieldTable(
        samples, total, observed, f"{'Pre' if at is None else 'Post'}-fit yields", tuple(groups)
    )


def _sum_rows(rows: Any) -> Measurement:
    total = rows.sum(axis=0)
    return Measurement(float(total[0]), float(np.linalg.norm(total[1:])))


def _invert_groups(groups: Any, sample_names: set[str]) -> dict[str, str]:
    """Map the name of each sample in `groups` to the label of its group."""
    if not isinstance(groups, Mapping) or not all(isinstance(label, str) for label in groups):
        raise InputError(f'Write groups={{"Top": ["ttbar", "single_top"]}}, not {groups!r:.60}.')
    labels: dict[str, str] = {}
    for label, names in groups.items():
        for name in names if isinstance(names, list | tuple | set) else [names]:
            if not isinstance(name, str) or name not in sample_names:
                raise build_unknown_name_error("sample", name, "The model", sorted(sample_names))
            if labels.setdefault(name, label) != label:
                raise InputError(f"The sample {name!r} is in {labels[name]!r} and in {label!r}. Remove one.")
    for label in sample_names.intersection(groups).difference(labels):
        raise InputError(f"The group {label!r} has the name of a sample outside it. Rename the group.")
    return labels


def _validate_estimate(estimate: Estimate, channels: Iterable[Channel]) -> None:
    if not estimate.valid:
        raise FitError("compute_yield_table requires a valid fit. See result.message, and refit.")
    for parameter in (parameter for channel in channels for parameter in channel.yield_parameters):
        if isinstance(parameter, BlindValue) and parameter.name not in estimate.blind_values:
            raise InputError(
                f"The yields would reveal the blind parameter {parameter.name!r}. Pass "
                "at=result.unblind(phrase)."
            )
