import pickle

import numpy as np
import pytest

import fitkit as fk

DEPTHS = np.array([0.0, 40, 100, 150, 230, 300])
SIGMA, MOMENTUM, MASS = 0.01, 2.0, 0.10566
MATERIAL = fk.Material(0.3, 93.7)


def build_telescope(resolution=(SIGMA, SIGMA), material=MATERIAL):
    return fk.Detector([fk.Plane((0, 0, z), (1, 0, 0), (0, 1, 0), resolution, material) for z in DEPTHS])


def simulate_beam(detector, count, seed, divergence=1e-3):
    rng = np.random.default_rng(seed)
    origins = rng.normal((0, 0, -20), (5, 5, 0), (count, 3))
    angles = rng.uniform(-np.pi, np.pi, count), rng.rayleigh(divergence, count)
    return detector.simulate(MOMENTUM, *angles, vertex=origins, mass=MASS, efficiency=0.9, seed=rng).hits


def align_beam(hits, detector=None, **options):
    return fk.align_detector(detector or build_telescope(), hits, MASS, momentum=MOMENTUM, **options)


def compute_mahalanobis_distance(alignment, truth):
    offsets = np.array([value - truth.get(name, 0) for name, value in alignment.values.items()])
    return offsets @ np.linalg.solve(alignment.covariance.matrix, offsets)


@pytest.mark.parametrize("resolution", [(SIGMA, SIGMA), SIGMA], ids=["pixels", "single view"])
def test_shifts_match_dense_generalised_least_squares(resolution):
    nominal = build_telescope(resolution)
    hits = simulate_beam(fk.displace_surfaces(nominal, {"u[1]": 0.2, "u[3]": -0.1}), 60, seed=1)
    t = np.sqrt(0.3 / 93.7 * (1 + (MASS / MOMENTUM) ** 2))
    kinks = 0.0136 / MOMENTUM * t * (1 + 0.076 * np.log(t)) * np.maximum(DEPTHS[:, None] - DEPTHS, 0)
    covariance, hessian, gradient = SIGMA**2 * np.eye(6) + kinks @ kinks.T, np.zeros((6, 6)), np.zeros(6)
    for x in hits[..., 0]:
        rows = np.flatnonzero(np.isfinite(x))
        weight, lines = np.linalg.inv(covariance[np.ix_(rows, rows)]), np.vander(DEPTHS[rows], 2)
        weight -= weight @ lines @ np.linalg.solve(lines.T @ weight @ lines, lines.T @ weight)
        hessian[np.ix_(rows, rows)] += weight
        gradient[rows] += weight @ x[rows]
    expected = np.linalg.inv(hessian[1:5, 1:5])
    alignment = align_beam(hits, nominal, free=["u"], fixed=[0, 5])
    assert alignment.names == ("u[1]", "u[2]", "u[3]", "u[4]")
    np.testing.assert_allclose(alignment.covariance.matrix, expected, rtol=1e-3)
    np.testing.assert_allclose(list(alignment.values.values()), -expected @ gradient[1:5], atol=2e-5)


def test_six_components_of_modules_in_a_field_are_recovered():
    rng, components = np.random.default_rng(2), ["u", "v", "w", "rotation_u", "rotation_v", "rotation"]
    modules = {
        f"m{k}": fk.Plane((50 * k, 0, 0), (0.1, 1, 0), (0, 0, 1), (SIGMA, SIGMA), MATERIAL, stereo=0.1 * k)
        for k in range(1, 8)
    }
    nominal = fk.Detector(modules | {"tube": fk.Cylinder(420, (SIGMA, SIGMA))}, field=(0.2, 0, 1))
    truth = {
        f"{name}[{key}]": rng.normal(0, 0.3 if len(name) == 1 else 0.005)
        for key in ("m2", "m3", "m5", "m6", "tube")
        for name in components
    }
    table = fk.displace_surfaces(nominal, truth).simulate(
        rng.uniform(2, 9, 400), rng.normal(0, 0.2, 400), rng.normal(1.5, 0.2, 400),
        charge=rng.choice([-1, 1], 400), vertex=rng.normal(0, (1, 10, 10), (400, 3)), seed=rng,
    ).hits  # fmt: skip
    alignment = fk.align_detector(nominal, table, free=components, fixed=["m1", "m4", "m7"])
    assert alignment.valid
    assert alignment.pass_count <= 5
    assert 12 < compute_mahalanobis_distance(alignment, truth) < 60  # 30 degrees of freedom
    assert alignment.chi2 == pytest.approx(fk.fit_tracks(alignment.detector, table).chi2.sum(), abs=1)


def test_weak_modes_are_named_and_keep_the_prior_error():
    hits = simulate_beam(fk.displace_surfaces(build_telescope(), {"u[2]": 0.2}), 200, seed=3, divergence=0.01)
    shears = ["shear of x along z", "shear of y along z"]
    assert not align_beam(hits, fixed=[0, 5]).weak_modes
    translations = ["translation along x", "translation along y", "rotation about z"]
    assert list(align_beam(hits).weak_modes) == translations + shears
    alignment = align_beam(hits, fixed=[0])
    assert list(alignment.weak_modes) == shears
    assert shears[0] in repr(alignment)
    mode = [alignment.weak_modes[shears[0]][f"u[{k}]"] for k in range(1, 6)]
    np.testing.assert_allclose(mode, 5 * DEPTHS[1:] / np.linalg.norm(DEPTHS), rtol=0.01)
    offset = alignment.propagate(fk.Parameter("u[2]") - fk.Parameter("u[5]") / 3)
    assert offset.error < 0.01
    assert abs(offset.value - 0.2) < 3 * offset.error


def test_outlier_rejection_keeps_the_hits_of_a_displaced_plane():
    truth = {"u[2]": 1.0, "rotation[3]": 0.01}
    hits = simulate_beam(fk.displace_surfaces(build_telescope(), truth), 400, seed=4)
    hits[::12, 1, 0] += 2
    alignment = align_beam(hits, fixed=[0, 5], outlier_chi2=16)
    assert alignment.valid
    assert compute_mahalanobis_distance(alignment, truth) < 33  # 12 degrees of freedom


def test_alignment_survives_saving_and_pickling(tmp_path):
    alignment = align_beam(simulate_beam(build_telescope(), 50, seed=5), fixed=[0])
    fk.save(tmp_path / "alignment.json", alignment=alignment)
    for restored in (
        fk.load(tmp_path / "alignment.json")["alignment"],
        pickle.loads(pickle.dumps(alignment)),
    ):
        assert repr(restored) == repr(alignment)
        assert restored.weak_modes == alignment.weak_modes
        np.testing.assert_array_equal(restored.detector[3].axes, alignment.detector[3].axes)


def test_displace_surfaces_rotates_u_towards_v():
    plane = fk.displace_surfaces(build_telescope(), {"rotation[1]": np.pi / 2, "w[1]": 2})[1]
    np.testing.assert_allclose(plane.to_global(1.0, 0.0), [0, 1, 42], atol=1e-14)
    with pytest.raises(fk.InputError, match=r"'u\[9\]'"):
        fk.displace_surfaces(build_telescope(), {"u[9]": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": ["rotaton"]}, "rotation"),
        ({"fixed": [17]}, "no surface 17"),
        ({"fixed": range(6)}, "leaves no parameter"),
        ({"prior_errors": 0.1}, "prior_errors"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(fk.InputError, match=message):
        align_beam(np.zeros((2, 6, 2)), **options)


def test_sample_without_usable_tracks_raises():
    hits = np.full((3, 6, 2), np.nan)
    hits[:, 1] = 0
    with pytest.raises(fk.FitError, match="too few hits"):
        align_beam(hits)
