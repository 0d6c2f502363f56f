"""Files saved by released versions load completely. The fixtures must never be regenerated."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from saved_objects import compute_fingerprint

import fitkit as fk
from fitkit.pdfs.convolution import interpolation

OBJECT_COUNTS = {"release_0_2_0.json": 140, "release_0_3_0.json": 190}
#: The stored values of these objects include a quadrature error of 7e-9 from the rule with segments.
CONVOLVED_NAMES = {"convolution", "convolved probability", "density of convolution", "sliced sum"}
for_each_release = pytest.mark.parametrize(
    "path", [Path(__file__).with_name(name) for name in OBJECT_COUNTS], ids=OBJECT_COUNTS
)


class Rayleigh(fk.PDF):
    r: fk.Observable
    sigma: fk.Argument

    def shape(self, r):
        return r * np.exp(-0.5 * (r / self.sigma) ** 2)


def doubled(x):
    """The fixture refers to this function by name."""
    return 2 * x


CUSTOM_CODE = [Rayleigh, doubled]


def count_entry_keys(path):
    entries = json.loads(path.read_text(encoding="utf-8"))["entries"]
    return Counter((entry["type"], key) for entry in entries for key in entry)


def assert_fingerprints_close(objects, expected, names, rtol):
    for name in names:
        actual = compute_fingerprint(objects[name])
        np.testing.assert_allclose(actual, expected[name], rtol=rtol, atol=1e-11, err_msg=name)


@pytest.fixture
def segment_rule(monkeypatch):
    """Select the rule with segments, which is the fallback for convolutions that are not smooth."""
    monkeypatch.setattr(interpolation, "predict_layout", lambda *_: (None, None))
    interpolation._get_layout_cache.cache_clear()
    yield
    interpolation._get_layout_cache.cache_clear()


@for_each_release
def test_released_file_reproduces_stored_values(path):
    objects = fk.load(path, custom=CUSTOM_CODE)
    expected = objects.pop("expected numbers")
    assert expected.keys() == objects.keys() and len(objects) == OBJECT_COUNTS[path.name]
    if "bootstrap" in objects:
        objects["bootstrap"] = objects["bootstrap"].estimate
    assert_fingerprints_close(objects, expected, objects.keys() - CONVOLVED_NAMES, rtol=1e-9)
    assert_fingerprints_close(objects, expected, objects.keys() & CONVOLVED_NAMES, rtol=1e-7)


@for_each_release
def test_released_convolution_equals_closed_form(path):
    loaded = fk.load(path, custom=CUSTOM_CODE)["convolution"]
    expected = fk.Voigtian(*loaded.observables, 5.1, 1.0, 0.9)
    np.testing.assert_allclose(compute_fingerprint(loaded), compute_fingerprint(expected), rtol=1e-9)


@for_each_release
@pytest.mark.usefixtures("segment_rule")
def test_segment_rule_reproduces_stored_convolutions(path):
    objects = fk.load(path, custom=CUSTOM_CODE)
    names = objects.keys() & CONVOLVED_NAMES
    assert len(names) >= 3
    assert_fingerprints_close(objects, objects["expected numbers"], names, rtol=1e-9)


@for_each_release
def test_released_file_keeps_every_key_when_saved_again(path, tmp_path):
    fk.save(tmp_path / "saved.json", custom=CUSTOM_CODE, **fk.load(path, custom=CUSTOM_CODE))
    assert not count_entry_keys(path) - count_entry_keys(tmp_path / "saved.json")
