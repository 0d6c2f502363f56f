"""A small model in each workspace format, and the means to write and to corrupt them."""

import copy
import json

import numpy as np
import uproot

import fitkit as fk

EDGES = np.array([0.0, 1.0, 3.0])


def build_modifier(name, modifier_type, data=None):
    return {"name": name, "type": modifier_type, "data": data}


def build_pyhf_document():
    signal = [build_modifier("mu", "normfactor"), build_modifier("lumi", "lumi")]
    top = [
        build_modifier("scale", "normsys", {"hi": 1.1, "lo": 0.8}),
        build_modifier("scale", "histosys", {"hi_data": [55, 62], "lo_data": [46, 57]}),
        build_modifier("stat", "staterror", [3, 0]),
    ]
    fakes = [build_modifier("stat", "staterror", [4, 0]), build_modifier("fakes", "shapesys", [2, 5])]
    control = [build_modifier("free", "shapefactor"), build_modifier("stat", "staterror", [2])]
    samples = [("signal", [5, 10], signal), ("top", [50, 60], top), ("fakes", [10, 20], fakes)]
    lumi = {"name": "lumi", "auxdata": [1], "sigmas": [0.02], "inits": [1], "bounds": [[0.5, 1.5]]}
    return {
        "channels": [
            {"name": "SR", "samples": [{"name": n, "data": d, "modifiers": m} for n, d, m in samples]},
            {"name": "CR", "samples": [{"name": "top", "data": [100], "modifiers": control}]},
        ],
        "observations": [{"name": "CR", "data": [90]}, {"name": "SR", "data": [70, 101.5]}],
        "measurements": [
            {"name": "first", "config": {"poi": "mu", "parameters": [lumi, {"name": "absent"}]}},
            {"name": "second", "config": {"poi": "mu", "parameters": [lumi | {"fixed": True}]}},
        ],
        "version": "1.0.0",
    }


def build_hs3_document(distributions, data=None, functions=(), **values):
    """Build a document whose likelihood has the first distribution. A value in a list is constant."""
    axes = [{"name": "x", "min": 1, "max": 5}]
    parameters = [
        {"name": name, "value": float(np.ravel(value)[0]), "const": isinstance(value, list)}
        for name, value in values.items()
    ]
    return {
        "distributions": list(distributions),
        "functions": list(functions),
        "data": [{"name": "data", **(data or {"type": "unbinned", "axes": axes, "entries": [[2], [3.5]]})}],
        "likelihoods": [{"name": "L", "distributions": [distributions[0]["name"]], "data": ["data"]}],
        "parameter_points": [{"name": "default_values", "parameters": parameters}],
    }


def read_document(directory, document, **options):
    (directory / "model.json").write_text(json.dumps(document))
    return fk.read_workspace(directory / "model.json", **options)


def write_histograms(path, **histograms):
    """Write each list of contents, or tuple of contents and errors, on `EDGES`."""
    with uproot.recreate(path) as file:
        for name, value in histograms.items():
            counts, errors = np.array(value if isinstance(value, tuple) else (value, np.sqrt(value)), float)
            file[name] = fk.Histogram(counts, EDGES, errors**2)


def compute_deviance(counts, expected):
    counts, expected = np.asarray(counts, float), np.asarray(expected, float)
    return 2 * np.sum(expected - counts + counts * np.log(np.where(counts > 0, counts / expected, 1)))


def corrupt_document(document, rng):
    """Return a copy in which one random value is removed, repeated or replaced."""
    document, locations = copy.deepcopy(document), []
    pending = [document]
    while pending:
        container = pending.pop()
        for key in container if isinstance(container, dict) else range(len(container)):
            locations.append((container, key))
            pending += [container[key]] if isinstance(container[key], dict | list) else []
    (container, key), (source, source_key) = (locations[k] for k in rng.integers(len(locations), size=2))
    values = [
        None,
        True,
        0,
        -1,
        1e300,
        1e-300,
        10**30,
        "",
        "x",
        [],
        [[]],
        {},
        copy.deepcopy(source[source_key]),
    ]
    match rng.integers(6):
        case 0:
            del container[key]
        case 1 if isinstance(container, list):
            container.append(container[key])
        case _:
            container[key] = values[rng.integers(len(values))]
    return document


def corrupt_words(words, rng):
    """Return a copy of `words` in which a random one is removed or replaced."""
    replacements = [
        "",
        "0",
        "-1",
        "1e300",
        "1e-300",
        "nan",
        "*",
        "-",
        "[",
        "1/0",
        "\n",
        str(rng.choice(words)),
    ]
    index = rng.integers(len(words))
    return [*words[:index], replacements[rng.integers(len(replacements))], *words[index + 1 :]]


def count_rejections(read, trial_count):
    """Call `read(rng)` repeatedly, where any exception other than `InputError` fails the test."""
    rng, rejection_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        try:
            read(rng)
        except fk.InputError:
            rejection_count += 1
    return rejection_count
