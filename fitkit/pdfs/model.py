"""The base of every model: immutable arguments, constraints, parameter replacement and printing."""

import copy
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import attrs
import numpy as np

from fitkit.errors import InputError, build_unknown_name_error
from fitkit.estimates.formatting import escape_html
from fitkit.graph import Expression, Observable, Parameter, convert_to_expression
from fitkit.graph.blinding import BlindValue
from fitkit.graph.caching import collect_cache_names
from fitkit.graph.expression import is_number
from fitkit.graph.parameter import collect_parameters, get_name
from fitkit.graph.tables import collect_observables
from fitkit.pdfs.constraint_sets import ModelConstraint as ModelConstraint
from fitkit.pdfs.constraint_sets import find_repeated_measurements
from fitkit.pdfs.integration import substitute_expression
from fitkit.pdfs.model_structure import StructuredModel


@runtime_checkable
class Cost(Protocol):
    """A cost or a sum of costs."""

    @property
    def terms(self) -> Sequence[object]:
        """The summands."""


class ModelRecord:
    """The base of the attrs classes that hold expressions within the arguments of a model."""

    __slots__ = ()

    def get_fields(self) -> dict[str, Any]:
        """Internal: return the constructor arguments, by name."""
        return attrs.asdict(self, recurse=False)  # type: ignore[arg-type]


class Model[Component: Model = Any](StructuredModel):
    """An immutable tree of components, whose leaves have expressions as arguments."""

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """All parameters, free or fixed, in creation order."""
        raise NotImplementedError

    @property
    def components(self) -> tuple[Component, ...]:
        """The direct children of this model in the tree."""
        return ()

    @property
    def arguments(self) -> dict[str, Any]:
        """The constructor arguments, by name."""
        return {name: value for name, value in self.__getstate__().items() if not name.startswith("_")}

    def has_argument_depending_on(self, x: Observable) -> bool:
        """Return whether any constructor argument after the first depends on `x`."""
        return x in set(collect_observables(*self.collect_argument_formulae()))

    def collect_argument_formulae(self) -> list[Expression]:
        """Return the expressions in the constructor arguments after the first."""
        return _collect_expressions(tuple(self.arguments.values())[1:])

    @property
    def free_parameters(self) -> tuple[Parameter, ...]:
        """The parameters that are not fixed."""
        return tuple(parameter for parameter in self.parameters if not parameter.fixed)

    @cached_property
    def constraints(self) -> tuple[Any, ...]:
        """The constraints of the model and of its components, without repetitions of one measurement."""
        inherited = [constraint for component in self.components for constraint in component.constraints]
        return tuple(find_repeated_measurements([*inherited, *self.own_constraints]))

    @property
    def own_constraints(self) -> tuple[Any, ...]:
        """The constraints attached to this model, excluding those of its components."""
        return tuple(vars(self).get("_own_constraints", ()))

    @property
    def shared_conditions(self) -> tuple[Observable, ...]:
        """The conditions that `conditional_on` declared, which have one distribution in all components."""
        return tuple(vars(self).get("_shared", ()))

    def constrained(self, *constraints: Any) -> Self:
        """Attach constraints, which every cost and toy of the model then includes.

        Parameters
        ----------
        *constraints
            Constraints such as `fk.Constraint`, or sums of them.

        Returns
        -------
        PDF
            A copy of the model that holds the constraints.

        Examples
        --------
        >>> import fitkit as fk
        >>> x, sigma = fk.Observable("x", 0, 10), fk.Parameter("sigma", 1)
        >>> len(fk.Gaussian(x, 5, sigma).constrained(fk.Constraint(sigma, 1, 0.1)).constraints)
        1
        """
        for cost in constraints:
            if not (isinstance(cost, Cost) and all(isinstance(term, ModelConstraint) for term in cost.terms)):
                raise InputError(f"constrained takes constraints such as fk.Constraint, not {cost!r}.")
        terms = [term for cost in constraints for term in cost.terms]
        return self._copy_with_attributes(_own_constraints=(*self.own_constraints, *terms))

    def replace(self, replacements: Mapping[Any, Any] | None = None, /, **by_name: Any) -> Self:
        """Copy the model with some parameters, observables or components replaced.

        A constraint on a replaced parameter is copied for the replacement, unless the parameter appears in
        its own replacement. A constraint that is left without parameters is dropped.

        Parameters
        ----------
        replacements : mapping, optional
            Maps a parameter, an observable, its name or a component to its replacement. A parameter may be
            replaced by another parameter, an expression or a number. One of `constraints` may be replaced by
            another constraint.
        **by_name
            Further replacements, by the name of a parameter or observable.

        Returns
        -------
        PDF
            The copy, which shares all unaffected components and parameters with the original.

        Examples
        --------
        >>> import fitkit as fk
        >>> mean, sigma = fk.Parameter("mean", 5), fk.Parameter("sigma", 1)
        >>> fk.Gaussian(fk.Observable("x", 0, 10), mean, sigma).replace(sigma=2 * sigma)
        Gaussian(x, mean, 2 * sigma)
        """
        if not isinstance(replacements, Mapping | None):
            raise InputError(f"replace takes a mapping {{old: new}} or name=new, not {replacements!r:.60}.")
        models = self._collect_descendants()
        formulae = _collect_expressions(tuple(value for m in models for value in m.arguments.values()))
        leaves = {get_name(leaf): leaf for leaf in [*collect_observables(*formulae), *self.parameters]}
        changes: dict[Any, Any] = {}
        for key, new in {**(replacements or {}), **by_name}.items():
            if isinstance(key, Model):
                if key not in models or not isinstance(new, Model):
                    raise InputError(f"replace: {key} must be a component of the model, and {new!r} a PDF.")
                changes[key] = new
            elif isinstance(key, ModelConstraint):
                if key not in self.constraints or not isinstance(new, ModelConstraint):
                    raise InputError(
                        f"replace: {key!r} must be in model.constraints, and {new!r:.60} a constraint."
                    )
                held = (constraint for model in models for constraint in model.own_constraints)
                changes |= {c: new for c in held if c.measurement_keys == key.measurement_keys}
            elif (old := leaves.get(get_name(key))) is not None:
                # A blind parameter is replaced together with its blinding offset.
                changes[old] = changes[old.in_models if isinstance(old, BlindValue) else old] = (
                    convert_to_expression(new)
                )
            else:
                raise build_unknown_name_error("parameter or observable", get_name(key), "The model", leaves)
        return self._apply_replacements(changes)

    def tree(self) -> str:
        """Format the model as `print(model)` shows it.

        Returns
        -------
        str
            One line for each component, then for each constraint, then for each parameter.

        Examples
        --------
        >>> import fitkit as fk
        >>> print((3 * fk.Uniform(fk.Observable("x", 0, 1))).tree())
        Extended
        └─ 3 * Uniform(x)
        """
        constraint_lines = [f"constrained by {constraint!r}" for constraint in self.constraints]
        return "\n".join([*self._format_subtree(), *constraint_lines, *map(repr, self.parameters)])

    def _format_heading(self) -> str:
        return type(self).__name__ if self.components else repr(self)

    def _format_labels(self) -> Sequence[str]:
        """Return the prefix of each component's line in the tree."""
        return [""] * len(self.components)

    def _format_subtree(self) -> list[str]:
        lines = [self._format_heading()]
        for index, (label, component) in enumerate(zip(self._format_labels(), self.components, strict=True)):
            connector, indent = ("└─ ", "   ") if index == len(self.components) - 1 else ("├─ ", "│  ")
            heading, *body = component._format_subtree()
            lines += [connector + label + heading, *(indent + line for line in body)]
        return lines

    def _collect_descendants(self) -> dict[Model, None]:
        return {self: None} | {model: None for c in self.components for model in c._collect_descendants()}

    def _apply_replacements(self, replacements: dict[Any, Any]) -> Self:
        result: Self = _ModelRewriter(replacements).rewrite_value(self)
        return result

    def _copy_with_attributes(self, **private_attributes: Any) -> Self:
        """Return a copy with `private_attributes` set and all cached properties cleared."""
        clone = copy.copy(self)
        vars(clone).update(private_attributes)
        clone.parameters  # noqa: B018  (validates that parameter names are unique)
        return clone

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(
                f"{type(self).__name__}.{name} cannot be changed. Set a Parameter's .value, or use replace()."
            )
        vars(self)[name] = _freeze_argument(value)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes without the cached properties, for copies and pickles."""
        cache_names = collect_cache_names(type(self))
        return {name: value for name, value in vars(self).items() if name not in cache_names}

    def __repr__(self) -> str:
        texts, needs_keyword = [], False
        fields = {field.name: field for field in attrs.fields(type(self))}  # type: ignore[arg-type]
        for name, value in self.arguments.items():
            default = fields[name].default if name in fields else value
            if value is default or (is_number(value) and is_number(default) and value == default):
                needs_keyword = True
            else:
                texts.append(
                    (f"{name}=" if needs_keyword or fields[name].kw_only else "") + _format_value(value)
                )
        return f"{type(self).__name__}({', '.join(texts)})"

    def __str__(self) -> str:
        return self.tree()

    def __format__(self, specification: str) -> str:
        """Format the one-line `repr`, so that f-strings in messages do not embed the tree."""
        return format(repr(self), specification)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.tree())

    def _repr_html_(self) -> str:
        return f'<pre class="tex2jax_ignore mathjax_ignore">{escape_html(self.tree())}</pre>'


class _ModelRewriter:
    """Applies `changes`, rebuilding only the affected components and constraints, and each of them once."""

    def __init__(self, changes: dict[Any, Any]) -> None:
        self._leaves = {old: new for old, new in changes.items() if isinstance(old, Expression)}
        self._removed = {
            old: new for old, new in self._leaves.items() if old not in set(collect_parameters(new))
        }
        self._cache = {old: new for old, new in changes.items() if not isinstance(old, Expression)}

    def rewrite_value(self, value: Any) -> Any:
        if isinstance(value, Expression):
            return substitute_expression(value, self._leaves)
        if isinstance(value, tuple | dict):
            old = list(value.values() if isinstance(value, dict) else value)
            new = list(map(self.rewrite_value, old))
            if all(a is b for a, b in zip(old, new, strict=True)):
                return value
            return dict(zip(value, new, strict=True)) if isinstance(value, dict) else tuple(new)
        if isinstance(value, ModelRecord):
            new_fields = self.rewrite_value(fields := value.get_fields())
            return value if new_fields is fields else type(value)(**new_fields)
        if not isinstance(value, Model):
            return value
        if value not in self._cache:
            self._cache[value] = self._rewrite_model(value)
        return self._cache[value]

    def _rewrite_model(self, model: Any) -> Any:
        state = {field.alias: getattr(model, field.name) for field in attrs.fields(type(model)) if field.init}
        new_state = self.rewrite_value(state)
        constraints = tuple(c for c in map(self._rewrite_constraint, model.own_constraints) if c.parameters)
        if new_state is state and constraints == model.own_constraints:
            return model
        clone = type(model)(**new_state)
        shared = tuple(x for x in self.rewrite_value(model.shared_conditions) if isinstance(x, Observable))
        return (
            clone._copy_with_attributes(_own_constraints=constraints, _shared=shared)
            if constraints or shared
            else clone
        )

    def _rewrite_constraint(self, constraint: Any) -> Any:
        if constraint not in self._cache and any(p in self._removed for p in constraint.parameters):
            replaceable: ModelConstraint = constraint
            self._cache[constraint] = replaceable.replace_parameters(self._removed)
        return self._cache.get(constraint, constraint)


def _freeze_argument(value: Any) -> Any:
    """Copy `value` so that the caller cannot mutate it, converting NumPy numbers to double precision."""
    if isinstance(value, (Expression, Model, ModelRecord)) or type(value) in (float, int):
        return value
    if isinstance(value, list | tuple | Iterator | ValuesView):
        return tuple(map(_freeze_argument, value))
    if isinstance(value, dict):
        return {key: _freeze_argument(element) for key, element in value.items()}
    if isinstance(value, np.ndarray) and value.ndim:
        if value.dtype.kind == "O":
            return tuple(map(_freeze_argument, value))
        return value.astype(float if value.dtype.kind in "iuf" else value.dtype)
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def _collect_expressions(value: Any) -> list[Expression]:
    if isinstance(value, ModelRecord):
        value = tuple(value.get_fields().values())
    if isinstance(value, tuple):
        return [expression for element in value for expression in _collect_expressions(element)]
    return [value] if isinstance(value, Expression) else []


def _format_value(value: Any) -> str:
    return f"[{', '.join(map(_format_value, value))}]" if isinstance(value, tuple) else f"{value}"
