import numpy as np
import pytest
from scipy import integrate, special

import fitkit as fk

x, error = fk.Observable("x", -1, 3), fk.Observable("error", 0, 5)
mean, scale = fk.Parameter("mean", 0.2), fk.Parameter("scale", 1.1)


@pytest.mark.parametrize("ranges", [None, [(-1, 0), (1, 3)]])
@pytest.mark.parametrize(
    ("width", "errors"),
    [
        (scale * error, np.geomspace(0.02, 5, 1200)),
        (scale * error, np.full(1200, 0.7)),
        (scale * (0.5 + (error > 1)), np.linspace(0.1, 2, 1200)),
        (scale * np.sqrt((error - 1) ** 2 - 0.5), np.tile([0.0, 2.5], 600)),
    ],
    ids=["smooth", "constant", "step", "undefined between the events"],
)
def test_per_event_integrals_match_closed_form(width, errors, ranges):
    closed = fk.Gaussian(x, mean, width)
    data = closed.sample(seed=1, given={"error": errors})
    numerical = fk.Generic(np.exp(-0.5 * ((x - mean) / width) ** 2), x)
    expected, actual = (fk.NLL(model, data, ranges=ranges) for model in (closed, numerical))
    assert actual() == pytest.approx(expected(), abs=1e-6)
    assert actual.hessian() == pytest.approx(expected.hessian(), rel=1e-7)


def test_integral_count_is_independent_of_event_count():
    sizes = []

    def evaluate_acceptance(x, error):
        sizes.append(x.size)
        return 1 + error * x**2

    model = fk.Generic(np.exp(mean * x) * fk.Function(evaluate_acceptance, x, error), x)
    calls = []
    for events in (1000, 20_000):
        cost = fk.NLL(model, {"x": np.zeros(events), "error": np.linspace(0, 5, events)})
        cost()
        sizes.clear()
        cost(at={"mean": 0.3})
        calls.append(sum(sizes) - events)  # the shape itself is evaluated once per event
    assert 0 < calls[1] <= calls[0]


def test_voigtian_with_per_event_errors_matches_scipy():
    errors, values = np.linspace(0.1, 2, 600), np.linspace(-1, 3, 600)
    integrals = integrate.quad_vec(lambda u: special.voigt_profile(u - 0.2, 1.1 * errors, 0.15), -1, 3)[0]
    expected = -2 * np.log(special.voigt_profile(values - 0.2, 1.1 * errors, 0.15) / integrals).sum()
    model = fk.Voigtian(x, mean, 0.3, scale * error)
    cost = fk.NLL(model, {"x": values, "error": errors})
    assert cost() == pytest.approx(expected, abs=1e-6)
    # Each half has fewer than 500 events, so it uses one integral per event.
    halves = [fk.NLL(model, {"x": values[k::2], "error": errors[k::2]}) for k in range(2)]
    assert cost.hessian() == pytest.approx(sum(half.hessian() for half in halves), rel=1e-7)


def test_interpolation_supports_uncertain_acceptance():
    edges, counts = np.array([-1, 0.5, 3]), np.array([40.0, 90])
    model = fk.Gaussian(x, mean, error) * fk.Template(x, (counts, edges))
    data = model.sample(seed=1, given={"error": np.linspace(0.5, 1, 600)})
    cost = fk.NLL(model, data)
    assert type(cost.bind([mean])).__name__ == "BoundInterpolation"
    result = fk.fit(cost)

    def compute_derivative(m, counts):
        """Compute the derivative of -ln L by the mean."""
        z = (edges - m) / data["error"][:, None]
        integrals, boundary_terms = (
            np.diff(f) @ (counts / np.diff(edges)) for f in (special.ndtr(z), np.exp(-z * z / 2))
        )
        return np.sum(
            (m - data["x"]) / data["error"] ** 2
            - boundary_terms / integrals / data["error"] / np.sqrt(2 * np.pi)
        )

    estimate, step = result.values["mean"], 1e-5
    curvature = (compute_derivative(estimate + step, counts) - compute_derivative(estimate, counts)) / step
    shifts = [
        (compute_derivative(estimate, counts + step * row) - compute_derivative(estimate, counts)) / step
        for row in np.diag(counts**0.5)
    ]
    assert result.errors["mean"] == pytest.approx(
        np.sqrt(curvature + np.square(shifts).sum()) / curvature, 1e-3
    )
