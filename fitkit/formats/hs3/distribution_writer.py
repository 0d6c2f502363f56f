"""PDFs, constraints and data as the entries of an HS3 document."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit import pdfs
from fitkit.costs import Constraint
from fitkit.data import Dataset, Histogram
from fitkit.errors import InputError
from fitkit.estimates import Covariance
from fitkit.formats.constraint_terms import Term
from fitkit.formats.hs3.distributions import SHAPE_TYPES
from fitkit.formats.hs3.formula_writer import FormulaWriter, format_range
from fitkit.graph import Array, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import exp, log
from fitkit.graph.tables import collect_observables
from fitkit.pdfs import PDF


class DistributionWriter(FormulaWriter):
    def __init__(self) -> None:
        super().__init__()
        self.distributions: list[dict[str, Any]] = []
        self.global_observables: list[str] = []
        self._pdf_names: dict[PDF, str] = {}

    def start_channel(self) -> None:
        """Define the observables anew from here on, since ROOT gives each variable only one binning."""
        self._names = {value: name for value, name in self._names.items() if not value.axes}
        self._pdf_names.clear()

    def add_distribution(self, name: str, hs3_type: str, /, **keys: Any) -> str:
        self.distributions.append({"name": name, "type": hs3_type, **keys})
        return name

    def write_pdf(self, pdf: PDF) -> str:
        if pdf not in self._pdf_names:
            hs3_type, keys = self.describe_pdf(pdf)
            self._pdf_names[pdf] = self.add_distribution(
                self.reserve_name(type(pdf).__name__.lower()), hs3_type, **keys
            )
        return self._pdf_names[pdf]

    def describe_pdf(self, pdf: Any) -> tuple[str, dict[str, Any]]:
        """Return the HS3 type and keys of `pdf`. A subclass of a built-in shape is written as a formula."""
        write, kind = self.write_argument, type(pdf)
        if pdf.conditions:
            raise InputError(
                f"HS3 cannot express that {pdf!r:.100} is conditional on "
                f"{pdf.conditions[0].name!r}. Use fk.save."
            )
        if kind in SHAPE_TYPES and not pdf.has_argument_depending_on(pdf.observables[0]):
            hs3_type, keys = SHAPE_TYPES[kind]
            return hs3_type, dict(zip(keys, map(write, pdf.arguments.values()), strict=True))
        if kind is pdfs.Exponential:
            return "exponential_dist", {"x": write(pdf.x), "c": write(-convert_to_expression(pdf.slope))}
        if kind is pdfs.Uniform:
            return "uniform_dist", {"x": [write(pdf.x)]}
        if kind is pdfs.Polynomial:
            return "polynomial_dist", {"x": write(pdf.x), "coefficients": write([1.0, *pdf.coefficients])}
        if kind is pdfs.Poisson:
            return "poisson_dist", {"x": write(pdf.n), "mean": write(pdf.rate), "integer": True}
        if kind is pdfs.DoubleCrystalBall:
            keys = ("m", "m0", "sigma_L", "alpha_L", "n_L", "alpha_R", "n_R", "sigma_R")
            values = map(write, [*pdf.arguments.values(), pdf.sigma])
            return "crystalball_doublesided_dist", dict(zip(keys, values, strict=True))
        if kind is pdfs.Decay and pdf.frequency is None and pdf.sigma is not None:
            return self._describe_decay(pdf, pdfs.Gaussian(pdf.t, pdf.bias, pdf.sigma), is_double_sided=False)
        if kind is pdfs.BDecay and all(
            convert_to_expression(v) is ZERO for v in (pdf.delta_gamma, pdf.delta_m)
        ):
            return self._describe_decay(pdf, pdf.resolution, pdf.double_sided)
        if kind is pdfs.MultivariateGaussian:
            covariances = write(_get_matrix(pdf))
            if all(isinstance(entry, float) for row in covariances for entry in row):
                arguments = {
                    "x": write(pdf.observables),
                    "mean": write(pdf.means),
                    "covariances": covariances,
                }
                return "multivariate_normal_dist", arguments
            return "generic_dist", {"expression": self.format_formula(_build_gaussian_shape(pdf))}
        if kind in (pdfs.Template, pdfs.TemplateVariation):
            if not pdf.exact:
                raise InputError(
                    f"HS3 would lose the statistical errors of {pdf!r:.100}. Pass exact=True, or use "
                    "fk.Channel."
                )
            return "histogram_dist", {"data": self.describe_histogram(pdf.clipped_histogram, pdf.observables)}
        if pdf.components and kind is not pdfs.BDecay:
            return self._describe_composition(pdf)
        if pdf.discrete_observables:
            raise InputError(f"HS3 cannot express the discrete distribution {pdf!r:.100}. Use fk.save.")
        return "generic_dist", {"expression": self.format_formula(self._get_shape(pdf))}

    def _describe_decay(
        self, pdf: Any, resolution: PDF | None, is_double_sided: bool
    ) -> tuple[str, dict[str, Any]]:
        if pdf.discrete_observables or pdf.has_argument_depending_on(pdf.t):
            raise InputError(
                f"HS3 cannot express a decay with observables in its arguments, {pdf!r:.100}. Use fk.save."
            )
        t, tau = self.write_argument([pdf.t, pdf.tau])
        keys = {"t": t, "tau": tau, "resolutionModel": self._write_resolution(t, resolution)}
        return "decay_dist", {**keys, "decayType": int(is_double_sided)}

    def _write_resolution(self, t: str, resolution: Any) -> str:
        name = self.reserve_name("resolution")
        if resolution is None:
            return self.add_distribution(name, "truth_model_function", x=t)
        if isinstance(resolution, pdfs.Gaussian):
            mean, sigma = self.write_argument([resolution.mean, resolution.sigma])
            return self.add_distribution(name, "gauss_model_function", x=t, mean=mean, sigma=sigma)
        summands = [self._write_resolution(t, component) for component in resolution.components]
        fractions = self.write_argument(resolution.coefficients[:-1])
        return self.add_distribution(
            name, "mixture_model", summands=summands, coefficients=fractions, extended=False
        )

    def _get_shape(self, pdf: Any) -> Any:
        try:
            shape = convert_to_expression(pdf.shape(pdf.observables[0]))
        except NotImplementedError:
            raise InputError(
                f"HS3 cannot express {pdf!r:.100}, which is not a formula. Use fk.save."
            ) from None
        for x in set(pdf.observables) - set(collect_observables(shape)):
            raise InputError(f"{pdf!r:.100} does not depend on {x.name!r}. Write that factor as fk.Uniform.")
        return shape

    def _describe_composition(self, pdf: Any) -> tuple[str, dict[str, Any]]:
        if not isinstance(pdf, pdfs.Sum | pdfs.Product | pdfs.Overlap | pdfs.Convolution):
            raise InputError(f"HS3 cannot express a {type(pdf).__name__}, as in {pdf!r:.100}. Use fk.save.")
        names = list(map(self.write_pdf, pdf.components))
        if isinstance(pdf, pdfs.Sum):
            coefficients = self.write_argument(pdf.coefficients if pdf.extended else pdf.coefficients[:-1])
            return "mixture_dist", {"summands": names, "coefficients": coefficients, "extended": pdf.extended}
        if not isinstance(pdf, pdfs.Convolution):
            return "product_dist", {"factors": names}
        if len({x for component in pdf.components for x in component.observables}) > 1:
            raise InputError(f"HS3 needs both factors of {pdf!r:.100} in one observable. Use fk.save.")
        keys = {"pdf1": names[0], "pdf2": names[1], "conv_var": self.write_argument(pdf.observables[0])}
        return "fft_conv_pdf", {**keys, "ipOrder": 2}

    def describe_axis(self, x: Observable, edges: Array) -> dict[str, Any]:
        name = self.define_variable(x)
        if np.array_equal(edges, np.linspace(edges[0], edges[-1], len(edges))):
            return {"name": name, **format_range(edges[0], edges[-1]), "nbins": len(edges) - 1}
        return {"name": name, "edges": np.asarray(edges).tolist()}

    def describe_histogram(self, histogram: Histogram, observables: Sequence[Observable]) -> dict[str, Any]:
        axes = list(map(self.describe_axis, observables, histogram.edges, strict=True))
        return {"axes": axes, "contents": np.ravel(histogram.counts).tolist()}

    def describe_data(self, data: Dataset | Histogram, observables: Sequence[Observable]) -> dict[str, Any]:
        """Describe the data as the cost holds them, which is inside the ranges of `observables`."""
        if isinstance(data, Histogram):
            for x, edges in zip(observables, data.edges, strict=True):
                if not np.allclose(edges[[0, -1]], x.range, rtol=1e-12, atol=0):
                    raise InputError(
                        f"HS3 normalises over the bins, which span {edges[0]:g} to {edges[-1]:g}, but "
                        f"{x!r} has another range. Use the range of the histogram."
                    )
            errors = {"errors": np.sqrt(np.ravel(data.variances)).tolist()} if data.weighted else {}
            return {"type": "binned", **self.describe_histogram(data, observables), **errors}
        axes = [{"name": self.define_variable(x), **format_range(*x.range)} for x in observables]
        weights = {} if data.weights is None else {"weights": data.weights.tolist()}
        entries = np.column_stack([np.asarray(data[x], float) for x in observables]).tolist()
        return {"type": "unbinned", "axes": axes, "entries": entries, **weights}

    def define_measurement(self, quantity_name: str, value: float, low: float = -math.inf) -> str:
        self.global_observables.append(self.define_constant(f"nom_{quantity_name}", value, low))
        return self.global_observables[-1]

    def write_term(self, term: Term) -> str:
        stem = self.write_argument(term.quantity)
        name = self.reserve_name(f"{stem}Constraint")
        measured = self.define_measurement(stem, term.mean, -math.inf if term.kind == "gaussian" else 0.0)
        if term.kind == "gaussian":
            return self.add_distribution(name, "gaussian_dist", x=stem, mean=measured, sigma=term.scale)
        if term.kind == "lognormal":
            mu = self.write_argument(log(term.quantity))
            return self.add_distribution(name, "lognormal_dist", x=measured, mu=mu, sigma=term.scale)
        mean = self.write_argument(term.scale * term.quantity)
        return self.add_distribution(name, "poisson_dist", x=measured, mean=mean, integer=False)

    def write_correlated_constraint(self, constraint: Constraint) -> str:
        quantities = self.write_argument(constraint.quantities)
        return self.add_distribution(
            self.reserve_name("constraint"),
            "multivariate_normal_dist",
            x=list(map(self.define_measurement, quantities, constraint.mean.tolist(), strict=True)),
            mean=quantities,
            covariances=(constraint.factor @ constraint.factor.T).tolist(),
        )


def _get_matrix(pdf: pdfs.MultivariateGaussian) -> Any:
    is_labelled = isinstance(pdf.covariance, Covariance)
    return np.array(pdf.covariance.matrix if is_labelled else pdf.covariance, dtype=object)


def _build_gaussian_shape(pdf: pdfs.MultivariateGaussian) -> Expression:
    """Build exp(-rᵀ C⁻¹ r / 2) by Gaussian elimination, for a covariance that depends on parameters."""
    residuals = [x - mean for x, mean in zip(pdf.observables, pdf.means, strict=True)]
    rows, total = [[*row, r] for row, r in zip(_get_matrix(pdf), residuals, strict=True)], ZERO
    while rows:
        pivot, *others = rows
        total += pivot[-1] ** 2 / pivot[0]
        rows = [
            [a - row[0] / pivot[0] * b for a, b in zip(row[1:], pivot[1:], strict=True)] for row in others
        ]
    return exp(-0.5 * total)
