"""The recurrences that filter and smooth a state-space model, with all outputs of a run."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from fitkit.engine.recurrence import Recurrence
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import where
from fitkit.graph.matrix_nodes import sum_entries
from fitkit.graph.tables import Slot
from fitkit.kalman.symbolic import square_root_filter as algebra
from fitkit.kalman.symbolic.blocks import convert_to_block
from fitkit.kalman.symbolic.canonical_model import Model, get_placeholders
from fitkit.kalman.symbolic.filter_and_smoother import FilterAndSmoother, Outputs, build_state_outputs
from fitkit.kalman.symbolic.linalg import Vector, compute_jacobian, identity, subtract_vectors, wrap_angle
from fitkit.kalman.symbolic.measurement_update import (
    LinearMeasurement,
    apply_measurement,
    build_residual_outputs,
)
from fitkit.kalman.symbolic.square_root_filter import INFINITE, FilterState, Gaussian
from fitkit.kalman.symbolic.trees import create_slots, get_leaves, map_leaves, mask_tree, select_tree


class Variant(NamedTuple):
    """The options of a run that change its generated code.

    `blocks` is the result of `find_blocks`. `has_diffuse_prior` is true if the prior leaves a component
    unknown. `is_dense` selects matrix nodes in place of unrolled scalars. The other fields tell whether the
    inputs "errors", "max chi2" and the linearisation points exist.
    """

    blocks: tuple[int, ...]
    has_diffuse_prior: bool
    is_dense: bool
    has_errors: bool
    has_max_chi2: bool
    has_points: bool


class ModelRecurrences:
    """The recurrences of one stage of a run: with a separate δ (`is_augmented`), or after its collapse.

    The input "has transition" is 0 at a step without a prediction, and a measurement whose chi-square exceeds
    "max chi2" is rejected. "measurement point" and "transition point" are the linearisation points; where
    they are NaN, the filter uses its current estimate.
    """

    def __init__(self, model: Model, variant: Variant, is_augmented: bool) -> None:
        self.model, self.variant, self.is_augmented = model, variant, is_augmented
        self.core = FilterAndSmoother(variant.blocks, is_augmented, variant.is_dense)
        self._is_diffuse = is_augmented and variant.has_diffuse_prior
        state_size, measurement_size = self.core.size, len(model.is_measured_angle)
        counts = zip(("parameters", "constants", "inputs"), model.placeholder_counts[1:], strict=True)
        self._inputs = {kind: get_placeholders(kind, count) for kind, count in counts} | {
            "has transition": create_slots(1),
            "measurements": create_slots(measurement_size),
            "errors": create_slots(measurement_size * variant.has_errors),
            "max chi2": create_slots(variant.has_max_chi2),
            "measurement point": create_slots(state_size * variant.has_points),
            "transition point": create_slots(state_size * variant.has_points),
        }
        self.forward = self._build_forward_recurrence()

    def _build_forward_recurrence(self) -> Recurrence:
        core, previous, is_diffuse = self.core, self.core.previous, self._is_diffuse
        (has_transition,), transition = self._inputs["has transition"], self.model.linear_transition
        point = [ZERO] * core.size
        if not self.model.is_transition_linear:
            point = self._select_linearisation_point(previous, "transition point")
        if not self.model.transition.is_matrix:
            transition = transition.substitute_state(point)
        # The first step of a series has no transition, so it applies the identity.
        value = select_tree(has_transition, self._convert_array(transition.value), point)
        jacobian = select_tree(has_transition, self._convert_array(transition.jacobian), identity(core.size))
        deviation = previous.state._replace(mean=subtract_vectors(previous.state.mean, point))
        state = algebra.apply_affine_map(deviation, jacobian, value)
        noise = transition.factorise_noise(has_transition, self.variant.is_dense)
        state, backward_noise = algebra.add_process_noise(state, noise)
        predicted = previous._replace(state=state)
        measurement = self._linearise_measurement(
            lambda: self._select_linearisation_point(core.drop_backward_map(predicted), "measurement point")
        )
        may_be_noiseless = any(row[j] is ZERO for j, row in enumerate(measurement.noise))
        exact = is_diffuse or may_be_noiseless or self.variant.has_errors
        updated, totals = apply_measurement(predicted, measurement, exact=exact)
        is_rejected = totals.chi2 > self._inputs["max chi2"][0] if self.variant.has_max_chi2 else ZERO
        updated = select_tree(is_rejected, predicted, updated)
        totals = map_leaves(lambda total: where(is_rejected, 0, total), totals)
        get_predicted = functools.cache(lambda: self._compute_marginal_state(predicted))
        get_filtered = functools.cache(lambda: self._compute_marginal_state(updated))
        outputs: Outputs = {
            **self._build_state_outputs("predicted", get_predicted, is_diffuse),
            **self._build_state_outputs("filtered", get_filtered, is_diffuse),
            "rejected": [is_rejected],
            "innovations": lambda: _compute_innovations(get_predicted(), measurement),
            # The Kalman gain is the Jacobian of the filtered state by the measurement.
            "gains": lambda: get_leaves(compute_jacobian(get_filtered().mean, self._inputs["measurements"])),
            "checksum": lambda: [
                sum(map(sum_entries, get_leaves(core.drop_backward_map(updated))), totals.cost)
            ],
            "process noise": lambda: mask_tree(has_transition, get_leaves(transition.noise), 0),
            "measurement noise": lambda: get_leaves(measurement.mask_covariance(measurement.noise)),
        }
        return core.build_forward_recurrence(updated, backward_noise, totals, self._inputs, outputs)

    @functools.lru_cache(maxsize=64)  # noqa: B019  (get_model_recurrences retains the instances anyway)
    def get_backward_recurrence(self, is_diffuse: bool) -> Recurrence:
        """Return the smoother. `is_diffuse` means that δ may be undetermined after the last step."""
        state, is_used = self.core.compute_smoothed_state(exact=is_diffuse), Slot("is used")
        outputs = self._build_state_outputs("smoothed", lambda: state, is_diffuse)
        outputs |= build_residual_outputs(
            state, lambda: self._linearise_measurement(lambda: list(state.mean)), is_used
        )
        return self.core.build_backward_recurrence(
            {**self._inputs, "is used": [is_used]}, outputs, exact=is_diffuse
        )

    @identity_cached_property
    def summary(self) -> Recurrence:
        """The recurrence from a "filter state" to the outputs of its "state"."""
        get_state = functools.partial(algebra.compute_marginal_distribution, self.core.previous)
        outputs = self._build_state_outputs("state", get_state, self._is_diffuse)
        return Recurrence({"filter state": self.core.state_slots}, outputs)

    @identity_cached_property
    def collapsed_stage(self) -> ModelRecurrences:
        return get_model_recurrences(self.model, self.variant, False)

    @identity_cached_property
    def collapse_recurrence(self) -> Recurrence:
        return self.core.build_collapse_recurrence(self.collapsed_stage.core)

    def _select_linearisation_point(self, filter_state: FilterState, input_name: str) -> Vector:
        """Return the linearisation point: the input `input_name` or, where that is NaN, the estimate."""
        point = list(algebra.compute_marginal_distribution(filter_state).mean)
        for i, value in enumerate(self._inputs[input_name]):
            unwrapped = point[i] + wrap_angle(value - point[i]) if self.model.is_state_angle[i] else value
            point[i] = where(value == value, unwrapped, point[i])
        return point

    def _linearise_measurement(self, find_point: Callable[[], Vector]) -> LinearMeasurement:
        """Linearise at `find_point()`, which is expensive and is not called for a linear measurement."""
        equation, values = self.model.linear_measurement, self._inputs["measurements"]
        point = [ZERO] * self.core.size if self.model.is_measurement_linear else find_point()
        if not self.model.measurement.is_matrix:
            equation = equation.substitute_state(point)
        noise, is_angle = equation.compute_total_noise(), self.model.is_measured_angle
        for j, error in enumerate(self._inputs["errors"]):
            noise[j][j] = noise[j][j] + error * error
        residuals, is_present = subtract_vectors(values, equation.value), [y == y for y in values]
        return LinearMeasurement(
            residuals, is_present, self._convert_array(equation.jacobian), point, noise, is_angle
        )

    def _convert_array[T](self, array: T) -> T:
        return convert_to_block(array) if self.variant.is_dense else array

    def _compute_marginal_state(self, filter_state: FilterState) -> Gaussian:
        return algebra.compute_marginal_distribution(
            self.core.drop_backward_map(filter_state), exact=self._is_diffuse
        )

    def _build_state_outputs(self, kind: str, get_state: Callable[[], Gaussian], is_diffuse: bool) -> Outputs:
        def get_wrapped_state() -> Gaussian:
            pairs = zip((state := get_state()).mean, self.model.is_state_angle, strict=True)
            if not any(self.model.is_state_angle):
                return state
            return state._replace(mean=[wrap_angle(x) if is_angle else x for x, is_angle in pairs])

        return build_state_outputs(kind, get_wrapped_state, [INFINITE] * self.core.size if is_diffuse else [])


def _compute_innovations(predicted: Gaussian, measurement: LinearMeasurement) -> Vector:
    """Return the innovations, followed by their flattened covariance."""
    projected = measurement.project_covariance(predicted)
    residuals = measurement.compute_residuals(predicted.mean)
    is_unknown = [row[j] > INFINITE for j, row in enumerate(projected)]
    return [where(is_unknown[j], math.nan, residual) for j, residual in enumerate(residuals)] + [
        where(is_unknown[i] | is_unknown[j], math.inf if i == j else math.nan, x + measurement.noise[i][j])
        for i, row in enumerate(projected)
        for j, x in enumerate(row)
    ]


get_model_recurrences = functools.lru_cache(maxsize=32)(ModelRecurrences)
