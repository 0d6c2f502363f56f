"""External measurements of parameters, as terms of a cost."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitkit.costs.bin_statistics import compute_deviances
from fitkit.costs.constraint_base import BaseConstraint, validate_quantities
from fitkit.costs.formula import expose_field
from fitkit.costs.measurands import (
    ConstraintGraph,
    Measurand,
    build_gaussian_graph,
    build_log_normal_requirements,
    build_poisson_graph,
    build_poisson_requirements,
)
from fitkit.costs.stacked_constraints import (
    GAUSSIAN_ROW,
    POISSON_ROW,
)
from fitkit.data.origins import identify_object
from fitkit.engine import Evaluator
from fitkit.engine.floats import convert_to_floats
from fitkit.errors import DomainError, InputError
from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.block_factor import compute_row_norms
from fitkit.estimates.covariance import compute_cholesky, set_read_only
from fitkit.estimates.validation import reorder_by_labels
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.blinding import BlindValue, get_blinding_offset
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import is_number
from fitkit.pdfs.domain import Requirement

_MAX_PRINTED_ENTRIES = 10


class Constraint(BaseConstraint):
    """A Gaussian measurement of a parameter or an expression: ((quantity - mean) / sigma)².

    For several correlated quantities it is rᵀ C⁻¹ r, with r = quantity - mean.

    Parameters
    ----------
    quantity : Expression or sequence of Expression
        The measured parameters, or formulae of parameters.
    mean : float or array_like
        The measured value of each quantity.
    sigma : float or array_like, optional
        The standard deviation of each quantity, if they are independent.
    covariance : array_like or Covariance, optional
        C, in place of `sigma`. If its rows have the names of the quantities, it is matched by name.

    Examples
    --------
    >>> import fitkit as fk
    >>> width = fk.Parameter("width", 2.6)
    >>> round(fk.Constraint(width, 2.4, 0.1)(), 9)
    4.0
    """

    _row_formula: Expression | None = GAUSSIAN_ROW

    def __init__(
        self,
        quantity: Expression | Sequence[Expression],
        mean: ArrayLike,
        sigma: ArrayLike | None = None,
        *,
        covariance: ArrayLike | Covariance | None = None,
    ) -> None:
        quantities = validate_quantities(quantity, Constraint)
        names = [q.name if type(q) is Parameter else str(q) for q in quantities]
        mean, sigma, covariance = (
            reorder_by_labels(names, argument) for argument in (mean, sigma, covariance)
        )
        label = f"The constraint on {', '.join(names[:8]):.120}{', ...' * (len(names) > 8)}"
        means = np.array(convert_to_floats(mean, f"{label}: the mean"), ndmin=1)
        if means.shape != (len(quantities),) or not np.isfinite(means).all():
            raise InputError(f"{label} needs one finite mean for each quantity, but got mean={mean!r:.80}.")
        if (sigma is None) == (covariance is None):
            raise InputError(
                f"{label} needs exactly one of sigma= and covariance=, but got "
                f"{'neither' if sigma is None else 'both'}."
            )
        if covariance is None:
            sigmas = np.array(convert_to_floats(sigma, f"{label}: sigma"), ndmin=1)
            if sigmas.shape != means.shape or not ((sigmas > 0) & (sigmas < math.inf)).all():
                raise InputError(f"{label} needs one positive, finite sigma per quantity, not {sigma!r:.80}.")
            factor = sigmas
        else:
            factor = compute_cholesky(covariance, f"{label}: the covariance")
            if len(factor) != len(means):
                raise InputError(
                    f"{label} has {len(means)} quantities, but a covariance for {len(factor)}. Pass "
                    f"covariance= of shape {(len(means), len(means))}."
                )
        super().__init__(Measurand(quantities, set_read_only(factor)), means)

    @property
    def factor(self) -> Array:
        """The lower-triangular L of the covariance C = L Lᵀ."""
        scale = self._state.measurand.scale
        return scale if scale.ndim > 1 else set_read_only(np.diag(scale))

    @property
    def sigmas(self) -> Array:
        """The standard deviation of each quantity."""
        scale = self._state.measurand.scale
        return compute_row_norms(scale) if scale.ndim > 1 else scale

    @property
    def is_correlated(self) -> bool:
        """Whether the covariance has entries outside its diagonal."""
        return int(np.count_nonzero(self._state.measurand.scale)) > len(self.quantities)

    @classmethod
    def from_estimate(cls, estimate: Estimate, parameters: Any) -> Constraint:
        """Constrain parameters to their values and covariance in an earlier result.

        Parameters
        ----------
        estimate : Estimate
            A valid fit result, or any other estimate.
        parameters : Parameter or sequence of Parameter
            The parameters to constrain, which are matched by name.

        Returns
        -------
        Constraint
            The multivariate Gaussian constraint.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Constraint.from_estimate(fk.Estimate({"a": 2.0}, covariance=[[0.25]]), fk.Parameter("a"))
        Constraint(a = 2 ± 0.5)
        """
        if not getattr(estimate, "valid", True):
            raise InputError(
                f"Constraint.from_estimate got a fit of {list(estimate.names)} that is not valid, so its "
                "covariance is unreliable. See estimate.message, and refit until estimate.valid is True."
            )
        quantities = validate_quantities(parameters, cls)
        covariance, blind = estimate.covariance.select(quantities), estimate.blind
        estimate.reject_derived_blind_values(covariance.names, "Constraint.from_estimate")
        pairs = zip(quantities, covariance.names, strict=True)
        quantities = tuple(_match_blind_value(q, blind) if name in blind else q for q, name in pairs)
        means = [estimate.values[name] for name in covariance.names]
        return cls(quantities, means, covariance=covariance).evolve_state(origin=identify_object(estimate))

    @identity_cached_property
    def _graph(self) -> ConstraintGraph:
        return build_gaussian_graph(self._state.measurand, isinstance(self, LogNormalConstraint))

    def residuals(self, values: Array) -> Array:
        """Compute L⁻¹ (mean - quantity) at `values` of `own_parameters`."""
        if self._linear_form is not None:
            return (self.mean - self._evaluate_quantities(values)) / self.sigmas
        return -Evaluator(self._graph.pulls, self.own_parameters, self.bindings)(values)

    def compute_expected_hessian(self, free: Sequence[Parameter], values: Array) -> Array:
        if self._is_stacked:
            return self.bind(free).expand(values, 2).dense_hessian
        pulls = self._graph.pulls
        results = Evaluator(pulls, self.own_parameters, self.bindings, by=free, order=1)(values)
        jacobian = results[len(pulls) :].reshape(len(pulls), len(free))
        return np.asarray(2 * jacobian.T @ jacobian)

    def _draw_mean(self, truth: Array, rng: np.random.Generator) -> Array:
        scale, normal = self._state.measurand.scale, rng.standard_normal(len(truth))
        return np.asarray(truth + (scale @ normal if scale.ndim > 1 else scale * normal))

    def __repr__(self) -> str:
        rows = zip(self.quantities, self.mean, self.sigmas, strict=True)
        return f"Constraint({_join_entries((f'{q} = {m:g} ± {s:g}' for q, m, s in rows), len(self.mean))})"


class LogNormalConstraint(Constraint):
    """A positive quantity that is known to within a factor: (ln(quantity / median) / ln(factor))².

    Parameters
    ----------
    quantity : Expression
        The measured parameter, or a formula of parameters.
    median : float
        The measured value, at which the term has its minimum.
    factor : float
        The uncertainty as a factor above 1: 1.2 for 20%.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.LogNormalConstraint(fk.Parameter("rate", 40), 10, factor=2)(), 9)
    4.0
    """

    _row_formula = None

    def __init__(self, quantity: Expression, median: float, factor: float) -> None:
        label = f"The log-normal constraint on {_validate_single_quantity(quantity, LogNormalConstraint)}"
        if not (is_number(median) and 0 < median < math.inf):
            raise InputError(f"{label} needs a positive, finite median, but got median={median!r}.")
        if not (is_number(factor) and 1 < factor < math.inf):
            raise InputError(f"{label} needs a factor above 1, such as 1.2 for 20%, but got {factor!r}.")
        super().__init__(quantity, median, math.log(factor))

    @classmethod
    def from_estimate(cls, estimate: Estimate, parameters: Any) -> Constraint:
        """Raise an `InputError`, because an estimate has Gaussian errors."""
        raise InputError(
            f"{cls.__name__}.from_estimate is unsupported: an estimate has Gaussian, not log-normal errors. "
            "Use fk.Constraint.from_estimate."
        )

    @property
    def requirements(self) -> Sequence[Requirement]:  # type: ignore[override]
        return build_log_normal_requirements(self._state.measurand)

    def _draw_mean(self, truth: Array, rng: np.random.Generator) -> Array:
        return truth * np.exp(super()._draw_mean(0 * truth, rng))

    def __repr__(self) -> str:
        factor = math.exp(self.factor[0, 0])
        return f"LogNormalConstraint({self.quantities[0]} = {self.mean[0]:g}, within a factor {factor:g})"


class PoissonConstraint(BaseConstraint):
    """A count k from a control sample with the expectation ν: 2 (ν - k + k ln(k / ν)).

    Parameters
    ----------
    expected : Expression or sequence of Expression
        ν. For a background b and a control region that is five times as large, it is `5 * b`.
    observed : float or array_like
        k for each of `expected`. It must not be negative, and need not be an integer.
    scale : float or array_like, default 1
        A positive factor of each of `expected`. With it, thousands of parameters need no formula each.

    Examples
    --------
    >>> import fitkit as fk
    >>> result = fk.fit(fk.PoissonConstraint(5 * fk.Parameter("b", 1), 16))
    >>> round(result.values["b"], 6), round(result.errors["b"], 6)
    (3.2, 0.8)
    """

    _row_formula = POISSON_ROW
    #: The factor by which each of `quantities` is multiplied.
    scale: Array = expose_field("_state.measurand.scale")

    def __init__(
        self, expected: Expression | Sequence[Expression], observed: ArrayLike, *, scale: ArrayLike = 1.0
    ) -> None:
        quantities = validate_quantities(expected, PoissonConstraint)
        label = f"The Poisson constraint on {_join_entries(map(str, quantities), len(quantities))}"
        counts = np.array(convert_to_floats(observed, f"{label}: observed"), ndmin=1)
        if counts.shape != (len(quantities),) or not ((counts >= 0) & (counts < math.inf)).all():
            raise InputError(
                f"{label} needs a count of at least 0 for each quantity, but got observed={observed!r:.80}."
            )
        factors = convert_to_floats(scale, f"{label}: scale")
        if factors.shape not in ((), counts.shape) or not ((factors > 0) & (factors < math.inf)).all():
            raise InputError(f"{label} needs one positive scale, or one per quantity, not {scale!r:.80}.")
        super().__init__(Measurand(quantities, set_read_only(np.full(counts.shape, factors))), counts)

    @identity_cached_property
    def _graph(self) -> ConstraintGraph:
        return build_poisson_graph(self._state.measurand)

    @property
    def requirements(self) -> Sequence[Requirement]:  # type: ignore[override]
        return build_poisson_requirements(self._state.measurand)

    def _compute_expectations(self, values: Array) -> Array:
        return self.scale * self._evaluate_quantities(values)

    def diagnose_failure(self, values: Array) -> str:
        observed = self.mean[np.argmax((self._compute_expectations(values) <= 0) & (self.mean > 0))]
        return f"observed={observed:g}, but the expected count is 0. Choose other starting values"

    def residuals(self, values: Array) -> Array:
        """Compute the signed square root of the deviance at `values` of `own_parameters`."""
        expected = self._compute_expectations(values)
        deviances = np.maximum(compute_deviances(self.mean, expected), 0.0)
        return np.asarray(np.sign(self.mean - expected) * np.sqrt(deviances))

    def compute_positive_expectations(self, values: Array) -> Array:
        """Internal: return the expected counts, or raise `DomainError` if their information is infinite."""
        if not ((expected := self._compute_expectations(values)) > 0).all():
            raise DomainError(
                f"{self!r} has no finite Fisher information at these parameter values, where the expected "
                "count is not positive. Change them."
            )
        return expected

    def compute_expected_hessian(self, free: Sequence[Parameter], values: Array) -> Array:
        expected = self.compute_positive_expectations(values)
        return self.evolve_state(mean=expected).bind(free).expand(values, 2).dense_hessian

    def _draw_mean(self, truth: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(truth).astype(float)

    def __repr__(self) -> str:
        rows = zip(self.scale.tolist(), self.quantities, self.mean, strict=True)
        entries = (f"{scale * quantity}, {count:g} observed" for scale, quantity, count in rows)
        return f"PoissonConstraint({_join_entries(entries, len(self.mean), '; ')})"


def _join_entries(entries: Iterable[str], count: int, separator: str = ", ") -> str:
    remainder = [f"{count - _MAX_PRINTED_ENTRIES} more"] if count > _MAX_PRINTED_ENTRIES else []
    return separator.join([*itertools.islice(entries, _MAX_PRINTED_ENTRIES), *remainder])


def _match_blind_value(quantity: Any, blind: Mapping[str, BlindValue]) -> Expression:
    """Return the blind value of `quantity`, which a blind result measures instead of the true value."""
    blind_value = getattr(quantity, "parameter", quantity)
    expected_offset = get_blinding_offset(blind[quantity.name])
    if not isinstance(blind_value, BlindValue) or get_blinding_offset(blind_value) != expected_offset:
        raise InputError(
            f"{quantity.name!r} is blind in the result, so it can only constrain a parameter that is blinded "
            "in the same way. Pass that parameter, or unblind the result first."
        )
    return blind_value


def _validate_single_quantity(quantity: Any, owner: type) -> Expression:
    if not isinstance(quantity, Expression) or quantity.axes:
        raise InputError(f"{owner.__name__} takes one Parameter or formula of parameters, not {quantity!r}.")
    return quantity
