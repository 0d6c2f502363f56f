"""The properties of a cost term from which the minimiser selects its strategy."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fitkit.graph import Parameter
from fitkit.graph.representatives import map_parameters
from fitkit.pdfs import PDF, Template
from fitkit.pdfs.domain import Bound, Requirement


class Smoothness(enum.Enum):
    """The differentiability of a term with respect to its free parameters."""

    SMOOTH = enum.auto()
    #: Non-differentiable only at isolated parameter values, as |a| is. The minimum may be at such a value.
    PARAMETER_KINKS = enum.auto()
    #: Each data row may contribute a kink or a step, so the analytic Hessian is unreliable.
    DATA_KINKS = enum.auto()


@attrs.frozen(eq=False, kw_only=True, slots=False)
class TermTraits:
    """The properties of one term. The defaults describe a smooth likelihood without data.

    Smoothness and convexity depend on the free parameters and need a graph analysis, so they are functions
    of the free parameters and are evaluated on demand.
    """

    #: The number of events, bins or points in the fit range; None for a term without data.
    row_count: int | None = None
    #: Whether the rows are quadrature nodes of Asimov data, so that `row_count` is no sample size.
    is_asimov: bool = False
    #: The number of events or points outside the fit range.
    excluded_count: int = 0
    #: Σw² / Σ|w|, the factor by which weights scale the term, and so its increase at one standard deviation.
    weight_scale: float = 1.0
    #: The requirements on the parameter values.
    domain: Sequence[Requirement] = ()
    #: The templates whose statistical errors the term includes. Other terms may share them.
    uncertain_templates: Sequence[Template] = ()
    #: False if the term calls a Python function, which is differentiated numerically.
    has_exact_derivatives: bool = True
    #: Whether the sum of the squared residuals has a chi-square distribution, and so a p-value.
    follows_chi_square: bool = True
    classify_smoothness: Callable[[Sequence[Parameter]], Smoothness] = lambda free: Smoothness.SMOOTH
    #: Whether the term is known to have a single minimum, as for a model that is linear in `free`.
    is_convex: Callable[[Sequence[Parameter]], bool] = lambda free: False

    @functools.cached_property
    def bounds(self) -> list[tuple[Bound, bool]]:
        """The requirements of `domain` that are limits on one parameter, and whether each is strict."""
        return [(r.bound, r.strict) for r in self.domain if r.bound is not None]

    def transfer_to_model(self, model: PDF) -> TermTraits:
        """Return these traits, which are those of a cost of its `representative`, for the cost of `model`."""
        sources, targets = model.parameters, model.representative.parameters
        traits = attrs.evolve(
            self,
            domain=_DeferredDomain(model),
            classify_smoothness=lambda free: self.classify_smoothness(map_parameters(free, sources, targets)),
            is_convex=lambda free: self.is_convex(map_parameters(free, sources, targets)),
        )
        parameters = model.adopt_parameters(bound.parameter for bound, _ in self.bounds)
        pairs = zip(parameters, self.bounds, strict=True)
        vars(traits)["bounds"] = [(Bound(p, *bound[1:]), is_strict) for p, (bound, is_strict) in pairs]
        return traits


class _DeferredDomain(Sequence[Requirement]):
    """The requirements of a model, which it builds only if a fit reaches the boundary of its domain."""

    def __init__(self, model: PDF) -> None:
        self._model = model

    def __getitem__(self, index: Any) -> Any:
        return self._model.requirements[index]

    def __len__(self) -> int:
        return len(self._model.representative.requirements)
