"""The likelihood of the parameters of a state-space model."""

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from fitkit.costs import CostFunction
from fitkit.costs.evaluation import Expansion
from fitkit.costs.traits import TermTraits
from fitkit.engine.recurrence import Batch
from fitkit.errors import DomainError, FitError, InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.graph import Array, At, Parameter
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.parameter import collect_parameters, resolve_values
from fitkit.kalman.batch_arrays import Arrays, select_series
from fitkit.kalman.measured_series import MeasuredSeries, bind_series
from fitkit.kalman.noise_domain import build_noise_requirements
from fitkit.kalman.relinearisation import linearise_series
from fitkit.kalman.running_filter import RunningFilter
from fitkit.kalman.simulation import simulate_measurements
from fitkit.kalman.state_space import StateSpace
from fitkit.kalman.symbolic.model_recurrences import ModelRecurrences
from fitkit.kalman.symbolic.trees import get_leaves
from fitkit.pdfs.domain import DomainCheck, Requirement


class KalmanNLL(CostFunction):
    """-2 ln L of the measurements, as a function of the system's parameters that are not part of its state.

    The filter integrates out the state, which leaves Σ (ln 2π + ln S + v²/S) over the innovations v of
    variance S in all series: -2 times `KalmanRun.log_likelihood`. The derivatives are exact.

    Parameters
    ----------
    system : StateSpace
    measurements, prior, inputs, errors
        As for `StateSpace.filter`.

    Examples
    --------
    >>> import fitkit as fk
    >>> level, variance = fk.Parameter("level"), fk.Parameter("variance", 1.0)
    >>> system = fk.StateSpace([level], measurement_noise=variance)
    >>> round(fk.fit(fk.KalmanNLL(system, [1.0, 2.0, 6.0])).values["variance"], 3)
    7.0
    """

    def __init__(
        self,
        system: StateSpace,
        measurements: ArrayLike,
        prior: Any = None,
        *,
        inputs: Mapping[Any, ArrayLike] | None = None,
        errors: ArrayLike | None = None,
    ) -> None:
        if not isinstance(system, StateSpace):
            raise InputError(f"KalmanNLL: system must be a StateSpace, but got {system!r:.60}.")
        self.system = system
        self._set_series(bind_series(system, measurements, prior, inputs, errors, None))

    def _set_series(self, series: MeasuredSeries) -> None:
        if np.isnan(series.arrays["measurements"]).all():
            raise InputError("KalmanNLL: all measurements are NaN or masked. Pass at least one value.")
        # The linearisation points of diffuse predictions are computed once, and stay fixed during the fit.
        self._raw_series, self.series = series, linearise_series(series, iterate=False, smooth=False)[0]

    @property
    def data(self) -> Array:
        """The measurements, of shape (steps, m) or (series, steps, m), with NaN where missing."""
        measurements = self.series.arrays["measurements"]
        return set_read_only(measurements[0] if self.series.is_single else measurements.view())

    @property
    def own_parameters(self) -> tuple[Parameter, ...]:
        """The parameters of the system that are not part of its state."""
        return self.system.parameters

    @property
    def rows(self) -> int:
        """The number of steps, over all series, with at least one measured value."""
        return int(np.count_nonzero(~np.isnan(self.series.arrays["measurements"]).all(axis=2)))

    @functools.cached_property
    def traits(self) -> TermTraits:
        """The row count, the domain of the noise parameters, and whether the derivatives are exact."""
        model, domain = self.system.model, build_noise_requirements(self.series)
        is_exact = all(
            node.op != "call"
            for node in sort_nodes_topologically(get_leaves([model.transition[:2], model.measurement[:2]]))
        )
        return TermTraits(row_count=self.rows, domain=domain, has_exact_derivatives=is_exact)

    def bind(self, free: Sequence[Parameter]) -> _BoundLikelihood:
        """Build the evaluator of this term with derivatives by `free`; see `CostFunction.bind`."""
        return _BoundLikelihood(self.series, free, self.traits.domain)

    def residuals(self, values: Array) -> Array:
        """Raise `FitError`, since this term is not a sum of squared residuals."""
        raise FitError(
            "KalmanNLL has no chi-square, since it includes the log-determinants of the covariances. To test "
            "the fit, inspect system.filter(measurements, at=result).innovations.pulls."
        )

    def remeasured(self, at: At, rng: np.random.Generator | None) -> CostFunction:
        """Build this term for one toy, as `generate_toys` does. Raise `FitError` if `rng` is None."""
        if rng is None:
            raise FitError(
                f"{self!r:.80} has no Asimov data, since noise-free measurements do not determine the noise "
                "variances. Use fk.toys."
            )
        return self.generate_toys(at, rng, 1)[0]

    def generate_toys(self, at: At, rng: np.random.Generator, count: int) -> Sequence[CostFunction]:
        """Build this term for simulated measurements, with the prior, inputs, errors and gaps of the data.

        Parameters
        ----------
        at : mapping or Estimate
            The true parameter values.
        rng : numpy.random.Generator
        count : int
            The number of toys.

        Returns
        -------
        list of KalmanNLL

        Examples
        --------
        >>> import numpy as np, fitkit as fk
        >>> system = fk.StateSpace([fk.Parameter("level")], measurement_noise=fk.Parameter("variance", 1.0))
        >>> cost = fk.KalmanNLL(system, [1.0, 2.0, 6.0])
        >>> [toy.data.shape for toy in cost.generate_toys({"variance": 4}, np.random.default_rng(1), 2)]
        [(3, 1), (3, 1)]
        """
        truth = {"parameters": resolve_values(self.own_parameters, at)[None]}
        datasets = simulate_measurements(self.series.replace_arrays(truth), rng, count)
        toys = [copy.copy(self) for _ in datasets]
        for toy, measurements in zip(toys, datasets, strict=True):
            toy._set_series(self._raw_series.replace_arrays(truth | {"measurements": measurements}))
        return toys

    def __repr__(self) -> str:
        return "KalmanNLL({}, {} series of {} steps)".format(self.system, *self.series.shape)


class _BoundLikelihood:
    """Runs the filter once per parameter pair. Pairs fill the vector lanes if there are fewer series."""

    def __init__(
        self, series: MeasuredSeries, free: Sequence[Parameter], domain: Sequence[Requirement]
    ) -> None:
        system = series.system
        self._check_domain = DomainCheck(domain, system.parameters, {})
        self._series = attrs.evolve(series, is_differentiated=bool(free))
        self._free = [system.parameters.index(parameter) for parameter in free]
        noise_parameters = set(
            collect_parameters(*get_leaves([system.process_noise, system.measurement_noise]))
        )
        self._is_noise_parameter = np.array([parameter in noise_parameters for parameter in free], dtype=bool)

    def select_executor(self, calls: int) -> None:
        """Do nothing: the executors of a recurrence agree to rounding error and switch automatically."""

    def expand(self, values: Array, order: int) -> Expansion:
        expansion = self._compute_expansion(values, order)
        self._check_domain(values)  # runs second, because the filter's error message names the step
        return expansion

    def _compute_expansion(self, values: Array, order: int) -> Expansion:
        if order == 0 or not self._free:
            return Expansion(self._compute_value(values), np.zeros(0), np.zeros((0, 0)))
        value, gradient, hessian = self._compute_derivatives(values, order)
        # The square root of a zero variance is not differentiable, so differentiate at a small offset.
        with np.errstate(all="ignore"):
            is_nonzero = np.abs(values[self._free]) * np.sqrt(np.abs(hessian.diagonal())) > 1e-6
        if (indices := np.flatnonzero(self._is_noise_parameter & ~is_nonzero)).size:
            shifted = values.copy()
            for k in indices:
                shifted[self._free[k]] += self._find_offset(values, value, self._free[k])
            _, gradient, hessian = self._compute_derivatives(shifted, order)
            gradient = gradient + hessian @ (values - shifted)[self._free]
        return Expansion(value, gradient, hessian if order > 1 else np.zeros((0, 0)))

    def _find_offset(self, values: Array, value: float, index: int) -> float:
        """Find an offset of `values[index]` that changes the cost `value` by about 1e-5, in any units."""
        offset, shifted = 1e-6, values.copy()
        for _ in range(12):
            shifted[index] = values[index] + offset
            try:
                change = abs(self._compute_value(shifted) - value)
            except DomainError:
                change = np.inf
            if 1e-6 < change < 1e-4:
                break
            offset *= np.clip((1e-5 / max(change, 1e-300)) ** 0.7, 1e-6, 1e3)
        return offset

    def _compute_value(self, values: Array) -> float:
        series = self._series.replace_arrays({"parameters": values[None]})
        return float(series.compute_outputs()["totals"][:, 2].sum())

    def _compute_derivatives(self, values: Array, order: int) -> tuple[float, Array, Array]:
        size, series_count, free = len(self._free), self._series.shape[0], np.array(self._free)
        pairs = itertools.combinations_with_replacement(range(size), 2)
        first, second = np.array([pair for pair in pairs if order > 1 or pair[0] == pair[1]]).T
        jets: Array = np.zeros((len(first), len(values), 4))
        jets[:, :, 0] = values
        jets[np.arange(len(first)), free[first], 1] = jets[np.arange(len(first)), free[second], 2] = 1
        jets = jets.reshape(len(first), -1)
        arrays = self._series.arrays | {"prior": self._series.prior.pack_array()}
        stage = self._series.replace_arrays({"parameters": values[None]}).stage
        run_filter = functools.partial(self._run_filter, stage)
        if series_count >= len(jets):
            by_pair = (run_filter(arrays | {"parameters": jet[None]}, series_count) for jet in jets)
            costs = np.array([part.sum(axis=0) for part in by_pair])
        else:
            by_series = (select_series(arrays, slice(k, k + 1)) for k in range(series_count))
            costs = np.sum([run_filter(x | {"parameters": jets}, len(jets)) for x in by_series], axis=0)
        if not np.isfinite(costs[0, 0]):
            self._compute_value(values)  # raises an error that names the cause
        hessian = np.zeros((size, size))
        hessian[first, second] = hessian[second, first] = costs[:, 3]
        return float(costs[0, 0]), costs[first == second, 1], hessian

    def _run_filter(self, stage: ModelRecurrences, arrays: Arrays, row_count: int) -> Array:
        """Return the jet of the cost (its value and three derivatives) for each row of `arrays`."""
        steps = self._series.shape[1]
        batch, costs = Batch(row_count, steps, has_matrices=stage.variant.is_dense), np.empty((row_count, 4))

        def process_chunk(rows: slice) -> None:
            inputs = select_series(arrays, rows)
            run = RunningFilter(batch, stage, inputs["prior"], rows.stop - rows.start, differentiate=True)
            run.run_forward_pass(steps, inputs, {})
            costs[rows] = run.totals[:, -4:]

        batch.run_chunked_task(process_chunk)
        return costs
