"""HS3's parametric distributions as PDFs. Each is normalised over all observables on which it depends."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fitkit import pdfs
from fitkit.data import Histogram
from fitkit.errors import InputError
from fitkit.formats.declarations import validate_length
from fitkit.formats.formulae import parse_formula
from fitkit.formats.hs3 import schema
from fitkit.formats.hs3.constraints import add_named_constraint
from fitkit.formats.hs3.namespace import (
    Namespace,
    Reference,
    Scope,
    build_polynomial,
    build_weighted_sum,
    call_builder,
)
from fitkit.formats.sources import select_by_name
from fitkit.graph import Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import exp, where
from fitkit.graph.tables import collect_observables
from fitkit.pdfs import PDF

#: The maximum number of components of a distribution, where each use of a shared one counts.
MAX_COMPONENT_COUNT = 10_000
#: The shapes that have an HS3 type, with the key of each constructor argument.
SHAPE_TYPES: frozendict[Any, tuple[str, tuple[str, ...]]] = frozendict({
    pdfs.Gaussian: ("gaussian_dist", ("x", "mean", "sigma")),
    pdfs.BifurcatedGaussian: ("bifurkated_gaussian_dist", ("x", "mean", "sigmaL", "sigmaR")),
    pdfs.Argus: ("ARGUS_dist", ("mass", "resonance", "slope", "power")),
    pdfs.Gamma: ("gamma_dist", ("x", "gamma", "beta", "mu")),
    pdfs.Landau: ("landau_dist", ("x", "mean", "sigma")),
    pdfs.LogNormal: ("lognormal_dist", ("x", "mu", "sigma")),
    pdfs.CrystalBall: ("crystalball_dist", ("m", "m0", "sigma", "alpha", "n")),
    pdfs.Chebyshev: ("chebychev_dist", ("x", "coefficients")),
    pdfs.Bernstein: ("bernstein_poly_dist", ("x", "coefficients")),
})  # fmt: skip


class _NoObservableError(Exception):
    """The distribution depends on no observable of the channel, so it is a constraint."""


class DistributionScope(Scope):
    def __init__(self, namespace: Namespace, observables: Mapping[str, Observable]) -> None:
        super().__init__(namespace, observables)
        #: For each name, its PDF, which is None for a constraint, and its component count.
        self._pdfs: dict[str, tuple[PDF | None, int]] = {}
        self._component_count = 0

    def resolve_factor(self, name: str) -> PDF | None:
        """Return the PDF `name`. If it has no observable, add it to the constraints and return None."""
        first_count = self._component_count
        if name not in self._pdfs:
            entry = select_by_name(self.namespace.distributions, name, "distribution")
            try:
                with self.namespace.enter_definition(name):
                    pdf = call_builder(_BUILDERS, entry, self)
            except _NoObservableError:
                pdf = None
                add_named_constraint(self, name)
            self._pdfs[name] = pdf, self._component_count - first_count + (pdf is not None)
        self._component_count = first_count + self._pdfs[name][1]
        if self._component_count > MAX_COMPONENT_COUNT:
            raise InputError(
                f"The distribution has more than {MAX_COMPONENT_COUNT:,} components. Simplify it."
            )
        return self._pdfs[name][0]

    def resolve_pdf(self, name: str) -> PDF:
        if (pdf := self.resolve_factor(name)) is None:
            raise InputError(
                f"The distribution {name!r} depends on none of the axes {list(self.observables)}."
            )
        return pdf

    def resolve_observable(self, name: Reference) -> Observable:
        return select_by_name(self.observables, str(name), "axis of the data")


def _list_observables(*values: Expression) -> list[Observable]:
    if not (observables := collect_observables(*values)):
        raise _NoObservableError
    return list(observables)


def _build_generic(shape: Expression) -> PDF:
    observables = _list_observables(shape)
    return pdfs.Generic(shape, observables if len(observables) > 1 else observables[0])


def _build_shape(shape_class: Any, x: Expression, *arguments: Any) -> PDF:
    """Build `shape_class(x, *arguments)`, where `x` and the arguments may be any functions of observables."""
    values = [value for a in arguments for value in (a if isinstance(a, list) else [a])]
    observables = _list_observables(x, *values)
    if len(observables) == 1 and observables[0] is x:
        pdf: PDF = shape_class(x, *arguments)
        return pdf
    return _build_generic(_build_shape_formula(shape_class, x, *arguments))


def _build_shape_formula(shape_class: Any, x: Expression, *arguments: Any) -> Expression:
    is_axis = isinstance(x, Observable)
    if not is_axis and shape_class in (pdfs.Chebyshev, pdfs.Bernstein, pdfs.Poisson):
        raise InputError(f"Its x must be an axis of the data, not {x!s:.60}.")
    return convert_to_expression(shape_class(x if is_axis else Observable("x", 0, 1), *arguments).shape(x))


def _define_builder(shape_class: Any) -> Callable[..., PDF]:
    """Define the builder of a type in `SHAPE_TYPES`."""
    keys = SHAPE_TYPES[shape_class][1]

    def build_shape(scope: Scope, **references: Any) -> PDF:
        values = [references[key] for key in keys]
        arguments: list[Any] = [
            scope.resolve_values(v) if isinstance(v, list) else scope.resolve_value(v) for v in values
        ]
        return _build_shape(shape_class, *arguments)

    types = {key: list[Reference] if key == "coefficients" else Reference for key in ("scope", *keys)}
    parameters = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, annotation=types[key]) for key in types
    ]
    build_shape.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return build_shape


def _build_exponential(scope: Scope, x: Reference, c: Reference) -> PDF:
    return _build_shape(pdfs.Exponential, scope.resolve_value(x), -scope.resolve_value(c))


def _build_uniform(scope: Scope, x: list[Reference] | str) -> PDF:
    observables = _list_observables(*scope.resolve_values(x if isinstance(x, list) else [x]))
    return _multiply_pdfs([pdfs.Uniform(observable) for observable in observables])


def _build_poisson(scope: Scope, x: Reference, mean: Reference, integer: bool = True) -> PDF:
    pdf = _build_shape(pdfs.Poisson, scope.resolve_value(x), scope.resolve_value(mean))
    if not isinstance(pdf, pdfs.Poisson):
        raise InputError("A mean that depends on another observable is unsupported.")
    return pdf if integer else _build_generic(pdf.shape(pdf.observables[0]))


def _build_polynomial(scope: Scope, x: Reference, coefficients: list[Reference]) -> PDF:
    constant, *others = scope.resolve_values(coefficients) or [ZERO]
    if constant is ONE and others:
        return _build_shape(pdfs.Polynomial, scope.resolve_value(x), others)
    return (
        _build_uniform(scope, [x]) if not others else _build_generic(build_polynomial(scope, x, coefficients))
    )


def _build_exponential_polynomial(scope: Scope, x: Reference, coefficients: list[Reference]) -> PDF:
    return _build_generic(exp(build_polynomial(scope, x, coefficients)))


def _build_power_sum(
    scope: Scope, x: Reference, coefficients: list[Reference], exponents: list[Reference]
) -> PDF:
    validate_length(exponents, len(coefficients), "'exponents'")
    pairs = zip(scope.resolve_values(coefficients), scope.resolve_values(exponents), strict=True)
    return _build_generic(sum((c * scope.resolve_value(x) ** power for c, power in pairs), ZERO))


def _build_crystal_ball(
    scope: Scope, m: Reference, m0: Reference, sigma: Reference, alpha: Reference, n: Reference
) -> PDF:
    x, mean, width, threshold, power = scope.resolve_values([m, m0, sigma, alpha, n])
    if not threshold.axes and threshold.value < 0:  # a negative alpha puts the tail on the high side
        x, threshold = 2 * mean - x, -threshold
    return _build_shape(pdfs.CrystalBall, x, mean, width, threshold, power)


def _build_double_crystal_ball(
    scope: Scope, m: Reference, m0: Reference, sigma_L: Reference, sigma_R: Reference, alpha_L: Reference,
    n_L: Reference, alpha_R: Reference | None = None, n_R: Reference | None = None,
) -> PDF:  # fmt: skip
    if alpha_R is None or n_R is None:
        if sigma_L != sigma_R:
            raise InputError("One tail with two different sigmas is unsupported.")
        return _build_crystal_ball(scope, m, m0, sigma_L, alpha_L, n_L)
    x, mean, low, high, *tails = scope.resolve_values([m, m0, sigma_L, sigma_R, alpha_L, n_L, alpha_R, n_R])
    if low is high:
        return _build_shape(pdfs.DoubleCrystalBall, x, mean, low, *tails)
    # Each half keeps its own width, so that the quadrature can locate the start of its tail.
    left, right = (_build_shape_formula(pdfs.DoubleCrystalBall, x, mean, s, *tails) for s in (low, high))
    return _build_generic(where(x < mean, left, right, smooth=True))


def _build_formula(scope: Scope, expression: str) -> PDF:
    return _build_generic(parse_formula(expression, scope.resolve_value))


def _build_weighted_sum(
    scope: Scope, samples: list[Reference], coefficients: list[Reference], extended: bool = False
) -> PDF:
    pdf = _build_generic(build_weighted_sum(scope, samples, coefficients))
    return _extend_by_integral(pdf) if extended else pdf


def _extend_by_integral(pdf: PDF) -> PDF:
    return pdfs.Extended([pdf], [pdf.shape_integral])


def _build_density(scope: Scope, function: str) -> PDF:
    return _build_generic(scope.resolve_value(function))


def _build_log_density(scope: Scope, function: str) -> PDF:
    return _build_generic(exp(scope.resolve_value(function)))


def _build_rate_density(scope: Scope, function: str) -> PDF:
    return _extend_by_integral(_build_density(scope, function))


def _build_multivariate(
    scope: DistributionScope, x: list[Reference], mean: list[Reference], covariances: list[list[float]]
) -> PDF:
    _list_observables(*scope.resolve_values([*x, *mean]))
    pdf = pdfs.MultivariateGaussian(
        [*map(scope.resolve_observable, x)], scope.resolve_values(mean), covariances
    )
    return _reject_conditions(pdf)


def build_histogram(axes: Sequence[schema.Variable], data: Any, names: Sequence[str]) -> Histogram:
    """Build the histogram of `data.contents` and `data.errors`, in which the last axis varies fastest."""
    shape = [axis.bin_count for axis in axes]
    schema.Contents(data.contents, data.errors).validate_size(math.prod(shape))
    variances = None if data.errors is None else np.reshape(data.errors, shape) ** 2
    edges = [axis.build_edges() for axis in axes]
    return Histogram(
        np.reshape(data.contents, shape), edges if len(axes) > 1 else edges[0], variances, list(names)
    )


def _build_template(scope: DistributionScope, data: schema.Contents) -> PDF:
    observables = [scope.resolve_observable(axis.name) for axis in data.axes]
    if not observables:
        raise InputError("Its data need 'axes'.")
    histogram = build_histogram(data.axes, data, [x.name for x in observables])
    return pdfs.Template(observables if len(observables) > 1 else observables[0], histogram, exact=True)


def _remove_yields(pdf: PDF) -> PDF:
    if not isinstance(pdf, pdfs.Extended):
        return pdf
    return (
        pdfs.Mixture(pdf.pdfs, [n / pdf.expected for n in pdf.coefficients[:-1]])
        if pdf.pdfs[1:]
        else pdf.pdfs[0]
    )


def _multiply_pdfs(factors: Sequence[PDF]) -> PDF:
    yields = [factor.expected for factor in factors if factor.expected is not None]
    if len(factors) == 1:
        return factors[0]
    if len(yields) > 1:
        raise InputError("A product of several extended distributions is unsupported.")
    product = pdfs.Product([_remove_yields(factor) for factor in factors])
    return pdfs.Extended([product], yields) if yields else product


def _build_product(scope: DistributionScope, factors: list[str]) -> PDF | None:
    resolved = [pdf for name in factors if (pdf := scope.resolve_factor(name)) is not None]
    return _multiply_pdfs(resolved) if resolved else None


def _build_mixture(
    scope: DistributionScope,
    summands: list[str],
    coefficients: Sequence[Reference] = (),
    extended: bool = True,
) -> PDF:
    terms, weights = list(map(scope.resolve_pdf, summands)), scope.resolve_values(coefficients)
    if not weights and all(term.extended for term in terms):
        weights = [convert_to_expression(term.expected) for term in terms]
    if not terms or len(terms) - len(weights) not in (0, 1):
        raise InputError(f"It has {len(terms)} summands, but {len(coefficients)} coefficients.")
    observables = list(dict.fromkeys(x for term in terms for x in term.observables))
    terms = [  # a summand is uniform in the observables that only the others have
        _multiply_pdfs(
            [_remove_yields(t), *(pdfs.Uniform(x) for x in observables if x not in set(t.observables))]
        )
        for t in terms
    ]
    if len(weights) < len(terms):
        return pdfs.Mixture(terms, weights) if weights else terms[0]
    return pdfs.Extended(terms, weights) if extended else _remove_yields(pdfs.Extended(terms, weights))


def _build_extended(scope: DistributionScope, pdf: str, norm: Reference) -> PDF:
    return pdfs.Extended([_remove_yields(scope.resolve_pdf(pdf))], [scope.resolve_value(norm)])


def _build_rate_extended(scope: DistributionScope, distribution: str, rate: Reference) -> PDF:
    return _build_extended(scope, distribution, rate)


def _build_efficiency_product(scope: DistributionScope, pdf: str, eff: Reference) -> PDF:
    shape, efficiency = _remove_yields(scope.resolve_pdf(pdf)), scope.resolve_value(eff)
    return pdfs.Product([shape, _build_generic(efficiency)]) if efficiency.axes else shape


def _build_convolution(
    scope: DistributionScope, pdf1: str, pdf2: str, conv_var: str, ipOrder: int = 2
) -> PDF:
    physics, resolution = (_remove_yields(scope.resolve_pdf(name)) for name in (pdf1, pdf2))
    if {*physics.observables, *resolution.observables} != {scope.resolve_observable(conv_var)}:
        raise InputError(f"A convolution with observables other than {conv_var!r} is unsupported.")
    return pdfs.Convolution(physics, resolution)


def _build_gaussian_resolution(scope: DistributionScope, x: str, mean: Reference, sigma: Reference) -> PDF:
    return pdfs.Gaussian(scope.resolve_observable(x), scope.resolve_value(mean), scope.resolve_value(sigma))


def _build_exact_resolution(scope: DistributionScope, x: str) -> None:
    """The resolution is a delta function."""


def _build_resolution_mixture(
    scope: DistributionScope,
    summands: list[str],
    coefficients: list[Reference],
    extended: Literal[False] = False,
) -> PDF:
    validate_length(coefficients, len(summands) - 1, "'coefficients'")
    entries = [select_by_name(scope.namespace.distributions, name, "resolution model") for name in summands]
    terms = [
        call_builder({"gauss_model_function": _build_gaussian_resolution}, entry, scope) for entry in entries
    ]
    return pdfs.Mixture(terms, scope.resolve_values(coefficients))


def _build_decay(
    scope: DistributionScope, t: str, tau: Reference, resolutionModel: str, decayType: Literal[0, 1]
) -> PDF:
    builders: dict[str, Callable[..., PDF | None]] = {
        "gauss_model_function": _build_gaussian_resolution,
        "truth_model_function": _build_exact_resolution,
        "mixture_model": _build_resolution_mixture,
    }
    entry = select_by_name(scope.namespace.distributions, resolutionModel, "resolution model")
    options = {"resolution": call_builder(builders, entry, scope), "double_sided": decayType == 1}
    return _reject_conditions(pdfs.BDecay(scope.resolve_observable(t), scope.resolve_value(tau), **options))


def _reject_conditions(pdf: PDF) -> PDF:
    if pdf.conditions:
        raise InputError(
            f"An argument that depends on the observable {pdf.conditions[0].name!r} is unsupported."
        )
    return pdf


_BUILDERS: frozendict[str, Callable[..., PDF | None]] = frozendict(
    {hs3_type: _define_builder(shape_class) for shape_class, (hs3_type, _) in SHAPE_TYPES.items()},
    normal_dist=_define_builder(pdfs.Gaussian),
    argus_dist=_define_builder(pdfs.Argus),
    crystalball_dist=_build_crystal_ball,
    crystalball_doublesided_dist=_build_double_crystal_ball,
    exponential_dist=_build_exponential,
    uniform_dist=_build_uniform,
    poisson_dist=_build_poisson,
    polynomial_dist=_build_polynomial,
    legacy_exp_poly_dist=_build_exponential_polynomial,
    power_sum_dist=_build_power_sum,
    generic_dist=_build_formula,
    density_function_dist=_build_density,
    log_density_function_dist=_build_log_density,
    rate_density_dist=_build_rate_density,
    weighted_sum_dist=_build_weighted_sum,
    multivariate_normal_dist=_build_multivariate,
    histogram_dist=_build_template,
    product_dist=_build_product,
    mixture_dist=_build_mixture,
    extend_pdf=_build_extended,
    rate_extended_dist=_build_rate_extended,
    efficiency_product_pdf_dist=_build_efficiency_product,
    fft_conv_pdf=_build_convolution,
    decay_dist=_build_decay,
)
