"""RooFit's convention for binned data, which workspaces from HS3 files keep."""

import math
from functools import cached_property
from typing import Any, Self

from fitkit.costs.bin_statistics import TOTAL
from fitkit.costs.binned.formulae import SCALE, Windows, get_expectation
from fitkit.costs.binned.integrals import get_axis_columns
from fitkit.costs.binned.likelihood import BinnedNLL
from fitkit.errors import InputError
from fitkit.graph import Expression
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import EVENTS, sum_over
from fitkit.pdfs import PDF


def build_centre_expectation(model: PDF, windows: Windows) -> Expression:
    """Build ν = N · pdf(centre) · volume for each bin."""
    axes = {x: get_axis_columns(k) for k, x in enumerate(model.observables)}
    intensity = model.intensity if model.extended else TOTAL * model.density
    centres: dict[Expression, Expression] = {x: (axis.low + axis.high) / 2 for x, axis in axes.items()}
    return substitute_nodes(intensity, centres) * math.prod(axis.high - axis.low for axis in axes.values())


class BinCentreNLL(BinnedNLL):
    """The likelihood of events at the bin centres, 2 (N - Σ k + Σ k ln(k / ν)), with ν = N · pdf · volume.

    N is the total yield, or Σ k for a model without yields. It differs from Σ ν, so this is not a deviance.
    """

    build_expectation = staticmethod(build_centre_expectation)

    def __init__(self, model: PDF, data: Any, *, ranges: Any = None) -> None:
        super().__init__(model, data, ranges=ranges)
        if self.windows is not None or self.templates.uncertain_templates or model.discrete_observables:
            raise InputError(
                "A fit at the bin centres needs bins that cover the range, continuous observables and exact "
                f"templates, but the model is {model!s:.100}. Use bin_centres=False."
            )

    @cached_property
    def formula(self) -> Expression:
        expectation = get_expectation(self.model, None, build_centre_expectation)
        total = TOTAL if self.model.expected is None else self.model.expected
        return super().formula + 2 * SCALE * (total - sum_over(EVENTS, expectation))

    def thinned(self, stride: int) -> Self:
        return self
