"""One external measurement counts once, and independent measurements with equal numbers count separately."""

import copy
import json
import pickle

import numpy as np
import pytest

import fitkit as fk

X = fk.Observable("x", 0, 1)
DATA = {"a": fk.Histogram([100], [0, 1]), "b": fk.Histogram([100], [0, 1])}
#: Each has the same Fisher information, 1 / 100, on n = 100 as each channel.
CONSTRAINT_BUILDERS = [
    lambda n: fk.Constraint(n, 100, 10),
    lambda n: fk.Constraint(3 * n, 300, 30),
    lambda n: fk.PoissonConstraint(n, 100),
    lambda n: fk.LogNormalConstraint(n, 100, np.exp(0.1)),
]


def count_measurements(first, second):
    joined = second.replace(n=first.parameters[0])
    result = fk.fit(fk.Simultaneous({"a": first, "b": joined}), DATA)
    summed = fk.fit(fk.BinnedNLL(first, DATA["a"]) + fk.BinnedNLL(joined, DATA["b"]))
    assert summed.errors["n"] == pytest.approx(result.errors["n"])
    return 100 / result.errors["n"] ** 2 - 2


def save_and_load(path, item, *, has_origins=True):
    fk.save(path, item=item)
    if not has_origins:
        document = json.loads(path.read_text(encoding="utf-8"))
        for entry in document["entries"]:
            entry.pop("origin", None)
        path.write_text(json.dumps(document), encoding="utf-8")
    return fk.load(path)["item"]


def build_model(build_constraint):
    n = fk.Parameter("n", 90)
    return (n * fk.Uniform(X)).constrained(build_constraint(n))


@pytest.mark.parametrize("build_constraint", CONSTRAINT_BUILDERS)
def test_copies_count_once_and_equal_measurements_twice(build_constraint, tmp_path):
    model, independent = build_model(build_constraint), build_model(build_constraint)
    for duplicate in (
        copy.deepcopy,
        lambda item: pickle.loads(pickle.dumps(item)),
        lambda item: save_and_load(tmp_path / "model.json", item),
    ):
        assert count_measurements(model, duplicate(model)) == pytest.approx(1, abs=1e-4)
        assert count_measurements(duplicate(model), duplicate(model)) == pytest.approx(1, abs=1e-4)
        assert count_measurements(duplicate(model), duplicate(independent)) == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize("build_constraint", CONSTRAINT_BUILDERS)
def test_equal_constraints_from_two_old_files_are_ambiguous(build_constraint, tmp_path):
    model = build_model(build_constraint)
    first, second = (save_and_load(tmp_path / f"{k}.json", model, has_origins=False) for k in "ab")
    with pytest.raises(fk.InputError, match=r"constraint .* files of fitkit 0\.2\.0"):
        count_measurements(first, second)
    (duplicate,), (n,) = second.constraints, first.parameters
    for replacement, count in [(first.constraints[0], 1), (build_constraint(n), 2)]:
        resolved = second.replace({duplicate: replacement}, n=n)
        assert count_measurements(first, resolved) == pytest.approx(count, abs=1e-4)


def test_equal_constraints_within_one_old_file_are_independent(tmp_path):
    n = fk.Parameter("n", 90)
    models = [(n * fk.Uniform(X)).constrained(fk.Constraint(n, 100, 10)) for _ in range(2)]
    loaded = save_and_load(tmp_path / "models.json", models, has_origins=False)
    assert count_measurements(*loaded) == pytest.approx(2, abs=1e-4)


def test_constraints_from_one_estimate_count_once():
    a, b, matrix = fk.Parameter("a"), fk.Parameter("b"), np.array([[4, 1.2], [1.2, 1]])
    estimate = fk.Estimate({"a": 1, "b": 2}, covariance=matrix)
    result = fk.fit(sum(fk.Constraint.from_estimate(estimate, subset) for subset in ([b], [a, b], [a])))
    np.testing.assert_allclose(result.covariance.matrix, matrix, rtol=1e-6)
    assert dict(result.values) == pytest.approx({"a": 1, "b": 2})


def test_partial_replacement_counts_shared_quantity_once(tmp_path):
    a, b, c = (fk.Parameter(name, 0.5) for name in "abc")
    constraint = fk.Constraint([a, b], [1, 2], covariance=[[4, 1.2], [1.2, 1]])
    first = fk.Uniform(X).constrained(constraint)
    cost = fk.BinnedNLL(first, DATA["a"]) + fk.BinnedNLL(first.replace(a=c), DATA["b"])
    # a and c are independent given b, so their covariance is 1.2² / 1.
    expected = [[4, 1.2, 1.44], [1.2, 1, 1.2], [1.44, 1.2, 4]]
    for variant in (cost, cost + constraint, save_and_load(tmp_path / "cost.json", cost)):
        result = fk.fit(variant)
        np.testing.assert_allclose(result.covariance.matrix, expected, rtol=1e-6)
        assert dict(result.values) == pytest.approx({"a": 1, "b": 2, "c": 1})


def test_toys_of_copied_model_share_constraint_draw():
    model = build_model(CONSTRAINT_BUILDERS[0])
    cost = fk.BinnedNLL(model, DATA["a"])
    copied = copy.deepcopy(model).replace(n=model.parameters[0])
    original, refitted = (fk.toys(cost, 5, seed=1, fit=fit).values["n"] for fit in (None, copied))
    np.testing.assert_allclose(refitted, original, rtol=1e-4)
