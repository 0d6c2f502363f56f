"""The arguments, the failure modes and the result object of `fit_vertices`."""

import pickle

import numpy as np
import pytest
from decays import D0, FIELD, KAON, PION, build_barrel, compute_perigee, draw_momenta, simulate_decays

import fitkit as fk

ERRORS = np.array([0.02, 0.03, 1e-3, 1e-3, 0.01])


@pytest.fixture(scope="module")
def tracks():
    rng = np.random.default_rng(1)
    momenta = draw_momenta(rng, 6, 3, 6)
    return simulate_decays(rng, build_barrel(), momenta, 0, D0, (KAON, PION), np.ones(6)).tracks


def build_exact_tracks(position, momenta):
    values = np.array([compute_perigee(position, *momentum)[0] for momentum in momenta])
    return values, np.tile(np.diag(ERRORS**2), (len(values), 1, 1))


def test_all_input_forms_agree(tracks):
    expected = fk.fit_vertices(tracks)
    pairs = [(x.perigee.values, x.perigee.covariance) for x in tracks]
    names, masses = np.array(list("abcdef") * 2), np.repeat([KAON, PION], 6)
    order = np.random.default_rng(1).permutation(12)
    table = tuple(np.concatenate(arrays)[order] for arrays in zip(*pairs, strict=True))
    for actual in (
        fk.fit_vertices([x.perigee for x in tracks], field=FIELD, mass=[KAON, PION]),
        fk.fit_vertices(pairs, [np.arange(6), list(range(6))], field=FIELD, mass=[np.full(6, KAON), None]),
        fk.fit_vertices(table, names[order], field=FIELD, mass=masses[order]),
    ):
        assert np.allclose(actual.values, expected.values, rtol=0, atol=1e-6)
        assert np.allclose(actual.mass.value, expected.mass.value, rtol=1e-7)
    assert actual.identifiers.tolist() == list("abcdef")
    assert np.array_equal(actual.identifiers[actual.vertex_indices], names[order])
    assert np.allclose(actual.momenta.values, expected.momenta.values[order], rtol=0, atol=1e-7)
    assert np.allclose(fk.fit_vertices([x[2] for x in tracks]).mass.value, expected.mass.value[2])


def test_double_charge_doubles_momentum(tracks):
    single, double = (fk.fit_vertices(tracks, charge=charge) for charge in (1, 2))
    assert np.allclose(double.momentum.value, 2 * single.momentum.value)
    assert fk.fit_vertices(tracks, charge=[2, None]).charge.tolist() == [1] * 6


@pytest.mark.parametrize("charge", [-1, 1])
@pytest.mark.parametrize("opening_angle", [0.02, 0.1, 0.5])
def test_seed_selects_true_crossing(charge, opening_angle):
    position, phi = np.array([-150.0, 1.0, 60.0]), np.pi - 0.01
    momenta = [(phi + opening_angle, 1.2, charge * 2.0), (phi - opening_angle, 1.25, -charge * 1.5)]
    vertices = fk.fit_vertices(build_exact_tracks(position, momenta), field=FIELD)
    assert np.allclose(vertices.values[0], position, rtol=0, atol=1e-6)


def test_single_track_with_beam_spot_matches_weighted_mean():
    beam_spot = fk.Estimate({"x": 0, "y": 0.01, "z": 0}, errors=[1e-9, 0.01, 50])
    track = [[0.05, 2.0, 0, np.pi / 2, 0.5]], np.diag(ERRORS**2)
    vertices = fk.fit_vertices(track, field=FIELD, beam_spot=beam_spot)
    assert vertices.values[0, 1] == pytest.approx(np.average([0.05, 0.01], weights=[1, 4]))
    assert vertices.errors[0, 1] == pytest.approx((0.02**-2 + 0.01**-2) ** -0.5)
    assert vertices.chi2[0] == pytest.approx(0.04**2 / 5e-4 + 2**2 / (50**2 + 0.03**2))
    assert vertices.p_value[0] == pytest.approx(np.exp(-vertices.chi2[0] / 2))


def test_failed_vertices_have_reasons_and_affect_no_other():
    values, covariances = build_exact_tracks([1, 2, 3], [(0.3, 1.0, 0.5), (1.0, 2.0, -0.5)] * 6)
    values[2, 0], covariances[4, 1, 1], values[7] = np.nan, -1, values[6]
    origins = np.zeros((7, 3))
    origins[4] = np.nan
    identifiers = [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6]
    vertices = fk.fit_vertices((values, covariances), identifiers, field=FIELD, origin=origins)
    assert np.allclose(vertices.values[0], [1, 2, 3])
    assert vertices.valid.tolist() == [True] + [False] * 6
    causes = ["not finite", "semi-definite", "parallel", "origin", "two compatible tracks"]
    assert all(cause in reason for cause, reason in zip(causes, vertices.reason[1:], strict=False))
    for array in (vertices.values, vertices.errors, vertices.chi2, vertices.mass.value, vertices.charge):
        assert np.isnan(array[1:]).all()
    assert np.isnan(vertices[1].values["x"])
    assert np.isnan(vertices.momenta.values[2:]).all()
    assert len(vertices.to_dataset()) == 1
    assert repr(vertices).startswith("7 vertices, 1 valid")


def test_empty_input_gives_empty_result(tracks):
    for vertices in (
        fk.fit_vertices(tracks)[:0],
        fk.fit_vertices((np.empty((0, 5)), np.empty((0, 5, 5))), [], field=FIELD),
    ):
        assert (vertices.errors.shape, vertices.parent.values.shape) == ((0, 3), (0, 6))
        assert vertices.mass.value.shape == vertices.momenta["phi"].value.shape == (0,)


def test_selection_and_tables_keep_values(tracks):
    vertices = fk.fit_vertices(tracks, origin=(0, 0, 0), pointing=True)
    selection, data = vertices[[4, 1, 1]], vertices.to_dataset()
    assert selection.identifiers.tolist() == [4, 1, 1]
    assert np.allclose(selection.decay_time.error, data["decay_time_error"][[4, 1, 1]])
    assert np.allclose(selection[0].covariance.matrix, vertices[-2].covariance.matrix)
    assert np.array_equal(vertices.to_pandas()["mass"], vertices.mass.value)
    assert len(vertices[vertices.mass.value > D0]) == np.count_nonzero(data["mass"] > D0)


def test_result_is_independent_of_later_changes_to_input():
    values, covariances = build_exact_tracks([1, 2, 3], [(0.3, 1.0, 0.5), (1.0, 2.0, -0.5)])
    masses, origin = np.array([KAON, PION]), np.zeros(3)
    vertices, expected = (
        fk.fit_vertices((values, covariances), field=FIELD, mass=masses, origin=origin) for _ in range(2)
    )
    time = expected.decay_time.value
    values[:], masses[:], origin[:] = 1, 1, 1
    assert vertices.decay_time.value == time


def test_saved_and_pickled_vertices_equal_original(tracks, tmp_path):
    beam_spot = (0, 0, 0), np.eye(3)
    parents = fk.fit_vertices(tracks, origin=(0, 0, 0), pointing=True, parent_mass=D0)
    cases = [parents[[3, 1, 1]], fk.fit_vertices([parents, tracks[0]])]
    cases.append(fk.fit_vertices(tracks[0], list("babbab"), beam_spot=beam_spot, outlier_chi2=12))
    fk.save(tmp_path / "vertices.json", cases=cases)
    for copies in (fk.load(tmp_path / "vertices.json")["cases"], pickle.loads(pickle.dumps(cases))):
        for copy, original in zip(copies, cases, strict=True):
            assert copy.identifiers.tolist() == original.identifiers.tolist()
            assert np.allclose(copy.weights, original.weights)
            assert np.allclose(copy.to_pandas().iloc[:, :-2], original.to_pandas().iloc[:, :-2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vertex": [[0, 1], [0, 1]]}, "identifier for each of 6 tracks, but has 2"),
        ({"vertex": [0] * 12}, "2 items, so vertex needs an entry for each"),
        ({"vertex": [np.full(6, 0.5)] * 2}, "exact integers"),
        ({"mass": -1}, "mass must be finite and not negative"),
        ({"mass": [np.ones(4), 1]}, r"one per track \(6\)"),
        ({"parent_mass": 0.5}, "must exceed the sum of the masses"),
        ({"parent_mass": D0, "outlier_chi2": 9}, "cannot be combined"),
        ({"outlier_chi2": -1}, "outlier_chi2"),
        ({"pointing": True}, "production point as origin"),
        ({"origin": np.zeros((4, 3))}, r"one per vertex \(6\)"),
        ({"origin": (0, np.nan, 0)}, "origin needs finite values"),
        ({"beam_spot": (0, 0, 0)}, "3 × 3 covariance"),
        ({"beam_spot": ((0, 0, 0), -np.eye(3))}, "positive semi-definite"),
        ({"beam_spot": fk.Estimate({"x": 0}, errors=[1])}, r"lacks \['y', 'z'\]"),
        ({"field": 2}, "fit_vertices: field"),
    ],
)
def test_invalid_argument_raises(tracks, arguments, message):
    with pytest.raises(fk.InputError, match=message):
        fk.fit_vertices(tracks, **arguments)


def test_invalid_tracks_raise(tracks):
    vertices = fk.fit_vertices(tracks)
    cases = {
        "Pass field=": lambda: fk.fit_vertices((tracks[0].perigee.values, np.eye(5))),
        "pair": lambda: fk.fit_vertices(tracks[0].perigee.values, field=FIELD),
        "lacks": lambda: fk.fit_vertices(tracks[0].smoothed, field=FIELD),
        r"lengths \[6, 2\]": lambda: fk.fit_vertices([tracks[0], tracks[1][:2]]),
        "its own mass": lambda: fk.fit_vertices([vertices, tracks[0]], mass=PION),
        "pass the Vertices": lambda: fk.fit_vertices(vertices.parent, field=FIELD),
        "Pass origin=": lambda: vertices.decay_time,
    }
    for message, call in cases.items():
        with pytest.raises(fk.InputError, match=message):
            call()


def test_perigees_of_a_fit_supply_its_mass_and_field():
    detector, masses = fk.Detector(build_barrel().layers, FIELD), [0.493677, 0.938272]
    tracks = fk.fit_tracks(detector, detector.simulate(2.0, [0, 1], mass=masses, seed=7).hits, masses)
    momenta = np.hypot(2, masses).sum(), 4 * np.cos(0.5)
    mass = fk.fit_vertices(tracks.perigee).mass
    assert abs(mass.value[0] - np.sqrt(momenta[0] ** 2 - momenta[1] ** 2)) < 3 * mass.error[0]
    with pytest.raises(fk.InputError, match=r"\(0, 0, -2\) T, but tracks were fitted in \(0, 0, 2\)"):
        fk.fit_vertices(tracks.perigee, field=(0, 0, -2))
