"""Batched evaluation of one likelihood on many small datasets, which amortises the evaluator setup."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.costs.evaluation import BoundTerm
from fitkit.costs.formula import BoundFormula
from fitkit.costs.pdf_cost import PDFCost
from fitkit.errors import DomainError
from fitkit.graph import Array, Parameter


class TermBatch:
    """Terms of one model. The result for each is bit-identical to that of its separate evaluation."""

    def __init__(self, terms: Sequence[PDFCost], free: Sequence[Parameter]) -> None:
        self._terms, self._free = terms, free
        self._bound_terms: dict[int, BoundTerm] = {}
        self._batch_evaluator = self._shared_check = None
        largest = max(terms, key=operator.attrgetter("rows"))
        if len(terms) < 2 or largest.templates.uncertain_templates:
            return
        bound, formula = largest.bind(free), largest.formula
        if type(bound) is BoundFormula and all(term.formula is formula for term in terms):
            self._batch_evaluator = bound.get_evaluator(2).bind_datasets([term.bindings for term in terms])
            if not largest.model.conditions:
                self._shared_check = bound.domain_check  # the domain does not depend on the data

    def _get_bound_term(self, index: int) -> BoundTerm:
        if index not in self._bound_terms:
            bound = self._bound_terms[index] = self._terms[index].bind(self._free)
            if self._shared_check is not None and isinstance(bound, BoundFormula):
                bound.domain_check = self._shared_check
        return self._bound_terms[index]

    def compute_expansions(self, values: Array, indices: Any) -> tuple[Array, Array, Array]:
        """Compute the cost, gradient and Hessian of the terms `indices`, each at its row of `values`.

        The cost is infinite outside the domain.
        """
        size = len(self._free)
        if self._batch_evaluator is None:
            table = np.full((len(indices), 2 + size + size**2), math.nan)
        else:
            table = self._batch_evaluator(values, indices)
        # As in `BoundFormula`, column 1 is nonzero if a requirement may be violated.
        feasible_points = set()
        for k in np.flatnonzero((table[:, 1] != 0) | ~np.isfinite(table[:, 0])).tolist():
            try:
                if self._shared_check is None or not math.isfinite(table[k, 0]):
                    value, gradient, hessian, _ = self._get_bound_term(indices[k]).expand(values[k], 2)
                    table[k] = np.concatenate([np.array([value, 0.0]), gradient, np.ravel(hessian)])
                elif values[k].tobytes() not in feasible_points:
                    self._shared_check(values[k])
                    feasible_points.add(values[k].tobytes())
            except DomainError:
                table[k, 0], table[k, 1:] = math.inf, math.nan
        return table[:, 0], table[:, 2 : 2 + size], table[:, 2 + size :].reshape(len(indices), size, size)
