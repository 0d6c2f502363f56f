"""The constraints of a model, split into the terms that the writers emit."""

from typing import Any, NamedTuple

from fitkit.costs import Constraint, LogNormalConstraint, PoissonConstraint
from fitkit.errors import InputError
from fitkit.graph import Expression
from fitkit.pdfs import PDF


class Term(NamedTuple):
    """The measurement `mean` of one quantity, of the `kind` "gaussian", "lognormal" or "poisson"."""

    kind: str
    quantity: Expression
    mean: float
    #: The standard deviation, of the logarithm if it is log-normal, or the Poisson mean per unit quantity.
    scale: float

    @property
    def relative_error(self) -> float:
        return float(self.scale**-0.5) if self.kind == "poisson" else self.scale


class ConstraintTerms:
    """The terms of a model. A writer pops those that its modifiers imply, and must emit the rest."""

    def __init__(self, model: PDF) -> None:
        self.correlated: list[Constraint] = []
        self._terms: dict[Expression, list[Term]] = {}
        self._popped: dict[Expression, Term | None] = {}
        for constraint in model.constraints:
            scales: Any
            if type(constraint) is PoissonConstraint:
                kind, scales = "poisson", constraint.scale
            elif type(constraint) not in (Constraint, LogNormalConstraint):
                raise InputError(f"The constraint {constraint!r:.100} cannot be written. Use fk.save.")
            elif constraint.is_correlated:
                self.correlated.append(constraint)
                continue
            else:
                kind, scales = (
                    "gaussian" if type(constraint) is Constraint else "lognormal",
                    constraint.sigmas,
                )
            for quantity, mean, scale in zip(constraint.quantities, constraint.mean, scales, strict=True):
                term = Term(kind, quantity, float(mean), float(scale))
                term = _extract_poisson_scale(term) if kind == "poisson" else term
                self._terms.setdefault(term.quantity, []).append(term)

    def pop_term(self, quantity: Expression) -> Term | None:
        """Remove and return the first term of `quantity`. Further calls return the same one."""
        if quantity not in self._popped:
            self._popped[quantity] = self._terms[quantity].pop(0) if quantity in self._terms else None
        return self._popped[quantity]

    @property
    def remaining(self) -> list[Term]:
        return [term for terms in self._terms.values() for term in terms]


def _extract_poisson_scale(term: Term) -> Term:
    """Move the constant of a quantity `constant * parameter` into the scale."""
    if term.quantity.op == "multiply":
        constant, other = sorted(term.quantity.args, key=lambda operand: operand.op != "constant")
        if constant.op == "constant" and constant.payload > 0:
            return term._replace(quantity=other, scale=term.scale * constant.payload)
    return term
