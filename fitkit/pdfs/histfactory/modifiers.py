"""The modifiers of a sample. They are records, from which `yields` builds the formula."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.data import Histogram
from fitkit.errors import InputError
from fitkit.graph import Argument, Array, Expression
from fitkit.graph.expression import is_number
from fitkit.pdfs.histfactory.interpolation import (
    ADDITIVE_INTERPOLATIONS,
    NORM_INTERPOLATIONS,
    SHIFT_INTERPOLATIONS,
)
from fitkit.pdfs.model import ModelRecord

#: One value per bin: an array or a formula on its axis, a formula in the observable, or a list of scalars.
type BinArgument = Expression | Sequence[Argument]

_CONSTRAINT_TYPES = ("gaussian", "poisson")


def convert_bin_contents(source: Any) -> Array:
    """Return a copy of the contents of a one-dimensional histogram, or of a list of numbers."""
    try:
        contents = np.array(source.counts if isinstance(source, Histogram) else source, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected one number per bin or a Histogram, but got {source!r:.60}.") from error
    if contents.ndim != 1:
        raise InputError(f"Expected one number per bin, but got the shape {contents.shape}. Use np.ravel.")
    contents.flags.writeable = False
    return contents


def _convert_bin_argument(value: Any) -> Any:
    return value if isinstance(value, Expression | str) or not np.iterable(value) else tuple(value)


@attrs.frozen(eq=False)
class Modifier(ModelRecord):
    """The base of all modifiers.

    Attributes
    ----------
    parameter : Expression, float or str
        A parameter or any formula of parameters. `build_histfactory` replaces a name with a parameter.
    """

    parameter: Any

    @property
    def label(self) -> str:
        """The type and the parameter, for messages."""
        return f"{type(self).__name__}({self.parameter!s:.60})"

    @property
    def scalars(self) -> Sequence[Any]:
        """The elements of `parameter` if it is an array or a list, and otherwise `parameter` alone."""
        if isinstance(self.parameter, Expression) and self.parameter.op == "stack":
            return self.parameter.args[1:]
        return self.parameter if isinstance(self.parameter, tuple) else (self.parameter,)

    def _validate_option(self, name: str, options: Collection[str]) -> None:
        if not isinstance(value := getattr(self, name), str) or value not in options:
            raise InputError(f"{self.label}: {name} must be one of {list(options)}, but got {value!r}.")


@attrs.frozen(eq=False)
class NormFactor(Modifier):
    """Multiply every bin of a sample by a factor.

    Parameters
    ----------
    parameter : Expression, float or str
        The factor: a parameter, or any formula of parameters.

    Examples
    --------
    >>> import fitkit as fk
    >>> kappa = fk.Parameter("kappa", 3.0)
    >>> sample = fk.Sample("signal", [1, 2], [fk.NormFactor(kappa**2)])
    >>> fk.Channel(fk.Observable("x", 0, 2), [sample]).compute_yields()
    array([[ 9., 18.]])
    """


@attrs.frozen(eq=False)
class Lumi(NormFactor):
    """Multiply every bin of a sample by the luminosity, relative to its nominal value.

    Parameters
    ----------
    parameter : Expression, float or str
        The relative luminosity.
    error : float, optional
        Its standard deviation, for the Gaussian constraint about 1 that `build_histfactory` adds.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.build_histfactory({"SR": [fk.Sample("top", [5], [fk.Lumi("lumi", 0.02)])]}).constraints
    (Constraint(lumi = 1 ± 0.02),)
    """

    error: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.error is not None and not (is_number(self.error) and 0 < self.error < math.inf):
            raise InputError(f"{self.label}: error must be positive and finite, but got {self.error!r}.")


@attrs.frozen(eq=False)
class NormSys(Modifier):
    """Multiply every bin of a sample by a factor that is `down`, 1 and `up` at α = -1, 0 and +1.

    ===============  ======================================================================  =============
    `interpolation`  Between -1 and +1                                                       Outside
    ===============  ======================================================================  =============
    "code4"          the sextic that joins with two continuous derivatives                   up^α, down^-α
    "code1"          up^α above 0, down^-α below                                             the same
    "lnN"            as "code1", with a smooth exponent between -1/2 and 1/2, as in Combine  the same
    "code0"          linear on each side of 0                                                linear
    "code2"          a parabola                                                              its tangents
    ===============  ======================================================================  =============

    Parameters
    ----------
    parameter : Expression, float or str
        α.
    down, up : float
        The factors at α = -1 and +1, such as 0.9 and 1.1.
    interpolation : str, default "code4"
        The code in the table.

    Examples
    --------
    >>> import fitkit as fk
    >>> sample = fk.Sample("top", [100], [fk.NormSys(fk.Parameter("alpha", 2.0), 0.9, 1.1)])
    >>> fk.Channel(fk.Observable("x", 0, 1), [sample]).compute_yields()
    array([[121.]])
    """

    down: float
    up: float
    interpolation: str = "code4"

    def __attrs_post_init__(self) -> None:
        try:
            low = -math.inf if self.interpolation in ADDITIVE_INTERPOLATIONS else 0
            is_valid = low < self.down < math.inf and low < self.up < math.inf
            if is_valid and self.interpolation in NORM_INTERPOLATIONS:
                return
        except TypeError, ValueError:
            pass
        self._validate_option("interpolation", NORM_INTERPOLATIONS)
        raise InputError(
            f"{self.label}: down and up must be positive, finite factors such as 0.9 and 1.1, but got "
            f"{self.down!r:.40} and {self.up!r:.40}."
        )


@attrs.frozen(eq=False)
class TemplateModifier(Modifier):
    """The base of the modifiers that hold a template for α = -1 and +1."""

    down: Array = attrs.field(converter=convert_bin_contents)
    up: Array = attrs.field(converter=convert_bin_contents)


@attrs.frozen(eq=False)
class HistoSys(TemplateModifier):
    """Add α (up - down) / 2 + p(α) (up + down - 2 nominal) / 2 to each bin of a sample.

    ===============  ==========================  ============
    `interpolation`  p(α) between -1 and +1      Outside
    ===============  ==========================  ============
    "code4p"         (15 α² - 10 α⁴ + 3 α⁶) / 8  abs(α)
    "code0"          abs(α)                      abs(α)
    "code2"          α²                          2 abs(α) - 1
    ===============  ==========================  ============

    Parameters
    ----------
    parameter : Expression, float or str
        α.
    down, up : array_like or Histogram
        The contents of the sample at α = -1 and +1.
    interpolation : str, default "code4p"
        The code in the table.

    Examples
    --------
    >>> import fitkit as fk
    >>> sample = fk.Sample("top", [50, 50], [fk.HistoSys(fk.Parameter("alpha", 1.0), [55, 40], [45, 65])])
    >>> fk.Channel(fk.Observable("x", 0, 2), [sample]).compute_yields()
    array([[45., 65.]])
    """

    interpolation: str = "code4p"

    def __attrs_post_init__(self) -> None:
        self._validate_option("interpolation", SHIFT_INTERPOLATIONS)


@attrs.frozen(eq=False)
class TemplateMorph(TemplateModifier):
    """Vary a sample as the `shape` and `shapeN` lines of a Combine datacard do.

    The templates are normalised to the nominal sum. With t = scale · θ, u and d their differences from the
    nominal contents, and R the smallest `scale` of the sample or 1, the shift is t (u - d) / 2 +
    R p(t / R) (u + d) / 2, with the p of "code4p". Bins are clipped at 1e-9. The change of the sum acts as a
    `NormSys` with "lnN" and the factors to the power `scale`, unless both are within 0.1% of 1.

    Parameters
    ----------
    parameter : Expression, float or str
        θ.
    down, up : array_like or Histogram
        The contents of the sample at t = -1 and +1.
    scale : float, default 1
        The fraction of the variation that is one standard deviation.
    interpolation : {"shape", "shapeN"}
        "shapeN" interpolates the logarithms of the contents, and normalises the result.

    Examples
    --------
    >>> import fitkit as fk
    >>> morph = fk.TemplateMorph(fk.Parameter("theta", 1.0), [55, 40], [45, 65], interpolation="shapeN")
    >>> fk.Channel(fk.Observable("x", 0, 2), [fk.Sample("top", [50, 50], [morph])]).compute_yields()
    array([[45., 65.]])
    """

    scale: float = 1.0
    interpolation: str = "shape"

    def __attrs_post_init__(self) -> None:
        self._validate_option("interpolation", ("shape", "shapeN"))
        if not (is_number(self.scale) and 0 < self.scale < math.inf):
            raise InputError(f"{self.label}: scale must be positive and finite, but got {self.scale!r}.")
        if self.down.sum() <= 0 or self.up.sum() <= 0:
            raise InputError(
                f"{self.label}: down and up need positive sums, but they are {self.down.sum():g} and "
                f"{self.up.sum():g}. Use HistoSys, which does not normalise its templates."
            )


@attrs.frozen(eq=False)
class BinModifier(Modifier):
    """The base of the modifiers whose `parameter` has one value per bin."""

    parameter: Any = attrs.field(converter=_convert_bin_argument)


@attrs.frozen(eq=False)
class ShapeFactor(BinModifier):
    """Multiply each bin of a sample by its own factor.

    Parameters
    ----------
    parameter : ParameterArray, Expression, sequence or str
        The factors: an array, a formula of arrays, a list of scalar formulae, or a formula in the
        observable, which is evaluated at the bin centres.

    Examples
    --------
    >>> import fitkit as fk
    >>> sample = fk.Sample("fakes", [1, 1], [fk.ShapeFactor(fk.ParameterArray("fakes", [7, 9]))])
    >>> fk.Channel(fk.Observable("x", 0, 2), [sample]).compute_yields()
    array([[7., 9.]])
    """


@attrs.frozen(eq=False)
class ErrorModifier(BinModifier):
    """The base of the modifiers that hold an absolute error per bin."""

    errors: Array = attrs.field(converter=convert_bin_contents)


@attrs.frozen(eq=False)
class StatError(ErrorModifier):
    """Multiply each bin by a factor γ for the statistical error of all samples that share `parameter`.

    `build_histfactory` constrains γ about 1 with σ = √(Σ error²) / Σ nominal, summed over those samples.

    Parameters
    ----------
    parameter : ParameterArray, Expression, sequence or str
        γ, as for `ShapeFactor`.
    errors : array_like
        The absolute error of each bin of this sample.
    constraint : {"gaussian", "poisson"}
        A Gaussian, or Poisson(τ given γ τ) with τ = 1 / σ².

    Examples
    --------
    >>> import fitkit as fk
    >>> samples = [fk.Sample(name, [50], [fk.StatError("stat", [e])]) for name, e in [("a", 3), ("b", 4)]]
    >>> fk.build_histfactory({"SR": samples}).constraints
    (Constraint(stat[0] = 1 ± 0.05),)
    """

    constraint: str = "gaussian"

    def __attrs_post_init__(self) -> None:
        self._validate_option("constraint", _CONSTRAINT_TYPES)


@attrs.frozen(eq=False)
class ShapeSys(ErrorModifier):
    """Multiply each bin of one sample by a factor γ, for an error that is independent between the bins.

    `build_histfactory` constrains γ by Poisson(τ given γ τ), with τ = (nominal / error)².

    Parameters
    ----------
    parameter : ParameterArray, Expression, sequence or str
        γ, as for `ShapeFactor`.
    errors : array_like
        The absolute error of each bin.
    constraint : {"poisson", "gaussian"}
        That Poisson term, or a Gaussian about 1 with σ = error / nominal.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.build_histfactory({"SR": [fk.Sample("fakes", [50], [fk.ShapeSys("fakes", [5])])]})
    >>> model.constraints[0].mean
    array([100.])
    """

    constraint: str = "poisson"

    def __attrs_post_init__(self) -> None:
        self._validate_option("constraint", _CONSTRAINT_TYPES)


@attrs.frozen(eq=False)
class AutoMCStats(ErrorModifier):
    """Add ν √(Σ (F · error)²) to each bin, summed over the samples that share its pull ν, as in Combine.

    F is the current normalisation of a sample: the product of its `NormFactor` and `NormSys` modifiers. Each
    sample receives a part of the shift in proportion to its (F · error)².

    Parameters
    ----------
    parameter : ParameterArray, sequence or str
        The pull of each bin, which `build_histfactory` constrains to 0 ± 1. It is 0 for a bin without one.
    errors : array_like
        The absolute error of each bin of this sample, at F = 1.

    Examples
    --------
    >>> import fitkit as fk
    >>> modifiers = [fk.NormFactor(2), fk.AutoMCStats(fk.ParameterArray("pull", [1.0]), [3])]
    >>> fk.Channel(fk.Observable("x", 0, 1), [fk.Sample("top", [50], modifiers)]).compute_yields()
    array([[106.]])
    """
