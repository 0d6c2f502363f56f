"""Many independent constraints on single parameters, evaluated as the rows of one formula."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fitkit.costs.bin_statistics import build_deviance
from fitkit.costs.evaluation import Expansion
from fitkit.costs.measurands import LinearForm, build_pull
from fitkit.errors import DomainError
from fitkit.estimates.hessian_operator import HessianOperator
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.tables import Column
lazy from fitkit.engine.arrays.row_function import RowFunction

#: Fewer measurements are faster as scalar formulae.
MIN_STACKED_MEASUREMENTS = 8
_QUANTITY, _MEAN, _SCALE = map(Column, ["constrained quantity", "measured value", "scale"])
GAUSSIAN_ROW = build_pull(_QUANTITY, _MEAN, _SCALE) ** 2
POISSON_ROW = build_deviance(_MEAN, _SCALE * _QUANTITY)


class ConstraintRows(NamedTuple):
    """The measurements of one constraint, with `scale` as in `Measurand`."""

    form: LinearForm
    mean: Array
    scale: Array


class StackedConstraints:
    """The sum of `row_formula` over the rows of all `parts`. Its Hessian is diagonal."""

    def __init__(self, row_formula: Expression, parts: Sequence[ConstraintRows]) -> None:
        self.row_formula = row_formula
        self.row_parameters = [parameter for part in parts for parameter in part.form.parameters]
        self.slopes = np.concatenate([part.form.slopes for part in parts])
        self.mean = np.concatenate([part.mean for part in parts])
        self.scale = np.concatenate([part.scale for part in parts])
        self.own_parameters = tuple(dict.fromkeys(self.row_parameters))

    def bind(self, free: Sequence[Parameter]) -> BoundConstraints:
        return BoundConstraints(self, self.own_parameters, free)


class BoundConstraints:
    """The `BoundTerm` of `stack`, as a function of the values of `parameters`."""

    def __init__(
        self, stack: StackedConstraints, parameters: Sequence[Parameter], free: Sequence[Parameter]
    ) -> None:
        self._stack, self._free_count = stack, len(free)
        value_index = {parameter: index for index, parameter in enumerate(parameters)}
        free_index = {parameter: index for index, parameter in enumerate(free)}
        self._value_indices = np.array([value_index[p] for p in stack.row_parameters])
        #: The derivatives by fixed parameters are collected in one surplus entry.
        self._free_indices = np.array([free_index.get(p, len(free)) for p in stack.row_parameters])
        self._function = RowFunction(
            stack.row_formula, _QUANTITY, {_MEAN: stack.mean, _SCALE: stack.scale}, 2
        )

    def select_executor(self, calls: int) -> None:
        """Do nothing: compiling so little arithmetic would not pay."""

    def expand(self, values: Array, order: int) -> Expansion:
        stack = self._stack
        quantities = stack.slopes * values[self._value_indices]
        costs, *derivatives = self._function.evaluate_rows(quantities, order)
        if stack.row_formula is POISSON_ROW:
            costs[quantities < 0] = math.nan
        if not math.isfinite(value := float(costs.sum())):
            row = int(np.argmin(np.isfinite(costs)))
            raise DomainError(
                f"The constraint on {stack.row_parameters[row].name} is {costs[row]} at the value "
                f"{values[self._value_indices[row]]:g}, for the measurement {stack.mean[row]:g}. An expected "
                "count must be positive, unless the observed one is 0. Choose other starting values."
            )
        if not order:
            return Expansion(value)
        gradient = self._sum_rows(derivatives[0] * stack.slopes)
        if order == 1:
            return Expansion(value, gradient)
        diagonal = self._sum_rows(derivatives[1] * stack.slopes**2)
        return Expansion(value, gradient, HessianOperator.from_diagonal(diagonal))

    def _sum_rows(self, derivatives: Array) -> Array:
        return np.bincount(self._free_indices, derivatives, self._free_count + 1)[:-1].astype(float)
