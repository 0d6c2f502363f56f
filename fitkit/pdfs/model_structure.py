"""The key that is equal for models whose formulae differ only in the identities of their parameters."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, Self

from fitkit.graph import Expression, Observable, Parameter
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.parameter import sort_parameters_by_creation
from fitkit.graph.representatives import describe_graph, find_representative, is_builtin_instance


class ModelStructure(NamedTuple):
    """The first model of a structure, and the parameters in the arguments of the model that was described."""

    #: None if it is the described model itself, which must not refer to itself.
    representative: Any
    parameters_by_name: dict[str, Parameter]


class StructuredModel:
    """The base of a model whose attributes, as `__getstate__` returns them, determine its formulae."""

    @identity_cached_property
    def structure(self) -> ModelStructure | None:
        """Internal: None if the model shares its formulae with no other."""
        return _describe_model(self)

    @cached_property
    def _can_represent(self) -> bool:
        """False if the values of the parameters influence how the formulae are built."""
        return True

    @property
    def representative(self) -> Self:
        """Internal: the first model of this structure, whose formulae and analyses are built only once.

        Its `parameters` have the same names and order. Their values, limits and fixed flags must not be read.
        """
        other: Self | None = None if self.structure is None else self.structure.representative
        return self if other is None else other

    def adopt_parameters(self, parameters: Iterable[Parameter]) -> tuple[Parameter, ...]:
        """Internal: return the counterparts in this model of `parameters` of its `representative`."""
        assert self.structure is not None
        return tuple([self.structure.parameters_by_name[parameter.name] for parameter in parameters])


class _OpaqueArgumentError(Exception):
    """Raised for a value that may differ between models with equal keys."""


def _describe_model(model: Any) -> ModelStructure | None:
    """Return the structure of `model`, or None if its arguments do not determine its formulae.

    That is so for data arrays, Python functions, blind parameters, a user's class, whose methods may read
    global variables, and integrals that are probed at the parameter values. The key includes the names and
    the order of the parameters, so error messages and vectors of values apply to all models of a structure.
    """
    if not is_builtin_instance(model):
        return None
    by_name: dict[str, Parameter] = {}
    state = model.__getstate__()
    try:
        # Constraints are separate terms of a cost, so they contribute only their parameters.
        constrained = tuple(p for c in state.pop("_own_constraints", ()) for p in c.parameters)
        arguments = _describe_value((*state.values(), constrained), by_name)
    except _OpaqueArgumentError:
        return None
    names = [parameter.name for parameter in sort_parameters_by_creation(by_name.values())]
    key: tuple[Any, ...] = (type(model), *state, arguments, *names)
    representative = find_representative(key, model)
    if representative is model:
        return ModelStructure(None, by_name)
    return ModelStructure(representative, by_name) if representative._can_represent else None


def _describe_value(value: Any, by_name: dict[str, Parameter]) -> Hashable:
    """Return the key of `value`, and add its parameters to `by_name`."""
    if isinstance(value, Parameter):
        if type(value) is not Parameter or by_name.setdefault(value.name, value) is not value:
            raise _OpaqueArgumentError
        return Parameter, value.name
    if isinstance(value, Expression):
        structure = describe_graph(value)
        if "call" in structure.key or not all(isinstance(x, Observable) for x in structure.inputs):
            raise _OpaqueArgumentError
        return structure.identity_key, *[_describe_value(p, by_name) for p in structure.parameters]
    if value is None or isinstance(value, (float, int, str)):
        return repr(value)
    if isinstance(value, tuple):
        return tuple, *[_describe_value(element, by_name) for element in value]
    if not isinstance(value, StructuredModel) or (component := value.structure) is None:
        raise _OpaqueArgumentError
    for name, parameter in component.parameters_by_name.items():
        if by_name.setdefault(name, parameter) is not parameter:
            raise _OpaqueArgumentError
    return value.representative
