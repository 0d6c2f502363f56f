import numpy as np
import pytest

import fitkit as fk

pos, vel, dt = fk.Parameter("pos"), fk.Parameter("vel"), fk.Observable("dt")
noise = fk.Noise("noise")
VALID_ARGUMENTS = {
    "state": [pos, vel],
    "transition": [pos + vel, vel],
    "measurement": [pos],
    "measurement_noise": 1.0,
}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"state": ["pos", "vel"]}, "list of Parameters"),
        ({"state": [pos, pos]}, "duplicate names"),
        ({"transition": [pos]}, "has 1 rows"),
        ({"transition": np.eye(3)}, r"shape \(2, 2\), but got numbers of shape \(3, 3\)"),
        ({"transition": [[1, pos], [0, 1]]}, "contains the state"),
        ({"transition": [[1, 1], [1]]}, "differ in length"),
        ({"transition": [[1, np.nan], [0, 1]]}, r"nan at \[0, 1\]"),
        ({"transition": [pos + fk.Parameter("vel"), vel]}, "both called 'vel'"),
        ({"measurement": [1, 0]}, "matrix of shape"),
        ({"process_noise": [0.1, 0.1]}, "np.diag"),
        ({"process_noise": [[0.1]]}, r"shape \(2, 2\)"),
        ({"process_noise": [[1, 2], [2, 1]]}, "indefinite"),
        ({"process_noise": [[1, 0.5], [0, 1]]}, "asymmetric"),
        ({"measurement_noise": -1.0}, "negative variance"),
        ({"measurement_noise": np.eye(2)}, r"shape \(1, 1\)"),
        ({"measurement_noise": 1e-72}, "1e-36.*other units"),
        ({"angles": [pos + 1]}, "each of angles"),
        ({"transition": [pos + noise, vel], "measurement": [pos + noise]}, "not in both"),
        (
            {"state": [fk.Parameter(f"x{k}") for k in range(201)], "transition": None, "measurement": None},
            "up to 200",
        ),
    ],
)
def test_state_space_rejects_invalid_arguments(overrides, message):
    with pytest.raises(fk.InputError, match=message):
        fk.StateSpace(**VALID_ARGUMENTS | overrides)


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        ({}, {"measurements": np.ones((3, 2))}, r"\(steps, 1\).*got \(3, 2\)"),
        ({}, {"measurements": []}, "at least one step"),
        ({}, {"measurements": [1, np.inf]}, r"at \[1\] is infinite"),
        ({}, {"errors": [1, -1, 1]}, r"at \[1\] is -1"),
        ({}, {"errors": [1, 1]}, r"shape \(2,\)"),
        ({}, {"prior": fk.Estimate({"pos": 0}, errors=[1])}, r"no finite estimate of \['vel'\]"),
        ({}, {"prior": ([0, 0], [1, 1])}, r"covariance of shape \(2, 2\)"),
        ({}, {"prior": ([0, 0], [[1, 2], [2, 1]])}, "indefinite"),
        ({}, {"errors": 1e40}, "other units"),
        ({}, {"prior": 3.0}, "prior must be an Estimate"),
        ({}, {"outlier_chi2": -1}, "positive"),
        ({}, {"inputs": {"dt": 1}}, "no observable 'dt'"),
        ({"measurement_noise": None}, {}, "errors and .* are None"),
        ({"process_noise": dt}, {}, "no values for 'dt'"),
        ({"process_noise": dt}, {"inputs": {"dt": [1.0]}}, "3 steps"),
        ({"process_noise": dt}, {"inputs": {"dt": [1, np.nan]}}, "'dt' is nan at step 2"),
        ({"process_noise": dt}, {"inputs": {"dt": [-1, 1]}}, "step 1, process_noise has the negative"),
        ({"process_noise": [[0, dt], [dt, 1]]}, {"inputs": {"dt": 1}}, "indefinite"),
        ({"process_noise": [[1, dt], [0, 1]]}, {"inputs": {"dt": 0.5}}, "asymmetric"),
        ({"process_noise": [np.eye(2)] * 5}, {}, "3 steps"),
        ({"measurement": [np.hypot(pos, vel)]}, {}, "not finite at step 0.*approximate values"),
    ],
)
def test_smooth_rejects_invalid_arguments(overrides, arguments, message):
    with pytest.raises(fk.InputError, match=message):
        fk.StateSpace(**VALID_ARGUMENTS | overrides).smooth(**{"measurements": [1.0, 2.0, 3.0]} | arguments)


def test_filtered_run_rejects_access_to_smoothed_states():
    with pytest.raises(fk.InputError, match=r"Call smooth\(\)"):
        fk.StateSpace(**VALID_ARGUMENTS).filter([1.0]).smoothed  # noqa: B018
