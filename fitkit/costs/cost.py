"""The base class of all costs, and their sums."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

from fitkit.costs.evaluation import BoundTerm, Expansion, Objective, Term
from fitkit.costs.traits import TermTraits
from fitkit.errors import InputError
from fitkit.graph import Array, At, Parameter
from fitkit.graph.caching import collect_cache_names
from fitkit.graph.parameter import build_duplicate_name_error, deduplicate_parameters, resolve_values
from fitkit.pdfs.constraint_sets import find_repeated_measurements


class CostFunction:
    """The function that a fit minimises. Every cost is on the chi-square scale, -2 ln L, so costs add.

    A cost reads the current values of its parameters on every call.

    A cost that is one expression derives from `FormulaCost`. Any other cost derives from this class and
    defines `own_parameters` and `bind`. These optional members enable further features:

    - `residuals(values)`, with `measurements`: the goodness of fit.
    - `thinned(stride)`, with `rows`: a start on a subsample.
    - `remeasured(at, rng)`: toys and Asimov data.

    Examples
    --------
    >>> import fitkit as fk
    >>> a = fk.Parameter("a", 1.0)
    >>> cost = fk.Constraint(a, 0, 1) + fk.Constraint(a, 4, 2)
    >>> cost(), cost(at={"a": 0}), cost.gradient(), cost.hessian()
    (3.25, 4.0, array([0.5]), array([[2.5]]))
    """

    #: A constraint is counted once, however many models and sums include it.
    is_constraint: ClassVar[bool] = False
    #: The measured data; None for a cost without any.
    data: Any = None

    def __call__(self, *, at: At = None) -> float:
        """Evaluate the cost.

        Parameters
        ----------
        at : mapping or FitResult, optional
            Values that replace the current values of some or all parameters.

        Returns
        -------
        float
            -2 ln L, or the chi-square.

        Raises
        ------
        DomainError
            If the values are outside the domain of the model.
        """
        return self._compute_expansion(at, 0).value

    def gradient(self, *, at: At = None) -> Array:
        """Compute the first derivatives of the cost.

        Parameters
        ----------
        at : mapping or FitResult, optional
            Values that replace the current values of some or all parameters.

        Returns
        -------
        ndarray, shape (n,)
            The gradient, in the order of `free_parameters`.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Constraint(fk.Parameter("a"), 0, 1).gradient(at={"a": 3})
        array([6.])
        """
        return self._compute_expansion(at, 1).gradient

    def hessian(self, *, at: At = None) -> Array:
        """Compute the second derivatives H of the cost. At the minimum, the covariance is 2 H⁻¹.

        Parameters
        ----------
        at : mapping or FitResult, optional
            Values that replace the current values of some or all parameters.

        Returns
        -------
        ndarray, shape (n, n)
            The Hessian, in the order of `free_parameters`.

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Constraint(fk.Parameter("a"), 0, 2).hessian()
        array([[0.5]])
        """
        return self._compute_expansion(at, 2).dense_hessian

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """All parameters, free or fixed, in the order of their creation."""
        return deduplicate_parameters([p for term in self.terms for p in term.own_parameters])

    @property
    def free_parameters(self) -> tuple[Parameter, ...]:
        """The parameters that are not fixed."""
        return tuple(parameter for parameter in self.parameters if not parameter.fixed)

    @property
    def terms(self) -> tuple[CostFunction, ...]:
        """The single terms that sum to this cost, including the constraints of its model."""
        return (self,)

    @property
    def own_parameters(self) -> tuple[Parameter, ...]:
        """The parameters of this term, without those of its model's constraints."""
        raise NotImplementedError

    def bind(self, free: Sequence[Parameter]) -> BoundTerm:
        """Prepare this term, without its model's constraints, for repeated evaluation.

        Parameters
        ----------
        free : sequence of Parameter
            Those of `own_parameters` by which to differentiate.

        Returns
        -------
        BoundTerm
            An object whose `expand(values, order)` takes the values of `own_parameters`.

        Examples
        --------
        >>> import numpy as np, fitkit as fk
        >>> a = fk.Parameter("a")
        >>> fk.Constraint(a, 0, 1).bind([a]).expand(np.array([3.0]), 1).gradient
        array([6.])
        """
        raise NotImplementedError

    @property
    def merge_key(self) -> Hashable | None:
        """Internal: the terms of a cost with an equal key, unless None, are passed to `merge_terms`."""
        return None

    def merge_terms(self, terms: Sequence[Any]) -> Sequence[Term]:
        """Internal: build fewer terms with the same sum as `terms`, of which this one is the first."""
        return terms

    @property
    def rows(self) -> int | None:
        """The number of events, bins or points in the fit range; None for a term without data."""
        return None

    @property
    def measurements(self) -> int | None:
        """The number of independent residuals; None for a term without residuals."""
        return None

    @property
    def traits(self) -> TermTraits:
        """The properties of this term from which the minimiser selects its strategy."""
        return TermTraits(row_count=self.rows)

    def __add__(self, other: CostFunction) -> CostSum:
        return CostSum([self, other])

    def __radd__(self, other: Any) -> CostFunction:
        is_sum_start = isinstance(other, int) and other == 0
        return self if is_sum_start else CostSum([other, self])

    def __mul__(self, factor: Any) -> NoReturn:
        raise InputError(
            f"{self!r:.80} cannot be scaled by {factor!r:.40}, because that would change its errors. Every "
            "cost is -2 ln L already, so add it unscaled. To reduce the weight of data, enlarge their errors."
        )

    __rmul__ = __truediv__ = __mul__

    @cached_property
    def _objective(self) -> Objective | None:
        """That of the latest call."""
        return None

    def _compute_expansion(self, at: At, order: int) -> Expansion:
        free, values = self.free_parameters, resolve_values(self.parameters, at)
        objective = self._objective
        if objective is None or list(map(id, objective.free)) != list(map(id, free)):
            objective = self._objective = Objective(self.terms, self.parameters, free)
        return objective.compute_expansion(values, order)

    def __getstate__(self) -> dict[str, Any]:
        cache_names = collect_cache_names(type(self))
        return {name: value for name, value in vars(self).items() if name not in cache_names}


def deduplicate_constraints(terms: Sequence[Any]) -> tuple[CostFunction, ...]:
    """Remove repeated measurements. A partly repeated constraint becomes conditional on that part."""
    terms = [term.get_joint_constraint() if term.is_constraint else term for term in terms]
    masks = find_repeated_measurements(term for term in terms if term.is_constraint)
    distinct_terms = []
    for term in terms:
        if not term.is_constraint:
            distinct_terms.append(term)
        elif mask := masks.pop(term, None):
            distinct_terms.append(term.build_conditional_measurement(mask) if any(mask) else term)
    return tuple(distinct_terms)


def _collect_origins(terms: Sequence[Any]) -> set[str | None]:
    """Return the origins of the constraints in `terms`, with None for all that were loaded without one."""
    keys = [term.measurement_keys[0] for term in terms if term.is_constraint]
    return {None if key.load_id else key.origin for key in keys}


class _SumIndex(NamedTuple):
    """What a sum compares further terms with."""

    origins: set[str | None]
    parameters_by_name: dict[str, Parameter]


class CostSum(CostFunction):
    """The sum of independent costs, which may share parameters. `a + b` creates one."""

    def __init__(self, costs: Sequence[CostFunction]) -> None:
        for cost in costs:
            if not isinstance(cost, CostFunction):
                raise InputError(
                    f"Only a cost can be added to a cost, but got {cost!r:.60}. Wrap it in fk.CustomCost."
                )
        # `sum` extends a sum one term at a time, so the terms of a leading sum are not examined again.
        head = costs[0] if costs and isinstance(costs[0], CostSum) else None
        terms = [term for cost in costs[head is not None :] for term in cost.terms]
        origins = _collect_origins(terms)
        # The new sum takes over the index, because a copy would make `sum` quadratic in time.
        index = None if head is None else vars(head).pop("_index", None) or head._build_index()
        if head is None or index is None or not origins.isdisjoint(index.origins):
            self._terms = deduplicate_constraints([*(head.terms if head else ()), *terms])
            self.parameters  # noqa: B018  (validates that parameter names are unique)
            return
        self._terms = head._terms + (deduplicate_constraints(terms) if origins else tuple(terms))
        index.origins.update(origins)
        by_name, self._index = index.parameters_by_name, index
        for term in terms:
            for parameter in term.own_parameters:
                if by_name.setdefault(parameter.name, parameter) is not parameter:
                    raise build_duplicate_name_error(parameter.name)

    @cached_property
    def _index(self) -> _SumIndex:
        return self._build_index()

    def _build_index(self) -> _SumIndex:
        return _SumIndex(_collect_origins(self._terms), {p.name: p for p in self.parameters})

    @property
    def terms(self) -> tuple[CostFunction, ...]:
        return self._terms

    def __repr__(self) -> str:
        return " + ".join(map(repr, self._terms))
