"""The package as a whole."""

import inspect
import subprocess
import sys

import pytest

import fitkit as fk


def test_import_loads_no_heavy_library():
    heavy = {"scipy", "llvmlite", "matplotlib", "pandas", "uproot", "dask", "tqdm", "loky", "fitkit.studies"}
    script = f"import sys, fitkit; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_every_public_name_is_listed_and_documented():
    assert {"fit", "Gaussian", "toys", "KalmanTrack", "plot", "save"} <= set(fk.__all__) <= set(dir(fk))
    assert [name for name in fk.__all__ if not inspect.getdoc(getattr(fk, name))] == []


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="Gauss"):
        fk.Gauss  # noqa: B018


def test_first_fits_import_no_unused_module():
    unused = {"numpy.ma", "numpy.random", "scipy", "fitkit.pdfs.convolution", "fitkit.engine.backends.cuda"}
    unused |= {"numpy.polynomial", "fitkit.pdfs.integration.cubature", "fitkit.costs.templates.bias"}
    script = f"""if True:
        import sys, numpy as np, fitkit as fk
        x, mean = fk.Observable("x", -5, 5), fk.Parameter("mean", 0.1)
        str(fk.fit(fk.Gaussian(x, mean, 1), fk.Dataset({{"x": [-1.0, 0.5, 0.8]}})))
        assert "poor" in fk.fit(mean * x, fk.Points([0, 1, 2], [5, 1, 2], error=0.1)).message
        print(sorted({unused} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_small_fits_with_special_functions_import_neither_scipy_nor_llvm():
    script = """if True:
        import sys, numpy as np, fitkit as fk
        x, mean, edges = fk.Observable("x", -5, 5), fk.Parameter("mean", 0.1), np.linspace(-5, 5, 9)
        data = fk.Histogram([0, 1, 8, 30, 33, 9, 2, 0], edges)
        assert fk.fit(fk.Gaussian(x, mean, 1), data).goodness_of_fit().p_value > 0.01
        assert fk.fit(fk.Voigtian(x, mean, 0.2, 1), [-1.0, 0.5, 0.8]).valid
        template = fk.Template(x, fk.Histogram([0, 0, 20, 70, 60, 20, 0, 0], edges))
        assert fk.fit(fk.Parameter("s", 70) * template + fk.Parameter("b", 9) * fk.Uniform(x), data).valid
        print(sorted({"scipy", "llvmlite"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
