"""The optional capabilities of a cost term. Callers test for them with `isinstance`.

They are abstract base classes, because `ABCMeta` caches negative results per class, whereas a failing
`isinstance` on a runtime `typing.Protocol` inspects the instance on every call. `ResidualTerm`,
`SubsamplableTerm` and `ResamplableTerm` are structural: a cost that defines the method needs no base class.
`values` always holds the values of the term's `own_parameters`.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from fitkit.costs.cost import CostFunction
from fitkit.costs.fit_ranges import Window
from fitkit.errors import FitError
from fitkit.graph import Array, At, Parameter
from fitkit.pdfs import PDF


class _StructuralTerm(CostFunction, ABC):
    """Base of the protocols that match every class that defines their abstract methods."""

    @classmethod
    def __subclasshook__(cls, candidate: type) -> Any:
        is_protocol = cls.__module__ == __name__
        return (is_protocol and cls.__abstractmethods__.issubset(dir(candidate))) or NotImplemented


class ResidualTerm(_StructuralTerm):
    """A term with a goodness of fit. `measurements` gives its degrees of freedom."""

    @abstractmethod
    def residuals(self, values: Array) -> Array:
        """Compute the normalised residuals, data minus model, whose squares sum to the chi-square."""


class SubsamplableTerm(_StructuralTerm):
    """A term whose minimum can be approximated on a subsample of its `rows`."""

    @abstractmethod
    def thinned(self, stride: int) -> CostFunction:
        """Build an estimate of this term from one row in every `stride`."""


class ResamplableTerm(_StructuralTerm):
    """A term that can generate toy data."""

    @abstractmethod
    def remeasured(self, at: At, rng: np.random.Generator | None) -> CostFunction:
        """Build this term for data generated at the true values `at`; Asimov data if `rng` is None."""


class BatchResamplableTerm(ResamplableTerm):
    """A term that generates several toys faster in one call than separately."""

    @abstractmethod
    def generate_toys(self, at: At, rng: np.random.Generator, count: int) -> Sequence[CostFunction]:
        """Build this term for `count` toy datasets generated at the true values `at`."""


class ModelTerm(CostFunction):
    """A term that compares a PDF with `data`, which are events or a histogram."""

    model: PDF
    #: The fit range as disjoint windows; None for the full range.
    windows: tuple[Window, ...] | None
    #: Whether the term compares the number of events with the yields of `model`.
    extended: bool
    #: The label of the term's channel in a `Simultaneous` model; None for any other model.
    channel: Hashable | None


class LeastSquaresTerm(CostFunction, ABC):
    """A sum of squared residuals."""

    #: The name of the robust loss; None for ordinary least squares.
    loss: str | None

    @property
    @abstractmethod
    def residual_std(self) -> float | None:
        """The error assumed for each point if the data have no errors; otherwise None."""

    @abstractmethod
    def is_linear(self, free: Sequence[Parameter]) -> bool:
        """Return whether the residuals are linear in `free`."""

    @abstractmethod
    def linearise_residuals(self) -> Self:
        """Build the same term with the Gauss-Newton Hessian 2 JᵀJ and its factor."""

    @abstractmethod
    def remove_x_errors(self) -> Self:
        """Build a term without x errors, whose minimum approximates this term's. May return `self`."""

    @abstractmethod
    def estimate_residual_std(self, values: Array, ndf: float) -> Self:
        """Build the same term with `residual_std` estimated from the residuals at `values`."""

    @abstractmethod
    def replace_residual_std(self, residual_std: float) -> Self:
        """Build the same term with the given `residual_std`."""


class CovarianceTerm(CostFunction):
    """A term that contributes more than its Hessian to a covariance. Derivatives are by `free`."""

    def compute_expected_hessian(self, free: Sequence[Parameter], values: Array) -> Array:
        """Compute the expectation of the Hessian at the true `values`: twice the Fisher information."""
        raise _build_information_error(self)

    def compute_gradient_variance(self, free: Sequence[Parameter], values: Array) -> Array | None:
        """Compute the covariance of the gradient; None if it is 2 H, as for a true likelihood."""
        return None


def compute_residuals(term: CostFunction, values: Array) -> Array:
    """Return `term.residuals(values)`, or raise a `FitError` if `term` is not a `ResidualTerm`."""
    if not isinstance(term, ResidualTerm):
        raise FitError(
            f"{type(term).__name__} has no chi-square or deviance, so its value is not a goodness-of-fit "
            "statistic. Fit binned data, or test the fit with toys."
        )
    return term.residuals(values)


def resample_term(term: CostFunction, at: At, rng: np.random.Generator | None) -> CostFunction:
    """Return `term.remeasured(at, rng)`, or raise a `FitError` if `term` is not a `ResamplableTerm`."""
    if not isinstance(term, ResamplableTerm):
        raise FitError(f"{term!r:.80} has no model from which to draw new data. Define remeasured(at, rng).")
    return term.remeasured(at, rng)


def generate_toys(term: CostFunction, at: At, rng: np.random.Generator, count: int) -> Sequence[CostFunction]:
    """Build `term` for `count` toy datasets, in one batch if it supports that."""
    if isinstance(term, BatchResamplableTerm):
        return term.generate_toys(at, rng, count)
    return [resample_term(term, at, rng) for _ in range(count)]


def compute_expected_hessian(term: CostFunction, free: Sequence[Parameter], values: Array) -> Array:
    """Return the expected Hessian, or raise a `FitError` if `term` is not a `CovarianceTerm`."""
    if not isinstance(term, CovarianceTerm):
        raise _build_information_error(term)
    return term.compute_expected_hessian(free, values)


def get_channel(term: CostFunction) -> Hashable | None:
    """Return `term.channel`, or None if `term` is not a `ModelTerm`."""
    return term.channel if isinstance(term, ModelTerm) else None


def get_residual_std(term: CostFunction) -> float | None:
    """Return `term.residual_std`, or None if `term` is not a `LeastSquaresTerm`."""
    return term.residual_std if isinstance(term, LeastSquaresTerm) else None


def _build_information_error(term: CostFunction) -> FitError:
    return FitError(f"The Fisher information of {term!r:.80} is not known. Use the default HESSE errors.")
