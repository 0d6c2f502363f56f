"""`StateSpace`: a state-space model with its filter and smoother."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from fitkit.graph import At
from fitkit.kalman.equations import StateEquations
from fitkit.kalman.measured_series import bind_series
from fitkit.kalman.run_result import KalmanRun


class StateSpace(StateEquations):
    """A state that evolves in steps and is measured at each.

    ::

        x[k] = transition(x[k-1]) + process noise
        y[k] = measurement(x[k]) + measurement noise

    Entries may contain further parameters, and observables for the inputs of each step. A numeric matrix may
    have the shape ([series,] steps, rows, columns). Nonlinear formulae give the extended Kalman filter, with
    exact Jacobians.

    Parameters
    ----------
    state : sequence of Parameter
        The components of x.
    transition, measurement : sequence of formulae or matrix, optional
        Formulae of the state, or a matrix that multiplies it. The default is the identity.
    process_noise, measurement_noise : matrix or scalar, optional
        A covariance matrix, or one variance for all components. The default is no noise.
    angles : sequence, optional
        The state components and the measurement formulae (or their indices) that wrap at ±π.

    Attributes
    ----------
    parameters : tuple of Parameter
        The parameters that are not part of the state, which `KalmanNLL` can fit.

    Examples
    --------
    >>> import fitkit as fk
    >>> pos, vel = fk.Parameter("pos"), fk.Parameter("vel")
    >>> system = fk.StateSpace([pos, vel], [pos + vel, vel], [pos], measurement_noise=0.01)
    >>> system.smooth([0.1, 0.9, 2.1, 2.9]).smoothed[0]
    name  value  error
    ------------------
    pos   0.060  0.084
    vel   0.960  0.045
    """

    def filter(
        self,
        measurements: ArrayLike,
        prior: Any = None,
        *,
        inputs: Mapping[Any, ArrayLike] | None = None,
        errors: ArrayLike | None = None,
        outlier_chi2: float | None = None,
        iterate: bool = False,
        at: At = None,
    ) -> KalmanRun:
        """Estimate the state at each step from the measurements up to that step.

        The Kalman filter runs in U D Uᵀ form, with exact diffuse initialisation where there is no prior.

        Parameters
        ----------
        measurements : array_like
            Shape (steps, m) or (series, steps, m). NaN and masked entries are missing.
        prior : Estimate or (mean, covariance), optional
            The state at the first step, before its measurement. The default is a diffuse prior.
        inputs : mapping, optional
            The values of each observable. Row k belongs to the transition from step k-1 to step k.
        errors : array_like, optional
            Standard deviations of the measurements, added in quadrature to `measurement_noise`.
        outlier_chi2 : float, optional
            A measurement whose innovation chi-square exceeds this is treated as missing.
        iterate : bool, optional
            Whether to linearise each update at its own result (the iterated extended Kalman filter).
        at : mapping or Estimate, optional
            Values for the parameters of the system.

        Returns
        -------
        KalmanRun

        Examples
        --------
        >>> import fitkit as fk
        >>> system = fk.StateSpace([fk.Parameter("level")], measurement_noise=1.0)
        >>> system.filter([1, 3, 5]).filtered["level"].value.round(6)
        array([1., 2., 3.])
        """
        series = bind_series(self, measurements, prior, inputs, errors, at)
        return KalmanRun(series, smooth=False, outlier_chi2=outlier_chi2, iterate=iterate)

    def smooth(
        self,
        measurements: ArrayLike,
        prior: Any = None,
        *,
        inputs: Mapping[Any, ArrayLike] | None = None,
        errors: ArrayLike | None = None,
        outlier_chi2: float | None = None,
        iterate: bool = False,
        at: At = None,
    ) -> KalmanRun:
        """Estimate the state at each step from all measurements, by a filter pass and a backward pass.

        Parameters
        ----------
        measurements, prior, inputs, errors, at
            As for `filter`.
        outlier_chi2 : float, optional
            A measurement whose leave-one-out chi-square exceeds this is treated as missing, largest first.
        iterate : bool, optional
            Whether to linearise all steps at the smoothed states, which gives the least-squares solution.

        Returns
        -------
        KalmanRun

        Examples
        --------
        >>> import fitkit as fk
        >>> system = fk.StateSpace([fk.Parameter("level")], measurement_noise=1.0)
        >>> system.smooth([1, 3, 5]).smoothed["level"].value.round(6)
        array([3., 3., 3.])
        """
        series = bind_series(self, measurements, prior, inputs, errors, at)
        return KalmanRun(series, smooth=True, outlier_chi2=outlier_chi2, iterate=iterate)
