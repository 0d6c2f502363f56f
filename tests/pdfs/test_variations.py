import numpy as np
import pytest

import fitkit as fk

X, EDGES = fk.Observable("x", 0, 3), [0, 1, 2, 3]
NOMINAL, DOWN, UP = np.array([100.0, 60, 20]), np.array([110.0, 55, 12]), np.array([95.0, 70, 31])
SIGNAL, OBSERVED = np.array([2.0, 10, 25]), fk.Histogram([96, 80, 58], EDGES)


def build_varied_model(a, exact=False):
    nominal = fk.Template(X, fk.Histogram(NOMINAL, EDGES, variances=0.5 * NOMINAL), exact=exact)
    return fk.varied(nominal, {a: ((DOWN, EDGES), (UP, EDGES))})


def compute_expected_contents(a):
    """Solve for the polynomial that matches both linear branches up to the second derivative at a = ±1."""
    if abs(a) >= 1:
        return NOMINAL + abs(a) * ((UP if a > 0 else DOWN) - NOMINAL)
    powers = [np.polynomial.Polynomial.basis(k) for k in range(1, 7)]
    matrix = [[p.deriv(order)(end) for p in powers] for end in (1, -1) for order in range(3)]
    u, d = UP - NOMINAL, DOWN - NOMINAL
    return NOMINAL + np.array([p(a) for p in powers]) @ np.linalg.solve(matrix, [u, u, 0 * u, d, -d, 0 * d])


@pytest.mark.parametrize("value", [-2.0, -1.0, -0.4, 0.0, 0.7, 1.0, 1.5])
def test_varied_interpolates_bin_contents(value):
    model = build_varied_model(fk.Parameter("a", value))
    assert model.expected.value * model.pdf([0.5, 1.5, 2.5]) == pytest.approx(
        compute_expected_contents(value), rel=1e-12
    )


@pytest.mark.parametrize("exact", [True, False])
def test_varied_fit_matches_explicit_bin_parameters(exact):
    from iminuit import Minuit

    def compute_reference_cost(mu, a, low, middle, high):
        true = np.array([low, middle, high])
        expected = mu * SIGNAL + compute_expected_contents(a) + (true - 1) * NOMINAL
        simulation = 2 * NOMINAL @ (true - np.log(true) - 1)
        return 2 * (np.sum(expected - OBSERVED.counts * np.log(expected)) + simulation) + a**2

    minuit = Minuit(compute_reference_cost, mu=1, a=0.1, low=1, middle=1, high=1)
    minuit.fixed["low", "middle", "high"], minuit.tol, minuit.strategy = exact, 1e-4, 2
    minuit.limits = [(0, 5), (-1, 2), *[(0.7, 1.3)] * 3]
    minuit.migrad().limits = [(None, None)] * 5  # limits would distort its errors
    minuit.hesse()
    mu, a = fk.Parameter("mu", 1), fk.Parameter("a", 0)
    model = mu * fk.varied(fk.Template(X, (SIGNAL, EDGES), exact=True), {}) + build_varied_model(a, exact)
    result = fk.fit(model.constrained(fk.Constraint(a, 0, 1)), OBSERVED)
    for name in ("mu", "a"):
        assert result.values[name] == pytest.approx(minuit.values[name], abs=1e-3)
        assert result.errors[name] == pytest.approx(minuit.errors[name], rel=2e-3)


def test_varied_allows_negative_bins_in_positive_sum():
    a = fk.Parameter("a", -0.5)
    sparse_model = fk.varied(
        fk.Template(X, ([4, 1, 0], EDGES)), {a: (([4, 1, 0], EDGES), ([4, 1, 3], EDGES))}
    )
    assert (sparse_model + 30 * fk.Uniform(X)).pdf(2.5) < 10 / 35
    with pytest.raises(fk.DomainError, match="must not be negative"):
        sparse_model.pdf(2.5)


def test_division_by_yield_gives_shape_variation():
    varied = build_varied_model(fk.Parameter("a", 1))
    model = 50 * varied / varied.expected
    assert model.expected.value == pytest.approx(50)
    assert model.pdf(2.5) == pytest.approx(UP[2] / UP.sum())
    with pytest.raises(fk.InputError, match="Only yields can be divided"):
        fk.Uniform(X) / 2


def test_varied_supports_save_and_replace(tmp_path):
    fk.save(tmp_path / "model.json", model=build_varied_model(fk.Parameter("a", 0)))
    model = fk.load(tmp_path / "model.json")["model"].replace(a=fk.Parameter("b", -1))
    assert model.pdf([0.5, 1.5, 2.5]) == pytest.approx(DOWN / DOWN.sum())
    assert all(component.nominal is model.pdfs[0] for component in model.pdfs[1:])


def test_varied_rejects_invalid_arguments():
    nominal, a = fk.Template(X, (NOMINAL, EDGES)), fk.Parameter("a", 0)
    with pytest.raises(fk.InputError, match=r"Write varied\(fk.Template"):
        fk.varied(nominal.histogram, {})
    with pytest.raises(fk.InputError, match=r"a needs two histograms"):
        fk.varied(nominal, {a: nominal.histogram})
    with pytest.raises(fk.InputError, match=r"for a up: .* needs the bins of the nominal"):
        fk.varied(nominal, {a: ((DOWN, EDGES), (UP[:2], EDGES[:3]))})
    with pytest.raises(fk.InputError, match=r"for a down: .* holds -110"):
        fk.varied(nominal, {a: (fk.Histogram(-DOWN, EDGES, variances=DOWN), (UP, EDGES))})
