"""One process of a datacard, while its modifiers are collected."""

from typing import Any

import attrs
import numpy as np

from fitkit import pdfs
from fitkit.formats.combine.datacard import Column
from fitkit.formats.sources import RootHistogram
from fitkit.graph import Array, Expression

#: Combine's lower bound on the content of a template's bin.
MIN_BIN_CONTENT = 1e-9


@attrs.define(eq=False)
class Process:
    column: Column
    histogram: RootHistogram
    #: The factor that converts the contents of the process's histograms to yields.
    scale: float
    modifiers: list[Any] = attrs.Factory(list)
    #: The normalisation factors.
    factors: list[Expression] = attrs.Factory(list)

    @property
    def yields(self) -> Array:
        return self.scale * self.histogram.counts

    @property
    def errors(self) -> Array:
        return self.scale * self.histogram.errors

    def add_factor(self, factor: Expression) -> None:
        if factor not in set(self.factors):  # two lines for one rateParam may match the same process
            self.factors.append(factor)

    def add_morph(
        self, parameter: Expression, down: Array, up: Array, scale: float, interpolation: str
    ) -> None:
        self.modifiers.append(
            pdfs.TemplateMorph(parameter, self.scale * down, self.scale * up, scale, interpolation)
        )

    def build_sample(self) -> pdfs.Sample:
        is_morphed = any(isinstance(modifier, pdfs.TemplateMorph) for modifier in self.modifiers)
        nominal = self.yields if is_morphed else np.maximum(self.yields, MIN_BIN_CONTENT)
        return pdfs.Sample(
            self.column.process, nominal, [*map(pdfs.NormFactor, self.factors), *self.modifiers]
        )
