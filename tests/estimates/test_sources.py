import numpy as np
import pytest
from pytest import approx

import fitkit as fk


def build_points(**uncertainties):
    return fk.Points([1, 2, 3], [4, 5, 6], **uncertainties)


def test_source_covariances_are_summed():
    neighbours = np.array([[1, 0.5, 0], [0.5, 1, 0.5], [0, 0.5, 1]])
    sources = {
        "stat": [1, 0, 2],
        "tilt": fk.Source([-1, 0, 1], correlation=1),
        "half": fk.Source(2, correlation=0.5),
        "near": fk.Source(2, neighbours),
    }
    budget = build_points(error=1, covariance=np.ones((3, 3)), sources=sources).budget
    expected = np.array([[12, 5, 2], [5, 10, 5], [2, 5, 15]])
    assert budget.matrix == approx(expected)
    assert budget.whiten_columns(budget.whiten_columns(np.eye(3)), True) == approx(np.linalg.inv(expected))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([1, 1, 1], "takes a mapping"),
        ({"a": fk.Source(1, 1)}, "singular"),
        ({"a": [1, 0, 1]}, "row 1.*zero"),
        ({"a": [1, -1, 1]}, "source 'a'.*negative"),
        ({"a": [1, 1]}, "source 'a' must be 3 numbers"),
        ({"a": fk.Source(1, 1.5)}, "between -1 and 1"),
        ({"a": fk.Source(1, np.nan)}, "between -1 and 1"),
        ({"a": fk.Source(1, np.eye(2))}, "3 × 3"),
        ({"a": fk.Source(1, 0.5 * np.eye(3))}, "ones on the diagonal"),
        ({"a": fk.Source(1, np.tri(3))}, "asymmetric"),
        ({"large": 100, "a": fk.Source(1, -0.9)}, "source 'a' is indefinite"),
    ],
)
def test_points_reject_invalid_sources(sources, message):
    with pytest.raises(fk.InputError, match=message):
        build_points(sources=sources)
