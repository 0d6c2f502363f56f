import copy
import json
import os
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pytest

import fitkit as fk
from fitkit.storage import files

x, a = fk.Observable("x", 0, 10), fk.Parameter("a", 1.0)
OBSERVABLE = {"type": "Observable", "name": "x", "low": 0, "high": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.json"


def write_document(path, entries, **changes):
    document = {"format": "fitkit", "version": 1, "objects": {"last": {"ref": len(entries) - 1}}}
    path.write_text(json.dumps({**document, "entries": entries, **changes}))


class Gaussian(fk.Gaussian):
    """A user-defined class with the name of a built-in one."""


def build_cyclic_list():
    items = []
    items.append(items)
    return items


def build_nested_model(depth):
    model = fk.Uniform(x)
    for _ in range(depth):
        model = fk.Mixture([model], [])
    return model


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: 5 * Gaussian(x, 1, 1), "PDF class Gaussian"),
        (lambda: fk.Generic(fk.Function(np.ones_like, x), x), "function 'ones_like'"),
        (lambda: fk.fit(fk.CustomCost(lambda a: a**2, [a])), "function '<lambda>'"),
        (lambda: {"inner": [{1, 2}]}, "type set"),
        (lambda: np.ones(2, complex), "complex128"),
        (lambda: np.ma.masked_equal([1, 2], 2), "MaskedArray"),
        (lambda: pickle.loads(pickle.dumps(fk.Voigtian(x, a, 1, 1).density)), "derive the formula again"),
        (lambda: build_nested_model(40), "nested more than 32"),
        (build_cyclic_list, "nested more than 32"),
        (lambda: fk.KalmanFilter(fk.StateSpace([a], measurement_noise=1)), "type KalmanFilter"),
    ],
)
def test_save_rejects_unsupported_object_and_preserves_file(path, factory, message):
    fk.save(path, run=7)
    with pytest.raises(fk.InputError, match=f"Cannot save 'invalid'.*{message}"):
        fk.save(path, valid=a, invalid=factory())
    assert fk.load(path) == {"run": 7} and list(path.parent.iterdir()) == [path]


def test_save_rejects_undecodable_object(path):
    with pytest.raises(fk.InputError, match=r"'Parameter' 'b'.*'unit' cannot be int"):
        fk.save(path, b=fk.Parameter("b", unit=5))
    assert not path.exists()


def test_save_preserves_existing_file_on_full_disk(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    fk.save(path, value=1)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fk.save(path, value=2)
    assert fk.load(path) == {"value": 1} and list(path.parent.iterdir()) == [path]


def test_save_preserves_symlink_and_permissions(path):
    fk.save(path, value=1)
    path.chmod(0o640)
    (link := path.with_name("link.json")).symlink_to(path)
    fk.save(link, value=2, path="a name like any other")
    assert fk.load(path)["value"] == 2 and link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_size_limit_applies_to_save_and_load(path, monkeypatch):
    fk.save(path, values=np.zeros(1000))
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 5000)
    for attempt in (lambda: fk.load(path), lambda: fk.save(path, values=np.ones(1000))):
        with pytest.raises(fk.InputError, match="over the limit of 5,000"):
            attempt()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_accepts_reformatted_json(path, encoding):
    fk.save(path, mass=fk.Parameter("μ", 2.0))
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True, ensure_ascii=False)
    path.write_text(text.replace("2.0", "2"), encoding=encoding, newline="\r\n")
    assert repr(fk.load(path)["mass"]) == "Parameter('μ', 2.0)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ("x,y\n1,2\n", "Dataset.read"),
        ('{"format": "fitkit", "version": 1, "objects": {"a": {"re', "truncated"),
        ('{"format": "fitkit", "version": 1, "version": 1}', "repeated"),
        ("[" * 1_000_000, "nested more than 32"),
        ('{"mass": 3}', "not written by fk.save"),
        ('{"format": "fitkit", "version": 2}', "newer format version 2"),
        ('{"format": "fitkit", "version": "1", "objects": {}, "entries": []}', "damaged"),
    ],
    ids=range(8),
)
def test_load_rejects_foreign_file(path, text, message):
    path.write_text(text)
    with pytest.raises(fk.InputError, match=f"fit.json: .*{message}"):
        fk.load(path)


def build_doubling_entries(depth):
    sums = [{"type": "Mixture", "pdfs": [{"ref": k}] * 2, "fractions": [0.5]} for k in range(1, depth)]
    return [OBSERVABLE, {"type": "Uniform", "x": {"ref": 0}}, *sums]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"type": "print", "end": "code ran"}], "unknown type 'print'"),
        ([{"type": "library function", "library": "builtins", "name": "print"}], "not an elementwise"),
        ([{"type": "library function", "library": "numpy", "name": "load"}], "not an elementwise"),
        ([{"type": "array", "dtype": "|O", "shape": [1], "base64": "AAAAAAAAAAA="}], "not a supported dtype"),
        ([{"type": "array", "dtype": "<f8", "shape": [1], "base64": "AAAAAAAAAAA=", "crc32": 1}], "checksum"),
        ([{"type": "array", "dtype": "<f8", "shape": [10**12], "values": [1]}], "1 values"),
        ([{"type": "array", "dtype": "<f8", "shape": [10**12, 0], "values": []}], "not a valid array shape"),
        ([{"type": "exp", "of": [{"ref": 0}]}], "reference to an earlier entry"),
        ([{"type": "exp", "of": [1, 2]}], "1 operands"),
        ([{"type": "Parameter", "name": "a", "value": "1"}], "'value' cannot be str"),
        ([{"type": "Parameter", "name": "a", "value": 1, "fxed": True}], "'fxed'"),
        (
            [{"type": "Parameter", "name": "a", "value": json.loads("[" * 40 + "]" * 40)}],
            "nested more than 32",
        ),
        (build_doubling_entries(60), "100,000 components"),
    ],
)
def test_load_rejects_invalid_entry(path, entries, message, capsys):
    write_document(path, entries)
    with pytest.raises(fk.InputError, match=f"(?i)entry \\d+.*{message}"):
        fk.load(path)
    assert not capsys.readouterr().out


def extract_dependencies(entries, index):
    """Return entry `index` and its dependencies, renumbered."""
    order = {}

    def renumber_references(value):
        if isinstance(value, dict) and "ref" in value:
            if value["ref"] not in order:
                entry = renumber_references(entries[value["ref"]])
                order[value["ref"]] = len(order), entry
            return {"ref": order[value["ref"]][0]}
        if isinstance(value, dict):
            return {key: renumber_references(part) for key, part in value.items()}
        return list(map(renumber_references, value)) if isinstance(value, list) else value

    renumber_references({"ref": index})
    return [entry for _, entry in order.values()]


def iterate_json_locations(value):
    for key in list(value) if isinstance(value, dict) else range(min(len(value), 3)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iterate_json_locations(value[key])


def generate_corrupt_entries(count, seed):
    rng, document = random.Random(seed), json.loads(Path(__file__).with_name("version_1.json").read_text())
    roots = [value["ref"] for value in document["objects"].values() if "ref" in value]
    samples = [extract_dependencies(document["entries"], root) for root in roots]
    invalid_values = [
        None,
        True,
        -1,
        0,
        2.5,
        10**30,
        "",
        "x",
        [],
        [[]],
        {},
        {"float": "nan"},
        {"map": [[1, 2]]},
    ]
    invalid_values += sorted({entry["type"] for entry in document["entries"]})[::8]
    for _ in range(count):
        entries = copy.deepcopy(rng.choice(samples))
        container, key = rng.choice(
            list(iterate_json_locations(rng.choice([entries[-1], rng.choice(entries)])))
        )
        if rng.random() < 0.2:
            del container[key]
        else:
            container[key] = (
                rng.choice(invalid_values) if rng.random() < 0.6 else {"ref": rng.randrange(len(entries))}
            )
        yield entries


def test_random_corruption_raises_input_error_or_loads(path):
    rejection_count = 0
    for entries in generate_corrupt_entries(400, seed=1):
        write_document(path, entries)
        try:
            with warnings.catch_warnings(action="ignore"):
                saved = fk.load(path)
        except fk.InputError:
            rejection_count += 1
        else:
            assert repr(saved["last"])
    assert 250 < rejection_count < 400


@pytest.mark.parametrize(
    "consumer_entries", [[], [{"type": "Exponential", "x": {"ref": 0}, "slope": {"ref": 3}}]]
)
def test_load_rejects_unreduced_column(path, consumer_entries):
    values = {"type": "array", "dtype": "<f8", "shape": [2], "values": [1.0, 2.0]}
    column = {"type": "column", "table": {"ref": 1}, "name": "c", "values": {"ref": 2}}
    write_document(path, [OBSERVABLE, {"type": "table", "name": "t"}, values, column, *consumer_entries])
    with pytest.raises(fk.InputError, match=r"damaged.*not summed over"):
        fk.load(path)


@pytest.mark.parametrize("name", ["events.root", "events.CSV"])
def test_save_rejects_data_file_suffix(tmp_path, name):
    (tmp_path / name).write_text("data")
    with pytest.raises(fk.InputError, match="writes JSON"):
        fk.save(tmp_path / name, a=a)
    assert (tmp_path / name).read_text() == "data"
