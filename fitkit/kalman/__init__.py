"""State-space models: the Kalman filter and smoother, and the likelihood of a model's parameters.

A call of `StateSpace.smooth` passes through these modules:

- `state_space` has the public methods, and `equations` the system, which `argument_parsing` validates.
- `measured_series` binds the system to the measurements and the `prior`.
- `running_filter` runs the forward and backward recurrences of `symbolic` on those arrays.
- `relinearisation` and `outliers` iterate the passes.
- `run_result` holds the result, with the states as `state_estimates`. Track fits share its `filter_result`.

`online_filter` and `likelihood` use the same modules for one measurement at a time and for fits.
"""

lazy from fitkit.kalman.argument_parsing import Noise
lazy from fitkit.kalman.likelihood import KalmanNLL
lazy from fitkit.kalman.online_filter import KalmanFilter
lazy from fitkit.kalman.run_result import KalmanRun
lazy from fitkit.kalman.state_estimates import Residuals, States
lazy from fitkit.kalman.state_space import StateSpace

__all__ = ["KalmanFilter", "KalmanNLL", "KalmanRun", "Noise", "Residuals", "StateSpace", "States"]
