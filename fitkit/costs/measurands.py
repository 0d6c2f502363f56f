"""The quantities that constraints measure, and the formulae of their costs."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import attrs
import numpy as np

from fitkit.costs.bin_statistics import build_deviance
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.caching import identity_cache, weak_cache
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import log
from fitkit.graph.tables import Slot
from fitkit.pdfs.domain import Requirement, not_negative, positive


class LinearForm(NamedTuple):
    """Quantities that are each one of `parameters` times the entry of `slopes`."""

    parameters: Sequence[Parameter]
    slopes: Array


@attrs.frozen(eq=False, slots=False)
class Measurand:
    """The part of a constraint that its toys share, and by which its graph is cached."""

    quantities: tuple[Expression, ...]
    #: For a Gaussian, the lower-triangular L of the covariance L Lᵀ, or its diagonal if that is all of it.
    #: For Poisson counts, the factor by which each quantity is multiplied.
    scale: Array

    @cached_property
    def linear_form(self) -> LinearForm | None:
        """The quantities as multiples of parameters; None for other formulae or with correlations."""
        if self.scale.ndim > 1:
            return None
        parameters, slopes = [], np.ones(len(self.quantities))
        for index, quantity in enumerate(self.quantities):
            if quantity.op == "multiply":
                constant, quantity = sorted(quantity.args, key=lambda node: node.op != "constant")
                if constant.op != "constant" or constant.payload is None or type(constant) is not Expression:
                    return None
                slopes[index] = constant.payload
            if not isinstance(quantity, Parameter):
                return None
            parameters.append(quantity)
        return LinearForm(parameters, slopes)


class ConstraintGraph(NamedTuple):
    formula: Expression
    #: L⁻¹ (quantity - mean): independent residuals of unit variance.
    pulls: Sequence[Expression] = ()


@identity_cache
def get_mean_slot(index: int) -> Slot:
    return Slot(f"centre {index}")


def build_pull(quantity: Expression, mean: Expression, sigma: Expression | float) -> Expression:
    return (quantity - mean) / sigma


@weak_cache
def build_gaussian_graph(measurand: Measurand, is_logarithmic: bool) -> ConstraintGraph:
    pulls: list[Expression] = []
    for index, (quantity, row) in enumerate(zip(measurand.quantities, measurand.scale.tolist(), strict=True)):
        mean: Expression = get_mean_slot(index)
        if is_logarithmic:
            quantity, mean = log(quantity / mean), ZERO
        if isinstance(row, list):
            mean += sum((entry * pull for entry, pull in zip(row, pulls, strict=False) if entry), ZERO)
        pulls.append(build_pull(quantity, mean, row[index] if isinstance(row, list) else row))
    return ConstraintGraph(sum((pull**2 for pull in pulls), ZERO), pulls)


@weak_cache
def build_poisson_graph(measurand: Measurand) -> ConstraintGraph:
    pairs = enumerate(zip(measurand.quantities, measurand.scale.tolist(), strict=True))
    return ConstraintGraph(sum((build_deviance(get_mean_slot(k), s * q) for k, (q, s) in pairs), ZERO))


@weak_cache
def build_log_normal_requirements(measurand: Measurand) -> Sequence[Requirement]:
    return [positive(measurand.quantities[0], "the quantity of a log-normal constraint")]


@weak_cache
def build_poisson_requirements(measurand: Measurand) -> Sequence[Requirement]:
    """Require each quantity to be at least 0. In a list, a parameter whose limit ensures that is omitted."""
    is_list = len(measurand.quantities) > 1
    return [
        not_negative(quantity, "the expected count of a Poisson constraint")
        for quantity in measurand.quantities
        if not (is_list and isinstance(quantity, Parameter) and quantity.bounds[0] >= 0)
    ]
