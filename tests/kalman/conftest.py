import json

import pytest

from fitkit.engine.recurrence.batch import force_executor
from fitkit.kalman import measured_series


@pytest.fixture(scope="session")
def reference_results(reference):
    return json.loads((reference / "kalman.json").read_text())


@pytest.fixture(params=["numpy", "table", "compiled", "numpy matrices", "compiled matrices"])
def executor(request, monkeypatch):
    """Force an executor, on unrolled scalars or on the matrix nodes of large states."""
    kind, _, uses_matrices = request.param.partition(" ")
    monkeypatch.setattr(measured_series, "_needs_matrix_nodes", lambda *arguments: bool(uses_matrices))
    with force_executor(kind):
        yield
