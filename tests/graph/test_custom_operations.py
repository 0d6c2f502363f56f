"""Operations that users add to the table at run time."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import fitkit as fk
from fitkit.engine import Evaluator
from fitkit.graph import elementary
from fitkit.graph.expression import OPERATIONS, Operation, apply

BELL = Operation(
    numpy=lambda x: np.exp(-x * x),
    partials=lambda result, x: (-2 * x * result,),
    lowering=lambda x: elementary.exp(-(x * x)),
)


@pytest.fixture
def bell_path(tmp_path, monkeypatch):
    path = tmp_path / "bell.json"
    fk.save(path, number=1.0)  # imports the codecs before the operation exists
    monkeypatch.setitem(OPERATIONS, "bell", BELL)
    fk.save(path, formula=apply("bell", fk.Parameter("mean", 1.0)))
    return path


@pytest.mark.parametrize("executor", ["numpy", "compiled"])
def test_loaded_custom_operation_matches_closed_form(bell_path, executor):
    formula = fk.load(bell_path)["formula"]
    (mean,) = formula.args
    evaluator = Evaluator([formula], [mean], by=[mean], order=2).force(executor)
    assert str(formula) == "bell(mean)"
    assert evaluator([1.0]) == pytest.approx([1 / np.e, -2 / np.e, 2 / np.e], rel=1e-14)


def test_custom_operation_keeps_payload_and_may_shadow_file_type(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "Gaussian", Operation(lambda c, x: c[0] * x + c[1]))
    formula = apply("Gaussian", fk.Observable("x"), payload=(2.0, 3.0))
    fk.save(tmp_path / "line.json", formula=formula)
    assert fk.load(tmp_path / "line.json")["formula"] is formula


def test_load_reports_unregistered_operation(bell_path, monkeypatch):
    monkeypatch.delitem(OPERATIONS, "bell")
    with pytest.raises(fk.InputError, match=r"OPERATIONS\['bell'\] before fk.load"):
        fk.load(bell_path)


@pytest.mark.parametrize("change", [{"of": [1.0, 2.0]}, {"of": []}, {"payload": [1]}, {"name": "call"}])
def test_load_rejects_malformed_custom_operation(bell_path, change):
    content = json.loads(bell_path.read_text())
    content["entries"][-1] |= change
    bell_path.write_text(json.dumps(content))
    with pytest.raises(fk.InputError, match="custom operation"):
        fk.load(bell_path)


def test_expressions_work_when_all_imports_are_lazy():
    script = (
        "import numpy as np; from fitkit.graph.parameter import Parameter\n"
        "formula = np.sqrt(Parameter('a', 4.0)); print(formula, formula.value)"
    )
    command = [sys.executable, "-X", "lazy_imports=all", "-c", script]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["sqrt(a)", "2.0"]


def test_redefined_operation_replaces_cached_results(monkeypatch):
    x, slope = fk.Observable("x", 0, 1), fk.Parameter("slope", 1.0)
    points, models = fk.Points([0.0, 1.0, 2.0], [0.0, 6.0, 12.0], 1.0), []
    for factor in 2.0, 3.0:
        operation = Operation(
            lambda v, f=factor: f * v, lambda _, v, f=factor: (f,), lambda v, f=factor: v * f
        )
        monkeypatch.setitem(OPERATIONS, "multiple", operation)
        models.append(curve := apply("multiple", slope * x))
        assert fk.fit(curve, points).values["slope"] == pytest.approx(6 / factor)
        assert fk.Generic(1 + curve, x).pdf(0.0) == pytest.approx(1 / (1 + factor / 2))
        assert pickle.loads(pickle.dumps(curve)).op == curve.op == "multiple"
