"""A system bound to validated data, and one filter and smoother pass over them."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.data import Dataset
from fitkit.engine.floats import convert_to_floats
from fitkit.engine.recurrence import Batch
from fitkit.errors import DomainError, InputError, build_unknown_name_error
from fitkit.estimates.validation import reject_datetime_values
from fitkit.graph import Array, At, Observable
from fitkit.graph.parameter import get_name, resolve_values
from fitkit.kalman.argument_parsing import PerStep, validate_noise_covariance, validate_sigma_range
from fitkit.kalman.batch_arrays import Arrays, allocate_outputs, select_series
from fitkit.kalman.equations import StateEquations
from fitkit.kalman.prior import Prior, parse_prior
from fitkit.kalman.running_filter import RunningFilter
from fitkit.kalman.symbolic.canonical_model import find_blocks
from fitkit.kalman.symbolic.model_recurrences import ModelRecurrences, Variant, get_model_recurrences

SMOOTHER_OUTPUT_PREFIXES = ("smoothed", "residuals", "unbiased")
#: The number of consecutive missing measurements that the filter tolerates without loss of precision.
_MAX_GAP_STEPS = 1e6
#: The total step count of the series in one chunk, at which the tapes of a small state fit in the CPU cache.
_STEPS_PER_CHUNK = 6_144
#: A state is unrolled to scalars if its code is small, or if there are enough steps. The size of the code is
#: the sum of the cubed sizes of the blocks of coupled components, and derivatives multiply it.
_MAX_UNROLLED_SIZE, _MAX_SMALL_CODE_SIZE, _STEPS_PER_CODE_SIZE, _DERIVATIVE_CODE_RATIO = 32, 128, 300, 6


@attrs.frozen(eq=False)
class MeasuredSeries:
    """One or more series of measurements, with their system and prior.

    `arrays` are the inputs of the recurrences. They are copies, so that a pass can be repeated for further
    outputs. If `is_single`, the measurements had no series axis, and the results have none. If
    `is_differentiated`, the series belongs to a likelihood.
    """

    system: StateEquations
    prior: Prior
    arrays: Arrays
    is_single: bool
    is_differentiated: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of series and steps."""
        return self.arrays["measurements"].shape[:2]

    @property
    def stage(self) -> ModelRecurrences:
        return get_initial_stage(self.system, self.prior, self.arrays, self.is_differentiated)

    def replace_arrays(self, arrays: Arrays) -> MeasuredSeries:
        """Return a copy with `arrays` added or replaced."""
        return attrs.evolve(self, arrays=self.arrays | arrays)

    def compute_outputs(self, *names: str) -> Arrays:
        """Compute the per-step outputs `names` and the "totals" of each series. Raise if not finite."""
        results = self._run_pass(names)
        if not (is_finite := np.isfinite(results["totals"])).all():
            raise self._diagnose_series(int(is_finite.all(axis=1).argmin()))
        return results

    def _run_pass(self, names: Sequence[str]) -> Arrays:
        (series_count, steps), stage, prior = self.shape, self.stage, {"prior": self.prior.pack_array()}
        smoother_names = [name for name in names if name.startswith(SMOOTHER_OUTPUT_PREFIXES)]
        forward = allocate_outputs(stage.forward, (x for x in names if x not in smoother_names), *self.shape)
        backward = (
            allocate_outputs(stage.get_backward_recurrence(False), smoother_names, *self.shape)
            if smoother_names
            else {}
        )
        batch = Batch(
            series_count, steps, has_matrices=stage.variant.is_dense, steps_per_chunk=_STEPS_PER_CHUNK
        )
        inputs, totals = dict(self.arrays), np.empty((series_count, 3))
        if "is used" in inputs:
            inputs["measurements"] = np.where(inputs["is used"], inputs["measurements"], np.nan)

        def process_chunk(rows: slice) -> None:
            run = RunningFilter(batch, stage, select_series(prior, rows)["prior"], rows.stop - rows.start)
            reads, writes = select_series(inputs, rows), select_series(forward, rows)
            run.run_forward_pass(steps, reads, writes, record_tapes=bool(backward))
            totals[rows] = run.totals
            if not (is_finite := np.isfinite(run.state)).all():
                totals[rows][~is_finite.all(axis=1)] = np.nan
            if backward:
                reads = {"is used": np.ones((1, 1)), **select_series(self.arrays, rows)}
                run.run_backward_pass(reads, select_series(backward, rows))

        batch.run_chunked_task(process_chunk)
        return forward | backward | {"totals": totals}

    def _diagnose_series(self, index: int) -> InputError:
        """Build the error for the first step at which the series `index` is not finite."""
        prior = Prior(**select_series(self.prior._asdict(), [index]))
        series = attrs.evolve(self, prior=prior, arrays=select_series(self.arrays, [index]))
        outputs = series._run_pass(["checksum", "process noise", "measurement noise"])
        step = int(np.argmin(np.isfinite(outputs["checksum"][0, :, 0])))
        location = f"step {step}" + ("" if self.is_single else f" of series {index}")
        return diagnose_step(self.system, series.arrays | outputs, step, location)


def diagnose_step(system: StateEquations, arrays: Arrays, step: int, location: str) -> InputError:
    """Build the error for a non-finite state, from the "inputs" and the noise outputs of one series."""
    for node, value in zip(system.inputs, arrays["inputs"][0, step], strict=True):
        if not np.isfinite(value):
            return InputError(
                f"The input {node.name!r} is {value} at {location} (0-based). It must be finite."
            )
    for kind, size in ("process", len(system.state)), ("measurement", system.measurement_size):
        try:
            validate_noise_covariance(
                arrays[f"{kind} noise"][0, step].reshape(size, size), f"At {location}, {kind}_noise"
            )
        except InputError as error:
            return DomainError(str(error))
    return DomainError(
        f"The state is not finite at {location} (0-based): transition, measurement or one of their Jacobians "
        f"is not finite there. Without a prior, the first linearisation is at the values of "
        f"{list(system.names)}. Give these parameters approximate values, or pass prior=. A prior is also "
        "needed if the transition has shrunk an unknown start by 1e54 or more before its first measurement."
    )


def get_initial_stage(
    system: StateEquations, prior: Prior, arrays: Arrays, is_differentiated: bool = False
) -> ModelRecurrences:
    """Select the recurrences for the first step.

    A prior that is narrower than the process noise of _MAX_GAP_STEPS steps needs no augmented stage, since
    the filter may meet such variances at any step.
    """
    blocks = find_blocks(system.model) if prior.is_diagonal else (0,) * len(system.state)
    options = (name in arrays for name in ("errors", "max chi2", "measurement point"))
    is_augmented = is_diffuse = prior.is_diffuse
    if not is_diffuse:
        max_variances = _MAX_GAP_STEPS * system.compute_process_variances(arrays["parameters"][0])
        is_augmented = not (np.vecdot(prior.factor, prior.factor) < max_variances).all()
    step_count = math.prod(arrays["measurements"].shape[:2])
    is_dense = _needs_matrix_nodes(blocks, step_count, is_differentiated)
    return get_model_recurrences(system.model, Variant(blocks, is_diffuse, is_dense, *options), is_augmented)


def _needs_matrix_nodes(blocks: Sequence[int], step_count: int, is_differentiated: bool) -> bool:
    """Return whether unrolling, whose code runs faster but grows with the cube of a block, would not pay."""
    block_sizes = collections.Counter(blocks).values()
    if len(blocks) > _MAX_UNROLLED_SIZE or max(block_sizes) > _MAX_UNROLLED_SIZE // 2:
        return True
    code_size = sum(size**3 for size in block_sizes) * (_DERIVATIVE_CODE_RATIO if is_differentiated else 1)
    return code_size > _MAX_SMALL_CODE_SIZE and step_count < _STEPS_PER_CODE_SIZE * code_size


def bind_series(
    system: StateEquations, measurements: Any, prior: Any, inputs: Any, errors: Any, at: At
) -> MeasuredSeries:
    """Validate the arguments of `StateSpace.filter`."""
    if isinstance(measurements, Dataset | Mapping):
        raise InputError(
            f"measurements must be an array with one column per measured value, but got a "
            f"{type(measurements).__name__}. Use np.column_stack([data['x'], data['y']])."
        )
    values, size = convert_to_floats(measurements, "The measurements"), system.measurement_size
    shape = (len(values), 1) if values.ndim == 1 and size == 1 else values.shape
    if len(shape) not in (2, 3) or shape[-1] != size or not values.size:
        raise InputError(
            f"measurements must have the shape (steps, {size}) or (series, steps, {size}), with at least one "
            f"step, but got {values.shape}."
        )
    arrays = build_measurement_arrays(system, values, errors, (1, *shape)[-3:])
    series_count, steps, _ = arrays["measurements"].shape
    arrays["inputs"] = build_input_table(system, system.inputs, inputs, series_count, steps)
    arrays["has transition"] = np.ones((1, steps, 1))
    arrays["has transition"][0, 0] = 0
    constants, initial_values = build_constant_arrays(system, at)
    prior = parse_prior(prior, system.names, initial_values, series_count)
    return MeasuredSeries(system, prior, arrays | constants, len(shape) == 2)


def build_constant_arrays(system: StateEquations, at: At) -> tuple[Arrays, Array]:
    """Return the inputs that are equal at all steps, and the values of the state's parameters."""
    values, size = resolve_values(system.state + system.parameters, at), len(system.state)
    return {"parameters": values[None, size:], "constants": system.constants}, values[:size]


def build_measurement_arrays(
    system: StateEquations, values: Array, errors: Any, shape: Sequence[int]
) -> Arrays:
    """Validate the measured `values` and their `errors`, and copy both to `shape`: (series, steps, m)."""
    if np.count_nonzero(np.isinf(values)):
        index = np.argwhere(np.isinf(values))[0].tolist()
        raise InputError(f"The measurement at {index} is infinite. Use NaN for a missing measurement.")
    arrays = {"measurements": values.reshape(shape).copy()}
    if errors is None:
        if not system.has_measurement_noise:
            raise InputError(
                "Both errors and the system's measurement_noise are None. Pass one of them; for exact "
                "measurements, use measurement_noise=0."
            )
        return arrays
    sigmas = convert_to_floats(errors, "The errors")
    if sigmas.shape not in [values.shape[k:] for k in range(values.ndim + 1)]:
        raise InputError(f"errors has shape {sigmas.shape}, but must match the measurements' {values.shape}.")
    all_sigmas = np.broadcast_to(sigmas, values.shape)
    if (is_invalid := ~(sigmas >= 0) & ~np.isnan(values)).any():
        index, value = np.argwhere(is_invalid)[0].tolist(), all_sigmas[is_invalid][0]
        raise InputError(f"errors at {index} is {value}, but must be a non-negative standard deviation.")
    validate_sigma_range(sigmas, "errors")
    arrays["errors"] = all_sigmas.reshape(shape).copy()
    arrays["measurements"][np.isinf(arrays["errors"])] = np.nan
    return arrays


def build_input_table(
    system: StateEquations,
    required: Sequence[Observable | PerStep],
    inputs: Any,
    series_count: int,
    steps: int,
) -> Array:
    """Build one column per input of `system`. Inputs that are not `required` are zero."""
    if inputs is not None and not hasattr(inputs, "keys"):
        raise InputError(f"inputs must map observable names to values, but got {inputs!r:.60}.")
    keys = {} if inputs is None else {get_name(key): key for key in inputs.keys()}  # noqa: SIM118
    columns, required_nodes, measurement_inputs = [], set(required), set(system.measurement_inputs)
    for node in system.inputs:
        if node not in required_nodes:
            columns.append(np.zeros((1, steps)))
            continue
        if isinstance(node, Observable) and node.name not in keys:
            raise build_unknown_name_error("values for", node.name, "inputs=", map(str, keys))
        values = node.values if isinstance(node, PerStep) else inputs[keys[node.name]]
        reject_datetime_values(values, f"The values of {node.name!r}")
        column = convert_to_floats(values, f"The values of {node.name!r}")
        column = np.array(column if column.ndim else np.full(steps, column), ndmin=2, copy=None)
        is_transition_only = node not in measurement_inputs
        if is_transition_only and column.shape[1:] == (steps - 1,):
            column = np.pad(column, [(0, 0), (1, 0)])
        if column.shape not in ((1, steps), (series_count, steps)):
            raise InputError(
                f"The input {node.name!r} has shape {np.shape(values)}, but there are {series_count} series "
                f"of {steps} steps. Pass one value per step{' or transition' * is_transition_only}."
            )
        columns.append(column)
    if isinstance(inputs, dict | frozendict):
        for name in keys.keys() - {node.name for node in system.inputs}:
            raise build_unknown_name_error(
                "observable", name, "The system", [node.name for node in system.inputs]
            )
    table = np.empty((len(columns), max(map(len, columns), default=1), steps))
    for index, column in enumerate(columns):
        table[index] = column
    return table.transpose(1, 2, 0).copy()
