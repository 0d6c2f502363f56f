"""Shapes that can integrate and sample their product with an acceptance, and sums of them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import attrs

from fitkit.graph import Expression, Observable
from fitkit.graph.expression import ZERO
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import integrate_formula
lazy from fitkit.pdfs.sampling.weighted_proposals import Proposal, mix_proposals


class WeightedForm(Protocol):
    """An unnormalised shape in `x`, multiplied by a weight that is initially 1."""

    @property
    def x(self) -> Observable:
        """The only continuous observable."""

    @property
    def formula(self) -> Expression:
        """The product of the shape and the weight."""

    @property
    def proposal(self) -> Proposal | None:
        """The proposal for rejection sampling of the product, if there is one."""

    def apply_weight(self, weight: Expression) -> WeightedForm:
        """Return the form multiplied by `weight`, a formula in any observables."""

    def integral(self, low: Expression, high: Expression) -> Expression:
        """Integrate the product over `x`."""

    def build_requirements(self) -> Sequence[Requirement]:
        """Return the requirements under which `integral` is accurate."""


class NumericalForm(NamedTuple):
    """A `WeightedForm` for any `formula`, such as a prompt peak beside decays."""

    x: Observable
    formula: Expression
    proposal: None = None

    def apply_weight(self, weight: Expression) -> NumericalForm:
        return self._replace(formula=self.formula * weight)

    def integral(self, low: Expression, high: Expression) -> Expression:
        return integrate_formula(self.formula, {self.x: (low, high)})

    def build_requirements(self) -> Sequence[Requirement]:
        return ()


@attrs.frozen(eq=False, slots=False)
class SumForm:
    """The `WeightedForm` of a sum of `terms`, each of which is integrated by its own method."""

    x: Observable
    terms: Sequence[WeightedForm]

    @property
    def formula(self) -> Expression:
        return sum((term.formula for term in self.terms), ZERO)

    @cached_property
    def proposal(self) -> Proposal | None:
        proposals = [term.proposal for term in self.terms if term.proposal is not None]
        return mix_proposals(proposals) if len(proposals) == len(self.terms) else None

    def apply_weight(self, weight: Expression) -> SumForm:
        return SumForm(self.x, [term.apply_weight(weight) for term in self.terms])

    def integral(self, low: Expression, high: Expression) -> Expression:
        return sum((term.integral(low, high) for term in self.terms), ZERO)

    def build_requirements(self) -> Sequence[Requirement]:
        return [requirement for term in self.terms for requirement in term.build_requirements()]
