import subprocess
import sys

import attrs
import numpy as np
import pytest

import fitkit as fk
from fitkit.graph import Array
from fitkit.storage.codec import Key, RecordCodec


@attrs.frozen
class Scan:
    labels: tuple
    grid: Array
    covariance: Array
    level: float


CODEC = RecordCodec(
    "Scan",
    Scan,
    labels=Key(tuple[str, ...], shape=("n",)),
    points=Key(Array, "grid", shape=("*batch", "n")),
    covariance=Key(Array, shape=("*batch", "n", "n")),
    level=Key(float, default=1.0),
)
VALUES = {"labels": ["a", "b"], "points": np.zeros((3, 2)), "covariance": np.zeros((3, 2, 2))}


def test_record_codec_maps_keys_to_attributes_and_omits_defaults():
    scan = CODEC.decode_object(VALUES)
    assert (scan.labels, scan.grid.shape, scan.level) == (("a", "b"), (3, 2), 1.0)
    assert CODEC.encode_object(scan).arguments.keys() == VALUES.keys()
    assert CODEC.encode_object(attrs.evolve(scan, level=2.0)).arguments["level"] == 2.0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (VALUES | {"grid": 1}, "key 'grid' is not one of"),
        ({"labels": []}, "required key 'points'"),
        (VALUES | {"level": "1"}, "'level' cannot be str"),
        (VALUES | {"labels": ["a", 2]}, "'labels' cannot be list"),
        (VALUES | {"points": np.zeros((3, 2), int)}, "'points' cannot be ndarray"),
        (VALUES | {"labels": ["a"]}, r"'points' has the shape \(3, 2\)"),
        (VALUES | {"points": np.zeros(2)}, "'covariance' has the shape"),
        (VALUES | {"covariance": np.zeros(2)}, "'covariance' has the shape"),
    ],
)
def test_record_codec_rejects_invalid_keys_types_and_shapes(values, message):
    with pytest.raises(fk.InputError, match=message):
        CODEC.decode_object(values)


def test_frozendict_is_saved_as_dict(tmp_path):
    fk.save(tmp_path / "notes.json", notes=frozendict(run=7, cuts=frozendict(pt=2.5)))
    assert fk.load(tmp_path / "notes.json")["notes"] == {"run": 7, "cuts": {"pt": 2.5}}


def test_save_and_load_work_with_lazy_imports(tmp_path):
    script = """
import sys, fitkit as fk
fk.save(sys.argv[1], result=fk.fit(fk.Constraint(fk.Parameter("a"), 2, 1)), data=fk.Dataset({"x": [3]}))
saved = fk.load(sys.argv[1])
print(saved["result"].values["a"], saved["data"]["x"][0])
"""
    output = subprocess.check_output([sys.executable, "-X", "lazy_imports=all", "-c", script, tmp_path / "a"])
    assert list(map(float, output.split())) == pytest.approx([2, 3])
