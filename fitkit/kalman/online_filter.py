"""The Kalman filter for measurements that arrive one at a time."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitkit.engine.floats import convert_to_floats
from fitkit.engine.recurrence import Batch
from fitkit.errors import InputError
from fitkit.graph import Array, At
from fitkit.kalman import measured_series
from fitkit.kalman.argument_parsing import PerStep
from fitkit.kalman.batch_arrays import Arrays, allocate_outputs
from fitkit.kalman.filter_result import Report
from fitkit.kalman.outliers import validate_outlier_chi2
from fitkit.kalman.prior import parse_prior
from fitkit.kalman.relinearisation import find_fixed_point
from fitkit.kalman.running_filter import RunningFilter
from fitkit.kalman.state_estimates import State
from fitkit.kalman.state_space import StateSpace
from fitkit.kalman.symbolic.model_recurrences import get_model_recurrences

#: The input and output arrays of one step, and the function that fills the outputs.
type _BoundStep = tuple[Arrays, Arrays, Callable[[], None]]


class KalmanFilter(Report):
    """An online Kalman filter, which stores only the current state and so runs in constant memory.

    A call that raises leaves the filter unchanged. Without a transition, it is recursive least squares.

    Parameters
    ----------
    system : StateSpace
    prior : Estimate or (mean, covariance), optional
        The state before the first `update`. The default is a diffuse prior.
    outlier_chi2, iterate, at
        As for `StateSpace.filter`.

    Attributes
    ----------
    updates : int
        The number of completed calls of `update`.

    Examples
    --------
    >>> import fitkit as fk
    >>> mean = fk.KalmanFilter(fk.StateSpace([fk.Parameter("level")], measurement_noise=4.0))
    >>> for reading in [9.0, 12.0, 10.0, 13.0]:
    ...     is_accepted = mean.update(reading)
    >>> mean.state.values["level"], mean.state.errors["level"]
    (11.0, 1.0)
    """

    def __init__(
        self,
        system: StateSpace,
        prior: Any = None,
        *,
        outlier_chi2: float | None = None,
        iterate: bool = False,
        at: At = None,
    ) -> None:
        if not isinstance(system, StateSpace):
            raise InputError(f"KalmanFilter: system must be a StateSpace, but got {system!r:.60}.")
        for node in system.inputs:
            if isinstance(node, PerStep):
                raise InputError(
                    f"KalmanFilter: {node.name} must not have one matrix per step. Write the varying entries "
                    "as Observables, and pass their values in inputs=."
                )
        self.system, self.updates, self._iterate = system, 0, iterate
        constants, initial_values = measured_series.build_constant_arrays(system, at)
        prior, size = parse_prior(prior, system.names, initial_values, 1), system.measurement_size
        if outlier_chi2 is not None:
            constants["max chi2"] = np.array([[validate_outlier_chi2(outlier_chi2)]])
        arrays = {"measurements": np.full((1, 1, size), np.nan), "errors": np.zeros((1, 1, size))}
        if not system.model.is_measurement_linear:
            constants["transition point"] = arrays["measurement point"] = np.full(
                (1, 1, len(system.state)), np.nan
            )
        stage = measured_series.get_initial_stage(system, prior, constants | arrays)
        batch = Batch(1, 1, has_matrices=stage.variant.is_dense)
        self._filter = RunningFilter(batch, stage, prior.pack_array(), 1)
        #: The inputs of a step, except those that a call passes.
        self._default_arrays = constants | arrays | {"inputs": np.zeros((1, 1, len(system.inputs)))}
        self._bound_steps: dict[object, _BoundStep] = {}
        self._state: State | None = None

    def predict(self, inputs: Mapping[Any, float] | None = None) -> None:
        """Apply the transition once: x ← transition(x) and C ← F C Fᵀ + process_noise, for its Jacobian F.

        Parameters
        ----------
        inputs : mapping, optional
            The values of the observables in the transition and the process noise.

        Examples
        --------
        >>> import fitkit as fk
        >>> online = fk.KalmanFilter(fk.StateSpace([fk.Parameter("x")], process_noise=3.0), ([0.0], [[1.0]]))
        >>> online.predict()
        >>> online.state.errors["x"]
        2.0
        """
        self._advance_state(self._build_input_arrays(inputs, self.system.transition_inputs))

    def update(
        self,
        measurement: ArrayLike,
        *,
        errors: ArrayLike | None = None,
        inputs: Mapping[Any, float] | None = None,
    ) -> bool:
        """Apply one measurement y: x ← x + K (y - measurement(x)), for the Kalman gain K.

        Parameters
        ----------
        measurement : array_like
            One value per measurement formula; NaN where missing.
        errors : array_like, optional
            Standard deviations, added in quadrature to `measurement_noise`.
        inputs : mapping, optional
            The values of the observables in the measurement and its noise.

        Returns
        -------
        bool
            False if the measurement was rejected as an outlier.

        Examples
        --------
        >>> import fitkit as fk
        >>> online = fk.KalmanFilter(fk.StateSpace([fk.Parameter("x")]), outlier_chi2=25)
        >>> online.update(1.0, errors=0.1), online.update(9.0, errors=0.1)
        (True, False)
        """
        values, size = convert_to_floats(measurement, "The measurement"), self.system.measurement_size
        if values.size != size or values.ndim > 1:
            raise InputError(
                f"KalmanFilter: measurement must have {size} values, but has shape {values.shape}."
            )
        arrays = measured_series.build_measurement_arrays(self.system, values, errors, (1, 1, size))
        arrays |= self._build_input_arrays(inputs, self.system.measurement_inputs)
        if "measurement point" in self._default_arrays and (self._iterate or self._is_diffuse()):
            arrays["measurement point"] = self._find_linearisation_point(arrays)
        is_rejected = self._advance_state(arrays)["rejected"].item()
        self.updates += 1
        return not is_rejected

    @property
    def state(self) -> State:
        """The current `Estimate`. An undetermined component is NaN ± ∞."""
        if self._state is None:
            values, errors, factor = self._filter.compute_summary(
                "state values", "state errors", "state factor"
            )
            self._state = State(self.system.names, values[0], errors[0], factor)
        return self._state

    @property
    def chi2(self) -> float:
        """The sum of the innovation chi-squares."""
        return float(self._filter.totals[0, 0])

    @property
    def ndf(self) -> int:
        """The number of measured values used, minus those that determined diffuse components."""
        return int(self._filter.totals[0, 1])

    @property
    def log_likelihood(self) -> float:
        """ln L of the measurements used, defined as `KalmanRun.log_likelihood`."""
        return -0.5 * float(self._filter.totals[0, 2])

    def _is_diffuse(self) -> bool:
        return self._filter.stage.is_augmented and bool(np.isinf(self.state.covariance.errors).any())

    def _build_input_arrays(self, inputs: Any, required: Sequence[Any]) -> Arrays:
        if inputs is None and not required:
            return {}
        return {"inputs": measured_series.build_input_table(self.system, required, inputs, 1, 1)}

    def _find_linearisation_point(self, arrays: Arrays) -> Array:
        def run_update(points: Array) -> tuple[Array, Array]:
            inputs = arrays | {"measurement point": points}
            outputs = self._run_and_validate_step(inputs, ("checksum", "filtered values", "filtered errors"))
            return outputs["filtered values"].copy(), outputs["filtered errors"].copy()

        points, is_converged = find_fixed_point(run_update, (1, 1), self.system.model)
        if not is_converged.all():
            message = (
                f"KalmanFilter: the linearisation of update {self.updates} did not converge. Pass prior=."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return points

    def _advance_state(self, arrays: Arrays) -> Arrays:
        outputs = self._run_and_validate_step(arrays, ("checksum", "rejected", "filter state"))
        self._filter.record_steps(outputs["filter state"].copy(), 1)
        self._state = None
        return outputs

    def _run_and_validate_step(self, arrays: Arrays, names: tuple[str, ...]) -> Arrays:
        outputs = self._run_step(arrays, names)
        if not math.isfinite(outputs["checksum"].item()):
            noises = self._run_step(arrays, ("process noise", "measurement noise"))
            arrays = self._default_arrays | arrays | noises
            raise measured_series.diagnose_step(self.system, arrays, 0, f"update {self.updates}")
        return outputs

    def _run_step(self, arrays: Arrays, names: tuple[str, ...]) -> Arrays:
        """Compute the outputs `names` of one step without advancing the filter. The next call reuses them.

        The step is an update if `arrays` has "measurements", and otherwise a prediction.
        """
        running = self._filter
        running.prepare_steps(1)
        if (step := self._bound_steps.get(key := (running.stage, names, *arrays))) is None:
            step = self._bound_steps[key] = self._bind_step(arrays, names)
        inputs, outputs, run_recurrence = step
        inputs["filter state"][...] = running.state
        for name, values in arrays.items():
            inputs[name][...] = values
        run_recurrence()
        return outputs

    def _bind_step(self, arrays: Arrays, names: Sequence[str]) -> _BoundStep:
        forward, state = self._filter.stage.forward, self._filter.state
        has_transition = np.full((1, 1, 1), float("measurements" not in arrays))
        inputs = self._default_arrays | arrays | {"filter state": state, "has transition": has_transition}
        inputs = {name: np.array(values) for name, values in inputs.items()}
        outputs = allocate_outputs(forward, names, 1, 1)
        if "filter state" in outputs:
            outputs["filter state"] = np.empty_like(state)
        return inputs, outputs, self._filter.batch.bind_recurrence(forward, 1, 1, inputs, outputs)

    def __getstate__(self) -> tuple[Any, ...]:
        stage, stripped = self._filter.stage, copy.copy(self._filter)
        del stripped.stage, stripped.batch  # __setstate__ rebuilds the graphs and the machine code
        return vars(self) | {"_filter": stripped, "_bound_steps": {}}, stage.variant, stage.is_augmented

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(state[0])
        self._filter.stage = get_model_recurrences(self.system.model, *state[1:])
        self._filter.batch = Batch(1, 1, has_matrices=state[1].is_dense)

    def _build_report(self) -> tuple[list[str], State]:
        header = f"Kalman filter after {self.updates} updates, chi2/ndf = {self.chi2:.4g}/{self.ndf}"
        return [header], self.state
