"""Costs that are one expression, which the engine differentiates and compiles."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.costs.cost import CostFunction
from fitkit.costs.evaluation import BoundTerm, Expansion
from fitkit.costs.traits import Smoothness, TermTraits
from fitkit.engine import Evaluator
from fitkit.errors import DomainError
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.caching import identity_cached_property, weak_cache
from fitkit.graph.derivatives import has_nonsmooth_dependence
from fitkit.graph.expression import ZERO, create_node, sort_nodes_topologically
from fitkit.graph.operations import get_operation
from fitkit.graph.parameter import collect_parameters, find_parameter_index
from fitkit.graph.representatives import is_builtin_instance, map_parameters
from fitkit.graph.tables import Bindings, Slot
from fitkit.pdfs.domain import DomainCheck, Requirement, build_disjunction

#: A slot, so that changing the strength of a barrier does not recompile it.
_BARRIER_STRENGTH = Slot("barrier strength")

# Cached, because fits of one model to many datasets analyse the same graph.
_collect_cached_parameters = weak_cache(collect_parameters)
_has_kinks = weak_cache(has_nonsmooth_dependence)


def get_parameters(root: Expression, *other_roots: Expression) -> tuple[Parameter, ...]:
    """Return `collect_parameters`, cached unless `root` is a leaf, which its own entry would keep alive."""
    return (_collect_cached_parameters if root.args else collect_parameters)(root, *other_roots)


def expose_field(path: str) -> Any:
    """Create a read-only property that returns the attribute at the dotted `path`."""
    return property(operator.attrgetter(path))


class FormulaCost(CostFunction):
    """A cost that is one expression. A subclass defines `formula` and, if it has data, `bindings`.

    A cost from which variants are derived, such as toys and subsamples, keeps all attributes that vary in
    the frozen record `_state`.
    """

    #: The conditions on the parameters under which `formula` is defined.
    requirements: Sequence[Requirement] = ()
    _state: Any

    @property
    def formula(self) -> Expression:
        """The cost as a scalar expression."""
        raise NotImplementedError

    @property
    def bindings(self) -> Bindings:
        """The values of the columns and slots of `formula`."""
        return {}

    @property
    def selectors(self) -> Sequence[Parameter]:
        """The discrete parameters that select branches of `formula`. Other branches are not evaluated."""
        return ()

    @cached_property
    def own_parameters(self) -> tuple[Parameter, ...]:
        return self._collect_own_parameters()

    def _collect_own_parameters(self) -> tuple[Parameter, ...]:
        return get_parameters(self.formula, *(requirement.margin for requirement in self.requirements))

    @property
    def representative(self) -> Self:
        """Internal: this cost on the first model with its structure, whose analyses are in the caches.

        Its `own_parameters` correspond by position. Their values, limits and fixed flags must not be read.
        """
        return self if self._other_representative is None else self._other_representative

    @identity_cached_property
    def _other_representative(self) -> Self | None:
        """None stands for `self`, because a reference cycle would delay the release of the data."""
        return self._build_representative() if is_builtin_instance(self) else None

    def _build_representative(self) -> Self | None:
        return None

    def map_to_representative(self, parameters: Sequence[Parameter]) -> Sequence[Parameter]:
        """Internal: return the counterparts of `parameters` in `representative`."""
        if (other := self._other_representative) is None:
            return parameters
        return map_parameters(parameters, self.own_parameters, other.own_parameters)

    @cached_property
    def traits(self) -> TermTraits:
        return self._build_traits()

    def _build_traits(self, row_formula: Expression | None = None, **fields: Any) -> TermTraits:
        """Build the traits with additional `fields`. Data kinks are detected in `row_formula`, if given.

        Functions in `fields` must not refer to `self`: a reference cycle would delay the release of the data.
        """
        formula = self.formula
        return TermTraits(
            row_count=self.rows,
            domain=self.requirements,
            has_exact_derivatives=not has_python_callback(formula),
            classify_smoothness=partial(classify_formula_smoothness, formula, row_formula),
            **fields,
        )

    def bind(self, free: Sequence[Parameter]) -> BoundTerm:
        return BoundFormula(self, free)

    def evolve_state(self, **changes: Any) -> Self:
        """Build a cost of the same class, with empty caches and these fields of `_state` replaced."""
        derived = object.__new__(type(self))
        vars(derived).update(self.__getstate__(), _state=attrs.evolve(self._state, **changes))
        return derived

    def diagnose_failure(self, values: Array) -> str:
        """Describe why `formula` is not finite at `values` of `own_parameters`."""
        return "its formula is not finite. Choose other starting values"

    def build_domain_error(self, values: Array, cost_value: float) -> DomainError:
        """Build the error for a `cost_value` that is not finite at `values` of `own_parameters`."""

        def format_message() -> str:
            point = ", ".join(f"{p.name} = {v:g}" for p, v in zip(self.own_parameters, values, strict=True))
            return f"{type(self).__name__} is {cost_value} at {point}: {self.diagnose_failure(values)}."

        return UndefinedCostError(format_message)


@weak_cache
def has_python_callback(formula: Expression) -> bool:
    return any(node.op == "call" for node in sort_nodes_topologically([formula]))


def classify_formula_smoothness(
    formula: Expression, row_formula: Expression | None, free: Sequence[Parameter]
) -> Smoothness:
    variables = tuple(free)
    if row_formula is not None and _has_kinks(row_formula, variables):
        return Smoothness.DATA_KINKS
    if not _has_kinks(formula, variables, False):
        return Smoothness.SMOOTH
    has_data_kinks = row_formula is None and _has_kinks(formula, variables)
    return Smoothness.DATA_KINKS if has_data_kinks else Smoothness.PARAMETER_KINKS


def select_subsample(row_count: int, stride: int) -> NDArray[np.intp]:
    """Select one row index per `stride`, at quasi-random offsets that avoid aliasing with periodic data."""
    blocks, golden_ratio = np.arange(row_count // stride), (math.sqrt(5) - 1) / 2
    return blocks * stride + (blocks * golden_ratio % 1 * stride).astype(np.intp)


class BoundFormula:
    """The evaluators of a `FormulaCost`, one for each derivative order and choice of its `selectors`."""

    def __init__(self, cost: FormulaCost, free: Sequence[Parameter]) -> None:
        self._cost, self._representative = cost, cost.representative
        self._free, cost = cost.map_to_representative(free), self._representative
        self._evaluators: dict[tuple[int, tuple[float, ...]], Evaluator] = {}
        self._selector_indices = [find_parameter_index(cost.own_parameters, p) for p in cost.selectors]
        self._call_count = 0

    def select_executor(self, calls: int) -> None:
        self._call_count = calls
        for evaluator in self._evaluators.values():
            evaluator.select_executor(calls)

    def expand(self, values: Array, order: int) -> Expansion:
        try:
            results = self.get_evaluator(order, tuple([values[i] for i in self._selector_indices]))(values)
        except DomainError:
            self.domain_check(values)  # a violated requirement is more informative than a failed integral
            raise
        if results[1]:
            self.domain_check(values)
        if not math.isfinite(results[0]):
            raise self._cost.build_domain_error(values, results[0])
        free_count = len(self._free)
        hessian = results[2 + free_count :].reshape((free_count, free_count) if order > 1 else (0, 0))
        return Expansion(float(results[0]), results[2 : 2 + free_count], hessian)

    @cached_property
    def domain_check(self) -> DomainCheck:
        cost = self._representative
        return DomainCheck(cost.requirements, cost.own_parameters, cost.bindings)

    def get_evaluator(self, order: int, choice: tuple[float, ...] = ()) -> Evaluator:
        """Return the evaluator of the cost, a flag that requests `domain_check`, and the derivatives."""
        if (order, choice) not in self._evaluators:
            cost = self._representative
            # The cache key is the last requirement: it belongs to the outermost model and is freed first.
            violation_flag = _build_violation_flag(*cost.requirements[::-1]) if cost.requirements else ZERO
            outputs = [cost.formula, violation_flag]
            if choice:
                outputs = _select_branches(cost.formula, violation_flag, tuple(cost.selectors), choice)
            evaluator = Evaluator(
                outputs,
                cost.own_parameters,
                cost.bindings,
                by=self._free,
                order=order,
                differentiated_count=1,
            )
            if self._call_count:
                evaluator.select_executor(self._call_count)
            self._evaluators[order, choice] = evaluator
        return self._evaluators[order, choice]


@weak_cache
def _select_branches(
    formula: Expression, flag: Expression, selectors: tuple[Parameter, ...], choice: tuple[float, ...]
) -> list[Expression]:
    """Replace each where(selector == number, a, b) in `formula` and `flag` by the branch for `choice`."""
    values: dict[Expression, float] = dict(zip(selectors, choice, strict=True))

    def get_operands(node: Expression) -> Sequence[Expression]:
        if get_operation(node.op).is_select and (condition := node.args[0]).op == "equal":
            selector, number = condition.args
            if selector in values and number.op == "constant":
                return [node.args[1 if values[selector] == number.payload else 2]]
        return node.args

    copies: dict[Expression, Expression] = {}
    for node in sort_nodes_topologically([formula, flag], operands=get_operands):
        args = tuple(copies[arg] for arg in get_operands(node))
        if len(args) < len(node.args):
            copies[node] = args[0]
        else:
            copies[node] = create_node(node.op, args, node.payload) if args else node
    return [copies[formula], copies[flag]]


@weak_cache
def _build_violation_flag(*requirements: Requirement) -> Expression:
    """Build an inexpensive expression that is true wherever one of `requirements` may be violated."""
    return build_disjunction(requirement.possible_violation for requirement in requirements)


class UndefinedCostError(DomainError):
    """A `DomainError` with a lazy message, because locating the non-finite row takes a pass over the data."""

    def __init__(self, format_message: Callable[[], str]) -> None:
        super().__init__()
        self._format_message = format_message

    def __str__(self) -> str:
        return self._format_message()

    def __reduce__(self) -> tuple[Any, ...]:
        return DomainError, (str(self),)


def build_barrier(term: CostFunction, strength: float) -> CostFunction | None:
    """Build the barrier term for the requirements of `term` that are not box bounds; None without any."""
    barriers = [requirement.barrier for requirement in term.traits.domain if requirement.bound is None]
    if not barriers:
        return None
    return _Barrier(sum(barriers, ZERO), term.bindings if isinstance(term, FormulaCost) else {}, strength)


class _Barrier(FormulaCost):
    """A term that diverges at the boundary of the domain of a cost."""

    formula, bindings = expose_field("_formula"), expose_field("_bindings")

    def __init__(self, barrier: Expression, bindings: Bindings, strength: float) -> None:
        self._formula, self._bindings = _BARRIER_STRENGTH * barrier, {**bindings, _BARRIER_STRENGTH: strength}
