"""Execution of the forward and backward passes on arrays of measurements."""

import functools
from typing import NamedTuple

import numpy as np

from fitkit.engine.recurrence import Batch, Recurrence
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays, allocate_outputs, allocate_tapes, reverse_steps, select_steps
from fitkit.kalman.prior import PRIOR_WEIGHT
from fitkit.kalman.symbolic.filter_and_smoother import build_initialisation
from fitkit.kalman.symbolic.jets import build_derivative_recurrence
from fitkit.kalman.symbolic.model_recurrences import ModelRecurrences
from fitkit.kalman.symbolic.square_root_filter import INFINITE

#: The maximum step count of a series that is never collapsed, since building the second stage costs more.
_MAX_SHORT_SERIES_STEPS = 16
#: After _MAX_COLLAPSE_DELAY steps, a δ whose weight is still PRIOR_WEIGHT no longer delays the collapse.
_MAX_COLLAPSE_DELAY = 256


@functools.lru_cache(maxsize=32)
def _differentiate_recurrence(recurrence: Recurrence) -> Recurrence:
    return build_derivative_recurrence(
        recurrence, [x for x in ("filter state", "parameters") if x in recurrence.inputs]
    )


class _Segment(NamedTuple):
    """A range of steps that one call filtered, with the tapes for the smoother."""

    stage: ModelRecurrences
    start: int
    stop: int
    tapes: Arrays


class RunningFilter:
    """The filter state of `series_count` series, with the passes that advance and smooth it.

    The first stage is augmented with δ. At checkpoints after 2, 4, 8, ... steps the filter tests whether δ is
    determined, and at the following checkpoint it collapses to the second stage, whose steps are cheaper.

    With `differentiate`, each entry of `state` and each parameter is a jet (x, ∂x/∂a, ∂x/∂b, ∂²x/∂a∂b).
    """

    def __init__(
        self,
        batch: Batch,
        stage: ModelRecurrences,
        prior: Array,
        series_count: int,
        differentiate: bool = False,
    ) -> None:
        self.batch, self.stage, self.series_count = batch, stage, series_count
        self._jet_size, self._step_count, self._checkpoint = 4 if differentiate else 1, 0, 2
        #: Whether δ was determined at the last checkpoint.
        self._is_determined = False
        self._segments: list[_Segment] = []
        initialisation = build_initialisation(
            stage.variant.blocks, stage.is_augmented, stage.variant.is_dense
        )
        (self.state,) = self._evaluate_outputs(
            self._add_derivatives(initialisation), {"prior": prior}, "filter state"
        )
        self._state_before_collapse = self._latent = self.state

    @property
    def totals(self) -> Array:
        """The accumulated chi-square, degrees of freedom and -2 ln L."""
        return self.state[:, : 3 * self._jet_size]

    def compute_summary(self, *names: str) -> list[Array]:
        """Evaluate the outputs `names` of `stage.summary` at the current state."""
        return self._evaluate_outputs(self.stage.summary, {"filter state": self.state}, *names)

    def run_forward_pass(
        self, steps: int, inputs: Arrays, outputs: Arrays, *, record_tapes: bool = False
    ) -> None:
        """Filter `steps` steps and fill `outputs`. `run_backward_pass` requires `record_tapes`."""
        start, tape_names = 0, ("backward maps", "backward noise") if record_tapes else ()
        if self._step_count == 0 and 1 < steps <= _MAX_SHORT_SERIES_STEPS:
            self._checkpoint = steps
        while start < steps:
            stop = start + self.prepare_steps(steps - start)
            state, forward = np.empty_like(self.state), self.stage.forward
            tapes = allocate_tapes(self.batch, forward, tape_names, self.series_count, stop - start)
            reads = select_steps(inputs, start, stop) | {"filter state": self.state}
            writes = select_steps(outputs, start, stop) | tapes | {"filter state": state}
            if record_tapes:
                self._latent = writes["latent"] = np.empty((len(state), forward.count_columns("latent")))
            self.batch.run_recurrence(
                self._add_derivatives(forward), self.series_count, stop - start, reads, writes
            )
            if record_tapes:
                self._segments.append(_Segment(self.stage, start, stop, tapes))
            self.record_steps(state, stop - start)
            start = stop

    def prepare_steps(self, max_count: int) -> int:
        """Select `stage` for the next steps, and return for how many of `max_count` steps it applies."""
        if self.stage.is_augmented and self._step_count == self._checkpoint:
            self._collapse_state_if_determined()
        return min(max_count, self._checkpoint - self._step_count) if self.stage.is_augmented else max_count

    def record_steps(self, state: Array, count: int) -> None:
        """Adopt the `state` that `stage.forward` reached in `count` steps."""
        self.state, self._step_count = state, self._step_count + count

    def run_backward_pass(self, inputs: Arrays, outputs: Arrays) -> None:
        """Smooth the recorded steps and fill `outputs`."""
        latent, later_stage = self._latent, self.stage
        is_diffuse = later_stage.is_augmented and not (self._get_weights() > 1 / INFINITE).all()
        for stage, start, stop, tapes in reversed(self._segments):
            if stage is not later_stage:
                reads = {"filter state": self._state_before_collapse, "latent": latent}
                (latent,) = self._evaluate_outputs(stage.collapse_recurrence, reads, "latent")
            reads = reverse_steps(select_steps(inputs, start, stop) | tapes | {"latent": latent})
            writes = reverse_steps(select_steps(outputs, start, stop))
            # The first of several segments also writes "latent", so that all segments share one kernel.
            if len(self._segments) > 1:
                latent = writes["latent"] = np.empty_like(latent)
            self.batch.run_recurrence(
                stage.get_backward_recurrence(is_diffuse), self.series_count, stop - start, reads, writes
            )
            later_stage = stage

    def _get_weights(self) -> Array:
        """Return the weight (inverse variance) of each component of δ."""
        return self.state[:, -self._jet_size * self.stage.core.size :: self._jet_size]

    def _collapse_state_if_determined(self) -> None:
        weights = self._get_weights()
        if self._is_determined:
            collapse, self._state_before_collapse = (
                self._add_derivatives(self.stage.collapse_recurrence),
                self.state,
            )
            (self.state,) = self._evaluate_outputs(collapse, {"filter state": self.state}, "filter state")
            self.stage = self.stage.collapsed_stage
            return
        is_measured = self._step_count >= _MAX_COLLAPSE_DELAY or (weights != PRIOR_WEIGHT).all()
        self._is_determined = bool(is_measured and (weights > 1 / INFINITE).all())
        self._checkpoint *= 2

    def _add_derivatives(self, recurrence: Recurrence) -> Recurrence:
        return _differentiate_recurrence(recurrence) if self._jet_size > 1 else recurrence

    def _evaluate_outputs(self, recurrence: Recurrence, inputs: Arrays, *names: str) -> list[Array]:
        outputs = allocate_outputs(recurrence, names, self.series_count)
        self.batch.run_recurrence(recurrence, self.series_count, 0, inputs, outputs)
        return list(outputs.values())
