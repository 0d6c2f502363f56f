"""`PDF`, and the subclasses that its operators construct.

These classes are mutually recursive: `a * b` is a `Product`, which is itself a `PDF`. This module therefore
holds their construction rules, and they inherit their formulae from the classes in `composition`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from fitkit.data import Dataset
from fitkit.errors import InputError
from fitkit.graph import Argument, Category, Expression, Observable, convert_to_expression
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import is_number
from fitkit.pdfs.composition.products import (
    OverlapDensity,
    ProductDensity,
    find_acceptance_observables,
    group_factors,
)
from fitkit.pdfs.composition.projections import ProjectionDensity, build_marginal_box
from fitkit.pdfs.composition.sums import ExtendedDensity, MixtureDensity, SumDensity, is_unit_sum
from fitkit.pdfs.distribution import Distribution
from fitkit.pdfs.integration.sample_rule import SampleRule
from fitkit.pdfs.model import ModelConstraint
from fitkit.pdfs.sample_integrator import SampleIntegrator, resample_weights
from fitkit.pdfs.windows import is_full_range
lazy from fitkit.pdfs.integration import Box


class PDF(Distribution["PDF"]):
    """An immutable probability density, pdf(x) = shape(x) / ∫ shape, over the range of its observable.

    A subclass annotates its arguments, the observable first, and defines `shape`. Normalisation, derivatives,
    sampling and compilation follow from it. An optional `antiderivative` or `integral` replaces the numerical
    normalisation, `domain` restricts the parameter values, and `discrete = True` turns integrals into sums.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> class Rayleigh(fk.PDF):
    ...     r: fk.Observable
    ...     sigma: fk.Argument
    ...
    ...     def shape(self, r):
    ...         return r * np.exp(-0.5 * (r / self.sigma) ** 2)
    ...
    ...     def domain(self):
    ...         return [fk.positive(self.sigma, "sigma")]
    >>> round(Rayleigh(fk.Observable("r", 0, 20), 1.0).pdf(1.0), 6)
    0.606531
    """

    __array_ufunc__: ClassVar[None] = None  # makes NumPy scalars defer to __rmul__

    def projection(self, observables: Any, window: Any = None) -> PDF:
        """Marginalise the model: p(x) ∝ ∫ p(x, y) dy over the window in the other observables y.

        Parameters
        ----------
        observables : Observable, str or list
            The observables to keep.
        window : mapping, optional
            Intervals of the other observables, as in `{t: (0, 1)}`. The default is their full range.

        Returns
        -------
        PDF
            The marginal distribution. A sum stays a sum, whose yields are those inside `window`.

        Examples
        --------
        >>> import fitkit as fk
        >>> x, y = fk.Observable("x", 0, 1), fk.Observable("y", 0, 1)
        >>> round(fk.Generic(x + y, [x, y]).projection(x).pdf(1.0), 9)
        1.5
        """
        return _marginalise_model(self, build_marginal_box(self.observables, observables, window))

    def _validate_product_operand(self) -> None:
        """Raise `InputError` if this model cannot be multiplied."""

    def __mul__(self, other: Argument | PDF) -> PDF:
        self._validate_product_operand()
        if isinstance(other, Expression) and (shared := find_acceptance_observables(other, self.observables)):
            other = Generic(other, shared if len(shared) > 1 else shared[0])
            if conditions := [x for x in other.categories if x in set(self.conditions)]:
                other = other.conditional_on(*conditions)
        return _multiply_pdfs(self, other) if isinstance(other, PDF) else _scale_yields(self, other)

    def __rmul__(self, other: Argument) -> PDF:
        return self * other

    def __truediv__(self, other: Argument) -> PDF:
        if not self.extended or isinstance(other, PDF):
            raise InputError(f"Only yields can be divided, as in n * pdf / 2, but not {self} by {other}.")
        return self * (1 / other)

    def __add__(self, other: PDF) -> Sum:
        return _add_pdfs(self, other)

    def __neg__(self) -> PDF:
        return self * -1

    def __sub__(self, other: PDF) -> Sum:
        return self + (-other if isinstance(other, PDF) and other.extended else other)

    def __radd__(self, other: Any) -> PDF:
        return self if is_number(other) and other == 0 else self + other  # sum() starts from 0


class Generic(PDF):
    """A non-negative formula, normalised by numerical integration: pdf = expression / ∫ expression.

    The formula is factorised into a sum of products where possible, and integrals without parameters are
    computed once. A factor may couple up to four observables.

    Parameters
    ----------
    expression : Expression
        The density up to a constant factor.
    x : Observable or list of Observable
        The observables to normalise over, besides each `Category` in `expression`. Any others in it are
        conditions: the density is normalised for each event's value of them.
    integrator : SampleIntegrator, optional
        A simulated sample on which to normalise instead, in any number of observables.

    Examples
    --------
    >>> import fitkit as fk
    >>> cos_theta, a = fk.Observable("cos_theta", -1, 1), fk.Parameter("a", 1.0)
    >>> round(fk.Generic(1 + a * cos_theta**2, cos_theta).pdf(0.0), 6)
    0.375
    """

    expression: Argument
    x: Observable | Sequence[Observable]
    integrator: SampleIntegrator | None = attrs.field(default=None, kw_only=True)

    @identity_cached_property
    def observables(self) -> tuple[Observable, ...]:
        listed = self.x if isinstance(self.x, tuple) else (self.x,)
        if not listed or not all(isinstance(x, Observable) for x in listed) or len(set(listed)) < len(listed):
            raise InputError(
                f"Generic: x must be an Observable or a list with each observable once, not {self.x!r:.60}."
            )
        formulae = [self.expression] if isinstance(self.expression, Expression) else []
        return self.append_categories(list(map(self.validate_observable, listed)), formulae)

    @identity_cached_property
    def sample_rules(self) -> dict[Observable, SampleRule]:
        if self.integrator is None:
            return {}
        if not isinstance(self.integrator, SampleIntegrator):
            raise InputError(
                f"Generic: integrator must be a SampleIntegrator(sample), not {self.integrator!r:.60}."
            )
        rule = self.integrator.get_rule(self.observables, self.discrete_observables)
        return dict.fromkeys(rule.columns, rule)

    def shape(self, x: Expression) -> Expression:
        if callable(self.expression):
            raise InputError(
                f"Generic: expression must be a formula, not a function such as {self.expression!r:.60}. "
                "Call it on the observable and the parameters, as in Generic(f(x, a), x), or wrap it: "
                "Generic(fk.Function(f, x, a), x)."
            )
        return convert_to_expression(self.expression)


class Sum(SumDensity[PDF], PDF):
    """The common base of `Extended` and `Mixture`."""


class Extended(ExtendedDensity[PDF], Sum):
    """Σ yield · pdf, a model that also predicts the number of events. Write it as `n1 * a + n2 * b`.

    Parameters
    ----------
    pdfs : list of PDF
        The components, which have the same observables and no yields.
    yields : list of float or Expression
        The expected number of events of each component in the full range. A yield may be negative if the
        summed density is not.

    Examples
    --------
    >>> import fitkit as fk
    >>> x = fk.Observable("x", 0, 10)
    >>> model = fk.Parameter("n_sig", 30) * fk.Gaussian(x, 5, 1) + 70 * fk.Uniform(x)
    >>> model.expected.value
    100.0
    """


class Mixture(MixtureDensity[PDF], Sum):
    """Σ fraction · pdf. `f * a + (1 - f) * b` is the same as `Mixture([a, b], [f])`.

    Parameters
    ----------
    pdfs : list of PDF
        The components, which have the same observables and no yields.
    fractions : list of float or Expression
        The fraction of each component but the last in the full range. The last has 1 - Σ fractions.

    Examples
    --------
    >>> import fitkit as fk
    >>> x = fk.Observable("x", 0, 10)
    >>> round(fk.Mixture([fk.Gaussian(x, 5, 1), fk.Uniform(x)], [0.3]).pdf(5.0), 6)
    0.189683
    """


class Product(ProductDensity[PDF], PDF):
    """The product of PDFs. Write it as `a * b`.

    Factors in different observables are independent, or conditional if one depends on the observable of
    another: p(t | error) · p(error). Factors that share an observable, such as a shape and an acceptance,
    are normalised jointly over all observables of the product, in any order. A factor that is itself a
    `Product` keeps its own normalisation.

    Parameters
    ----------
    pdfs : list of PDF
        The factors, which have no yields.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, y = fk.Observable("x", -10, 10), fk.Observable("y", 0, 2)
    >>> round((fk.Gaussian(x, y, 1) * fk.Uniform(y)).pdf({"x": 1.0, "y": 1.0}), 6)
    0.199471
    >>> round((fk.Gaussian(x, 0, 1) * fk.Gaussian(x, 1, 1)).pdf(0.5), 6)
    0.56419
    """

    def _merge_factors(self, pdfs: Sequence[PDF]) -> PDF:
        return Overlap(pdfs)

    def _condition_components(self, categories: set[Category]) -> Product:
        """Omit the factors in `categories` alone, which the conditional normalisation cancels."""
        factors = [pdf for pdf in self.pdfs if not set(pdf.observables) <= categories]
        if 0 < len(factors) < len(self.pdfs) and not any(
            pdf.conditions for pdf in set(self.pdfs) - set(factors)
        ):
            return inherit_declarations([self], Product(factors))._condition_components(categories)
        return super()._condition_components(categories)


class Overlap(OverlapDensity[PDF], PDF):
    """The jointly normalised factors of a `Product` that share observables."""


class Projection(ProjectionDensity[PDF], PDF):
    """A model with some observables integrated out, as returned by `model.projection(x)`."""


def inherit_declarations[Result: PDF](sources: Sequence[PDF], result: Result) -> Result:
    """Return `result` with the constraints of `sources`, and the shared conditions common to them."""
    missing = [c for source in sources for c in source.constraints if c not in result.constraints]
    result = result.constrained(*missing) if missing else result
    declared = set.intersection(*(set(source.shared_conditions) for source in sources))
    shared = [x for x in result.conditions if x in declared] if declared else []
    return result.conditional_on(*shared) if shared else result


def resample_integrators(model: PDF, rng: np.random.Generator) -> PDF:
    """Return `model` on bootstrap replicas of its simulated samples, as the true model of one toy."""
    replicas: dict[int, Dataset] = {}
    changes = {}
    for pdf in model._collect_descendants():
        if isinstance(pdf, Generic) and pdf.integrator is not None:
            sample = pdf.integrator.sample
            if id(sample) not in replicas:
                replicas[id(sample)] = resample_weights(sample, rng)
            changes[pdf] = attrs.evolve(  # type: ignore[misc]
                pdf, integrator=attrs.evolve(pdf.integrator, sample=replicas[id(sample)])
            )
    return model.replace(changes)


def _scale_yields(pdf: PDF, factor: Any) -> PDF:
    """Return `factor * pdf`, where `factor` is a yield or a fraction, possibly one per event."""
    if not (isinstance(factor, Expression) or is_number(factor)):
        advice = " Write model.constrained(constraint)." if isinstance(factor, ModelConstraint) else ""
        raise InputError(f"A PDF can be multiplied by a yield or a PDF, but not by {factor!r:.60}.{advice}")
    if not isinstance(pdf, Extended):
        return Extended([pdf], [factor])
    return inherit_declarations([pdf], Extended(pdf.pdfs, [factor * n for n in pdf.coefficients]))


def _add_pdfs(left: PDF, right: PDF) -> Sum:
    """Return `left + right`: a `Mixture` if the coefficients identically sum to 1, else an `Extended`."""
    pdfs: list[PDF] = []
    coefficients: list[Expression] = []
    for term in (left, right):
        if not (isinstance(term, Extended) or (isinstance(term, Mixture) and term._open)):
            raise InputError(
                f"Each term of a sum must be a PDF with a yield or a fraction, but {term} is not. "
                "Write n1 * a + n2 * b, or f * a + (1 - f) * b."
            )
        pdfs += term.pdfs
        coefficients += term.coefficients
    if is_unit_sum(coefficients):
        return inherit_declarations([left, right], Mixture(pdfs, coefficients[:-1], open=True))
    return inherit_declarations([left, right], Extended(pdfs, coefficients))


def _multiply_pdfs(left: PDF, right: PDF) -> PDF:
    """Return `left * right`, distributing the product over the components of a factor with yields."""
    right._validate_product_operand()
    if left.extended and right.extended:
        raise InputError(f"Only one factor of a product can have yields, but both {left} and {right} do.")
    extended = left if left.extended else right
    if not isinstance(extended, Extended):
        factors = [*_split_factors(left, right), *_split_factors(right, left)]
        return inherit_declarations([left, right], Product(factors))
    if len(extended.pdfs) > 1 and not set(left.observables).isdisjoint(right.observables):
        raise InputError(
            f"It is ambiguous whether the yields of {extended} count events before or after the other "
            "factor. For observed yields write n1 * (a * acceptance) + n2 * (b * acceptance)."
        )
    products = [pdf * right if extended is left else left * pdf for pdf in extended.pdfs]
    return inherit_declarations([extended], Extended(products, extended.coefficients))


def _split_factors(pdf: PDF, other: PDF) -> Sequence[PDF]:
    """Return the factors that `pdf` contributes to its product with `other`, without changing its density."""
    if not isinstance(pdf, Product):
        return [pdf]
    return nest_conditional_groups(pdf.pdfs, other.observables, is_joint=True)


def nest_conditional_groups(
    pdfs: Sequence[PDF], conditions: Sequence[Observable], is_joint: bool
) -> Sequence[PDF]:
    """Make a `Product` of each group in `pdfs` that must stay normalised for each value of `conditions`."""
    factors = list(pdfs)
    for group in group_factors(pdfs, is_joint):
        if len(group) > 1 and not set((product := Product(group)).conditions).isdisjoint(conditions):
            factors[factors.index(group[0])] = product
            factors = [factor for factor in factors if factor not in group]
    return factors


def _marginalise_model(model: PDF, box: Box) -> PDF:
    """Integrate `model` over `box`. Sums and independent products keep their components."""
    box = {x: box[x] for x in model.observables if x in box}
    if not box:
        return model
    if isinstance(model, Sum):
        marginals = [_marginalise_model(pdf, box) for pdf in model.pdfs]
        weights = [c * pdf.probability(box) for c, pdf in zip(model.coefficients, model.pdfs, strict=True)]
        if model.extended:
            return inherit_declarations([model], Extended(marginals, weights))
        total = model.probability(box)
        return inherit_declarations([model], Mixture(marginals, [weight / total for weight in weights[:-1]]))
    if isinstance(model, Product):
        remaining = [block for block in model.blocks if not set(block.observables) <= set(box)]
        # An integrated block reweights the remaining ones, unless it is independent or has its full range.
        is_coupled = any(x in box for block in remaining for x in block.conditions)
        if not is_coupled and (
            is_full_range(box, list(box)) or not any(block.conditions for block in model.blocks)
        ):
            marginals = [_marginalise_model(block, box) for block in remaining]
            return inherit_declarations([model], marginals[0] if len(marginals) == 1 else Product(marginals))
    return Projection(model, [(x, low, high) for x, (low, high) in box.items()])
