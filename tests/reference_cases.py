"""The reference fits to real data, and the comparison with them."""

import functools
import json

import numpy as np
import pytest

import fitkit as fk


@functools.cache
def _load_cases(reference):
    return json.loads((reference / "real" / "cases.json").read_text())


class Case:
    """One reference fit. Its parameters are attributes, at their start values and with their limits."""

    def __init__(self, reference, name):
        self.data_directory = reference / "real"
        self.tolerances = _load_cases(reference)["tolerances"]
        self.spec = next(case for case in _load_cases(reference)["cases"] if case["id"] == name)
        self.range = self.spec.get("range")
        for key, entry in self.spec["parameters"].items():
            setattr(self, key, fk.Parameter(key, entry["start"], limits=entry["limits"]))

    def assert_fit_matches(self, cost, cost_tolerance=None):
        """Fit with default settings and compare every reference value. Return the result."""
        spec, tolerances = self.spec, self.tolerances
        assert cost() == pytest.approx(
            spec["cost_at_start"], abs=cost_tolerance or tolerances["cost_at_start_absolute"]
        )
        result = fk.fit(cost)
        assert result.valid, result
        minimum_tolerance = cost_tolerance or tolerances["cost_at_minimum_absolute"]
        assert result.minimum == pytest.approx(spec["cost_at_minimum"], abs=minimum_tolerance)
        intervals = result.minos()
        for name, entry in spec["parameters"].items():
            value_tolerance = tolerances["value_in_sigma"] * entry["hesse"]
            assert result.values[name] == pytest.approx(entry["value"], abs=value_tolerance), name
            assert result.errors[name] == pytest.approx(entry["hesse"], rel=tolerances["hesse_relative"]), (
                name
            )
            offsets = [intervals[name].lower, intervals[name].upper]
            assert offsets == pytest.approx(entry["minos"], rel=tolerances["minos_relative"]), name
        correlation = result.covariance.select(list(spec["parameters"])).correlation
        np.testing.assert_allclose(correlation, spec["correlation"], atol=0.005)
        self._assert_minuit_agrees(result, intervals)
        if "null_test" in spec:
            delta_cost = fk.fit(cost, fix=spec["null_test"]["fixed"]).minimum - result.minimum
            assert delta_cost == pytest.approx(
                spec["null_test"]["cost_rise"], abs=tolerances["null_test_absolute"]
            )
        return result

    def _assert_minuit_agrees(self, result, intervals):
        """Compare the default fit with iminuit's MIGRAD and HESSE, and its MINOS for one parameter."""
        tolerances, name = self.tolerances, next(iter(self.spec["parameters"]))
        other = fk.fit(result.cost, minimiser="minuit", minos=name)
        assert other.valid and other.methods == ("MIGRAD", "HESSE", "MINOS"), other
        assert other.minimum == pytest.approx(result.minimum, abs=tolerances["cost_at_minimum_absolute"])
        for key, error in result.errors.items():
            assert other.values[key] == pytest.approx(
                result.values[key], abs=tolerances["value_in_sigma"] * error
            )
            assert other.errors[key] == pytest.approx(error, rel=tolerances["hesse_relative"]), key
        offsets = [(interval.lower, interval.upper) for interval in (other.intervals[name], intervals[name])]
        assert offsets[0] == pytest.approx(offsets[1], rel=tolerances["minos_relative"])
