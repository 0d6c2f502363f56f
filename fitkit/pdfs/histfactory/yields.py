"""One formula for the yields of any number of channels, in a fixed number of array operations.

A *component* is one sample of one channel, and a *cell* is one bin of a component. Each kind of modifier is
a table with a row per use, whose responses are scattered onto the components or the cells.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.graph import Argument, Array, Expression
from fitkit.graph.arrays import create_rows, scatter_add, stack_scalars
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import exp, floor, maximum, sqrt, where
from fitkit.graph.tables import Axis, Column, sum_over, take
from fitkit.graph.vectorisation import multiply_formulae, stack_formulae
from fitkit.pdfs.histfactory.interpolation import NORM_INTERPOLATIONS, SHIFT_INTERPOLATIONS
from fitkit.pdfs.histfactory.modifier_list import VariationTable
from fitkit.pdfs.histfactory.modifiers import AutoMCStats, HistoSys, NormFactor, NormSys, TemplateMorph
from fitkit.pdfs.histfactory.samples import Sample

#: Combine clips the bins of a morphed template at this yield.
_MORPH_FLOOR = 1e-9
#: Combine ignores the normalisation of a morph if both of its relative changes are smaller.
_MIN_MORPH_NORMALISATION_CHANGE = 1e-3
#: A component with this many elements in its variations has a dense matrix, which needs no index per element.
_MIN_DENSE_SHIFT_COUNT = 16_384

#: The cells, and the values that add to them.
type _Contribution = tuple[Column, Expression]
#: The tables of one interpolation code, each after the index of its component.
type _Variations = list[tuple[int, VariationTable]]


class Yields(NamedTuple):
    """The yields of the cells, ordered by channel, sample and bin, and of the bins, by channel and bin."""

    cells: Expression
    bins: Expression


class _Table:
    """A new axis, with the columns and lookups of its rows."""

    def __init__(self, name: str, row_count: int) -> None:
        self.rows = create_rows(name, row_count)

    def create_column(self, values: Any) -> Column:
        return Column(self.rows.name, self.rows.axis, values)

    def take_rows(self, table: Expression, indices: Any) -> Expression:
        return take(table, self.create_column(indices))


def build_yields(channels: Sequence[Sequence[Sample]]) -> Yields:
    """Build the yields of `channels`, in whose modifiers every formula per bin is on an axis of the bins."""
    return _YieldBuilder(channels).build_yields()


def _index_arguments(variations: _Variations) -> tuple[Expression, Any]:
    """Return the array of the distinct parameters of `variations`, and the index of each use in it."""
    arguments = list(itertools.chain.from_iterable(table.parameters for _, table in variations))
    indices = dict(zip(dict.fromkeys(arguments), itertools.count()))
    return stack_formulae(list(indices)), np.fromiter(map(indices.get, arguments), np.intp, len(arguments))


def _list_components(variations: _Variations) -> Any:
    """Return the component of each use."""
    return np.repeat([k for k, _ in variations], [len(table.parameters) for _, table in variations])


def _concatenate_values(variations: _Variations) -> tuple[Array, Array]:
    """Return the flattened `down` and `up` of all uses."""
    down, up = [table.down for _, table in variations], [table.up for _, table in variations]
    return np.concatenate(down, axis=None, dtype=float), np.concatenate(up, axis=None, dtype=float)


def _get_elements(argument: Any, bin_count: int) -> Sequence[Argument]:
    """Return the scalar of each bin."""
    if not isinstance(argument, Expression):
        return argument  # type: ignore[no-any-return]
    return argument.args[1:] if argument.op == "stack" else [take(argument, k) for k in range(bin_count)]


def _build_dense_shifts(
    weights: Sequence[Expression], rows: Any, variations: _Variations, cells: Any, nominal: Array
) -> _Contribution:
    """Contract the odd and even parts of the templates of one component with the `rows` of `weights`."""
    uses, bins, axis = _Table("modifiers", len(rows)), _Table("bins", len(cells)), Axis("elements")
    elements = uses.create_column(np.arange(len(rows)) * len(cells)) + bins.rows
    down, up = (values.reshape(len(rows), -1) for values in _concatenate_values(variations))
    odd = Column("odd part", axis, np.ravel((up - down) / 2))
    even = Column("even part", axis, np.ravel((up + down) / 2 - nominal))
    indices = uses.create_column(rows)
    terms = take(weights[0], indices) * take(odd, elements) + take(weights[1], indices) * take(even, elements)
    return bins.create_column(cells), sum_over(uses.rows.axis, terms)


class _YieldBuilder:
    def __init__(self, channels: Sequence[Sequence[Sample]]) -> None:
        self._samples = samples = [sample for channel in channels for sample in channel]
        self._bin_counts = np.array([len(sample.nominal) for sample in samples])
        self._first_cells = np.cumsum(self._bin_counts) - self._bin_counts
        self._nominal = np.concatenate([sample.nominal for sample in samples])
        self._components, self._cells = _Table("samples", len(samples)), _Table("cells", len(self._nominal))
        self._cell_components = self._cells.create_column(np.arange(len(samples)).repeat(self._bin_counts))
        offsets = np.cumsum([0, *(len(channel[0].nominal) for channel in channels)])
        self._bins = _Table("bins", offsets[-1])
        self._cell_bins = self._expand_ranges(offsets[:-1].repeat(list(map(len, channels))), self._bin_counts)
        self._factors: list[list[Any]] = [[] for _ in samples]
        self._bin_factors: list[list[Any]] = [[] for _ in samples]
        self._floors = [-math.inf if sample.floor is None else sample.floor for sample in samples]
        self._variations: dict[type, dict[str, _Variations]] = {NormSys: {}, HistoSys: {}}
        self._logarithmic_variations: _Variations = []
        self._pulls: list[tuple[int, AutoMCStats]] = []
        for component, sample in enumerate(samples):
            for table in sample.modifier_list.tables:
                self._collect_table(component, table)
            for modifier in sample.modifier_list.others:
                if isinstance(modifier, AutoMCStats):
                    self._pulls.append((component, modifier))
                elif isinstance(modifier, TemplateMorph):
                    self._collect_morph(component, modifier)
                else:
                    factors = self._factors if isinstance(modifier, NormFactor) else self._bin_factors
                    factors[component].append(modifier.parameter)

    @staticmethod
    def _expand_ranges(starts: Any, counts: Any) -> Any:
        """Return the concatenation of range(start, start + count)."""
        return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(np.sum(counts))

    def _collect_table(self, component: int, table: VariationTable) -> None:
        self._variations[table.kind].setdefault(table.interpolation, []).append((component, table))

    def _collect_morph(self, component: int, morph: TemplateMorph) -> None:
        sample = self._samples[component]
        nominal, templates = sample.nominal, np.array([morph.down, morph.up])
        ratios = templates.sum(axis=1) / nominal.sum()
        if (abs(ratios - 1) >= _MIN_MORPH_NORMALISATION_CHANGE).any():
            down, up = ratios**morph.scale
            self._collect_table(component, VariationTable(NormSys, "lnN", [morph.parameter], [down], [up]))
        radius = min(1.0, *(m.scale for m in sample.modifier_list.others if isinstance(m, TemplateMorph)))
        argument, templates = morph.parameter * (morph.scale / radius), templates / ratios[:, np.newaxis]
        if morph.interpolation == "shape":
            self._floors[component] = max(self._floors[component], _MORPH_FLOOR)
            down, up = nominal + radius * (templates - nominal)
            self._collect_table(component, VariationTable(HistoSys, "code4p", [argument], [down], [up]))
        else:
            is_defined = (templates > 0) & (nominal > 0)
            logarithms = np.log(np.divide(templates, nominal, out=np.ones(templates.shape), where=is_defined))
            down, up = radius * logarithms
            table = VariationTable(HistoSys, "code4p", [argument], [down], [up])
            self._logarithmic_variations.append((component, table))

    def build_yields(self) -> Yields:
        normalisations = (
            multiply_formulae(self._factors, self._components.rows.axis) * self._build_norm_responses()
        )
        cells = (
            self._build_templates() * self._build_bin_factors() * take(normalisations, self._cell_components)
        )
        if self._pulls:
            cells += self._build_pull_shifts(normalisations)
        return Yields(
            cells, scatter_add(self._bins.rows, (self._cells.create_column(self._cell_bins), cells))
        )

    def _build_norm_responses(self) -> Expression:
        logarithms, signs = [], []
        for code, variations in self._variations[NormSys].items():
            components = _list_components(variations)
            table = _Table(f"{code} factors", len(components))
            alpha = table.take_rows(*_index_arguments(variations))
            down, up = _concatenate_values(variations)
            logarithm, is_negative = NORM_INTERPOLATIONS[code](alpha, down, up)
            rows = table.create_column(components)
            logarithms.append((rows, logarithm))
            signs += [] if is_negative is ZERO else [(rows, is_negative)]
        response = exp(scatter_add(self._components.rows, *logarithms)) if logarithms else ONE
        if not signs:
            return response
        half_count = 0.5 * scatter_add(self._components.rows, *signs)
        return where(floor(half_count) == half_count, 1, -1, smooth=True) * response

    def _get_cells(self, components: Any) -> Any:
        return self._expand_ranges(self._first_cells[components], self._bin_counts[components])

    def _build_shifts(self, code: str, variations: _Variations, nominal: Array) -> list[_Contribution]:
        """Return the shifts of the cells: one contribution per large component, and one for all others."""
        sizes = np.bincount(_list_components(variations), minlength=len(self._samples)) * self._bin_counts
        is_large = (sizes >= _MIN_DENSE_SHIFT_COUNT).tolist()
        large, small = ([pair for pair in variations if is_large[pair[0]] == flag] for flag in (True, False))
        shifts = [self._build_sparse_shifts(code, small, nominal)] if small else []
        if large:
            (alpha, indices), components = _index_arguments(large), _list_components(large)
            weights = alpha, SHIFT_INTERPOLATIONS[code](alpha)
            for component, group in itertools.groupby(large, key=lambda pair: pair[0]):
                rows, cells = indices[components == component], self._get_cells([component])
                shifts.append(_build_dense_shifts(weights, rows, list(group), cells, nominal[cells]))
        return shifts

    def _build_sparse_shifts(self, code: str, variations: _Variations, nominal: Array) -> _Contribution:
        """Return the cell and the shift of each element of the templates that differs from `nominal`."""
        (alpha, indices), components = _index_arguments(variations), _list_components(variations)
        cells, (down, up) = self._get_cells(components), _concatenate_values(variations)
        down -= nominal[cells]
        up -= nominal[cells]
        entries = np.flatnonzero((down != 0) | (up != 0))
        axis = Axis(f"{code} shifts")
        down, up = down[entries], up[entries]
        rows = Column("modifier", axis, np.repeat(indices, self._bin_counts[components])[entries])
        odd, even = Column("odd part", axis, (up - down) / 2), Column("even part", axis, (up + down) / 2)
        shifts = take(alpha, rows) * odd + take(SHIFT_INTERPOLATIONS[code](alpha), rows) * even
        return Column("cell", axis, cells[entries]), shifts

    def _build_templates(self) -> Expression:
        cells, components = self._cells, self._cell_components
        templates: Expression = cells.create_column(self._nominal)
        if shifts := [
            s for pair in self._variations[HistoSys].items() for s in self._build_shifts(*pair, self._nominal)
        ]:
            templates += scatter_add(cells.rows, *shifts)
        if max(self._floors) > -math.inf:
            templates = maximum(templates, cells.create_column(np.repeat(self._floors, self._bin_counts)))
        if not self._logarithmic_variations:
            return templates
        logarithms = self._build_shifts("code4p", self._logarithmic_variations, 0 * self._nominal)
        morphed = templates * exp(scatter_add(cells.rows, *logarithms))
        before, after = (scatter_add(self._components.rows, (components, t)) for t in (templates, morphed))
        return morphed * take(where(after == 0, 1, before / after), components)

    def _build_bin_factors(self) -> Expression:
        """Build the product of the factors of each cell, with one lookup per position in `_bin_factors`."""
        first_rows: dict[int, int] = {}
        scalars: list[Argument] = [ONE]
        formulae: list[tuple[Column, Expression]] = []
        indices = []
        for arguments in itertools.zip_longest(*self._bin_factors):
            for argument, count in zip(arguments, self._bin_counts.tolist(), strict=True):
                if argument is not None and id(argument) not in first_rows:
                    first_rows[id(argument)] = len(scalars)
                    if isinstance(argument, Expression) and argument.op != "stack":
                        (axis,) = argument.axes
                        formulae.append((Column("row", axis, len(scalars) + np.arange(count)), argument))
                        scalars += [ZERO] * count
                    else:
                        scalars += _get_elements(argument, count)
            starts = np.array([first_rows.get(id(argument), 0) for argument in arguments])
            indices.append(
                self._expand_ranges(starts, self._bin_counts) * (starts > 0).repeat(self._bin_counts)
            )
        rows = create_rows("factors", len(scalars))
        factors = stack_formulae(scalars, rows.axis)
        if formulae:
            factors += scatter_add(rows, *formulae)
        return math.prod((self._cells.take_rows(factors, column) for column in indices), start=ONE)

    def _build_pull_shifts(self, normalisations: Expression) -> Expression:
        components, modifiers = [k for k, _ in self._pulls], [modifier for _, modifier in self._pulls]
        cells, counts = self._get_cells(components), self._bin_counts[components]
        pulls = (pull for m in modifiers for pull in _get_elements(m.parameter, len(m.errors)))
        groups: dict[tuple[Any, int], int] = {}
        indices = [
            groups.setdefault(key, len(groups)) for key in zip(pulls, self._cell_bins[cells], strict=True)
        ]
        table, group_pulls = _Table("errors", len(cells)), stack_scalars([pull for pull, _ in groups])
        errors = table.create_column(np.concatenate([modifier.errors for modifier in modifiers]))
        variances = (table.take_rows(normalisations, np.repeat(components, counts)) * errors) ** 2
        rows = table.create_column(indices)
        totals = scatter_add(group_pulls.args[0], (rows, variances))
        scales = where(totals > 0, group_pulls / sqrt(totals), 0, smooth=True)
        return scatter_add(self._cells.rows, (table.create_column(cells), variances * take(scales, rows)))
