"""Channels whose yields one formula computes together."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from fitkit.engine.arrow_evaluator import ArrayEvaluator
from fitkit.graph import Array, Parameter
from fitkit.graph.parameter import deduplicate_parameters
from fitkit.pdfs.histfactory.samples import Sample
from fitkit.pdfs.histfactory.yields import build_yields


class GroupMember(Protocol):
    @property
    def binned_samples(self) -> Sequence[Sample]: ...
    @property
    def yield_parameters(self) -> tuple[Parameter, ...]: ...


class ChannelGroup:
    """The yields of `channels`. Requests for single channels at one point share one evaluation."""

    def __init__(self, channels: Sequence[GroupMember]) -> None:
        self.channels = tuple(channels)
        self.yields = build_yields([channel.binned_samples for channel in channels])
        self.parameters = deduplicate_parameters({p: None for c in channels for p in c.yield_parameters})
        shapes = np.array([(len(c.binned_samples), len(c.binned_samples[0].nominal)) for c in channels])
        #: The index of the first bin of each channel in `yields.bins`.
        self.first_bins = dict(zip(channels, np.cumsum([0, *shapes[:, 1]]).tolist(), strict=False))
        cell_offsets = np.cumsum([0, *shapes.prod(axis=1)]).tolist()
        self._cells = dict(
            zip(channels, map(slice, cell_offsets[:-1], cell_offsets[1:], strict=True), strict=True)
        )
        self._latest_point = np.array([parameter.value for parameter in self.parameters])
        self._latest_evaluation: tuple[Array, Array] | None = None

    @cached_property
    def _evaluator(self) -> ArrayEvaluator:
        return ArrayEvaluator([self.yields.cells], self.parameters)

    @cached_property
    def _parameter_indices(self) -> dict[GroupMember, list[int]]:
        indices = {parameter: index for index, parameter in enumerate(self.parameters)}
        return {channel: [indices[p] for p in channel.yield_parameters] for channel in self.channels}

    def record_point(self, values: Array) -> None:
        """Note the `values` of `parameters` at which the next requests are likely to be."""
        self._latest_point = values

    def compute_yields(self, channel: GroupMember, values: Array) -> Array:
        """Return the yields of `channel` by sample and bin, at `values` of its `yield_parameters`."""
        indices, evaluation = self._parameter_indices[channel], self._latest_evaluation
        if evaluation is None or not np.array_equal(evaluation[0][indices], values):
            point = self._latest_point.copy()
            point[indices] = values
            self._latest_point = point
            self._latest_evaluation = evaluation = point, self._evaluator(point)[0]
        return evaluation[1][self._cells[channel]].reshape(len(channel.binned_samples), -1).copy()
