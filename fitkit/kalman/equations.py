"""The validated equations of a state-space model, without the methods that run a filter."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fitkit.engine import Evaluator
from fitkit.errors import InputError
from fitkit.estimates.validation import reorder_by_labels
from fitkit.graph import Array, Expression, Observable, Parameter
from fitkit.graph.expression import MINUS_ONE, ONE, OPERATIONS, ZERO
from fitkit.graph.parameter import deduplicate_parameters
from fitkit.kalman import argument_parsing as parsing
from fitkit.kalman.argument_parsing import Entries, Noise, PerStep
from fitkit.kalman.symbolic.canonical_model import Equation, Model, get_placeholders
from fitkit.kalman.symbolic.linalg import Matrix, Vector
from fitkit.kalman.symbolic.trees import substitute_tree

#: The limit on the state and measurement sizes. The smoother stores three dense matrices per step.
MAX_COMPONENTS = 200


class StateEquations:
    """The base class of `StateSpace`, which documents the arguments.

    `transition_inputs` and `measurement_inputs` are the observables and per-step entries in each equation.
    """

    def __init__(
        self,
        state: Sequence[Parameter],
        transition: Any = None,
        measurement: Any = None,
        process_noise: Any = None,
        measurement_noise: Any = None,
        *,
        angles: Sequence[Expression | int] = (),
    ) -> None:
        self.state = parsing.validate_state(state)
        transition = parsing.parse_function(transition, self.state, "transition", len(self.state))
        self._transition = parsing.remove_rotation_rounding(transition, self.state)
        self._measurement = parsing.parse_function(measurement, self.state, "measurement", None)
        self.measurement_size = len(self._measurement)
        process_noise = reorder_by_labels(self.names, process_noise)
        self._process_noise = parsing.parse_noise(process_noise, len(self.state), "process_noise")
        noise = measurement_noise
        if not isinstance(noise, np.ndarray | float | Expression | None):
            noise = reorder_by_labels(list(map(str, self.measurement)), noise)
        self._measurement_noise = parsing.parse_noise(noise, self.measurement_size, "measurement_noise")
        self.angles = tuple(angles) if isinstance(angles, list | tuple) else (angles,)
        transition_nodes = parsing.collect_nodes(self._transition, self._process_noise)
        measurement_nodes = parsing.collect_nodes(self._measurement, self._measurement_noise)
        self.transition_inputs = tuple(x for x in transition_nodes if isinstance(x, Observable | PerStep))
        self.measurement_inputs = tuple(x for x in measurement_nodes if isinstance(x, Observable | PerStep))
        self.has_measurement_noise = noise is not None or any(isinstance(x, Noise) for x in measurement_nodes)
        nodes, components = (*self.state, *transition_nodes, *measurement_nodes), set(self.state)
        parameters = deduplicate_parameters(node for node in nodes if isinstance(node, Parameter))
        self.parameters = tuple(parameter for parameter in parameters if parameter not in components)
        self._validate_nodes(transition_nodes, measurement_nodes)
        self.model  # noqa: B018  (validates angles)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the state components."""
        return tuple(component.name for component in self.state)

    @cached_property
    def transition(self) -> Vector:
        """The formulae of the next state."""
        return parsing.convert_to_formulae(self._transition, self.state)

    @cached_property
    def measurement(self) -> Vector:
        """The formulae of the measured values."""
        return parsing.convert_to_formulae(self._measurement, self.state)

    @cached_property
    def process_noise(self) -> Matrix:
        """The covariance of the additive noise of the transition."""
        return parsing.convert_to_matrix(self._process_noise)

    @cached_property
    def measurement_noise(self) -> Matrix:
        """The covariance of the additive noise of the measurement."""
        return parsing.convert_to_matrix(self._measurement_noise)

    def compute_process_variances(self, parameter_values: Array) -> Array:
        """Return the diagonal of `process_noise`, or zeros if it depends on the state or on an input."""
        variances = self._process_noise.diagonal()
        if variances.dtype != object:
            return variances
        if not {*self.state, *self.inputs}.isdisjoint(parsing.collect_nodes(variances)):
            return np.zeros(len(variances))
        return Evaluator(list(variances), self.parameters)(parameter_values)

    @cached_property
    def inputs(self) -> tuple[Observable | PerStep, ...]:
        """The observables and per-step matrix entries in the equations."""
        return tuple(dict.fromkeys(self.transition_inputs + self.measurement_inputs))

    @property
    def model(self) -> Model:
        """The equations with placeholders for names and constants: the key of the code cache."""
        return self._canonical_form[0]

    @property
    def constants(self) -> Array:
        """The values of the "constants" placeholders of `model`."""
        return self._canonical_form[1]

    @cached_property
    def _canonical_form(self) -> tuple[Model, Array]:
        pairs = (self._transition, self._process_noise), (self._measurement, self._measurement_noise)
        parts = [part for pair in pairs for part in (self._expand_nonlinear_matrix(*pair), pair[1])]
        nodes = parsing.collect_nodes(*parts)
        entries = [part.ravel().tolist() for part in parts]
        constant_nodes = [node for node in nodes if node.op == "constant"]
        numbers = [entries[k] for k, part in enumerate(parts) if part.dtype != object]
        by_value = {0.0: ZERO, 1.0: ONE, -1.0: MINUS_ONE}
        values = itertools.chain(by_value, [node.payload for node in constant_nodes], *numbers)
        constants = list(dict.fromkeys(values))[len(by_value) :]
        by_value.update(zip(constants, get_placeholders("constants", len(constants)), strict=True))
        noises = [node for node in nodes if isinstance(node, Noise)]
        groups: dict[str, Sequence[Expression]] = {
            "state": self.state,
            "noise": noises,
            "parameters": self.parameters,
            "inputs": self.inputs,
        }
        placeholders = {node: by_value[node.payload] for node in constant_nodes}
        for kind, group in groups.items():
            placeholders.update(zip(group, get_placeholders(kind, len(group)), strict=True))
        flat = [
            tuple(substitute_tree(x, placeholders) if part.dtype == object else map(by_value.__getitem__, x))
            for part, x in zip(parts, entries, strict=True)
        ]
        equations = (Equation(flat[k], flat[k + 1], is_matrix=parts[k].ndim == 2) for k in (0, 2))
        counts = len(noises), len(self.parameters), len(constants), len(self.inputs)
        return Model(next(equations), next(equations), *self._find_angles(), counts), np.array([constants])

    def _expand_nonlinear_matrix(self, function: Entries, noise: Entries) -> Entries:
        """Return `function` as formulae if it is a matrix, but the equation's noise depends on the state."""
        if function.ndim == 1:
            return function
        nodes = parsing.collect_nodes(function, noise)
        if set(self.state).isdisjoint(nodes) and not any(isinstance(node, Noise) for node in nodes):
            return function
        return np.fromiter(parsing.convert_to_formulae(function, self.state), object)

    def _find_angles(self) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        if not self.angles:
            return (False,) * len(self.state), (False,) * self.measurement_size
        candidates, angles = {*self.state, *self.measurement}, set[Expression]()
        for angle in self.angles:
            if isinstance(angle, int) and 0 <= angle < len(self.measurement):
                angle = self.measurement[angle]
            if not isinstance(angle, Expression) or angle not in candidates:
                raise InputError(
                    f"StateSpace: each of angles must be a state component, a measurement formula or a "
                    f"measurement index below {len(self.measurement)}, but got {angle!r}."
                )
            angles.add(angle)
        return tuple(x in angles for x in self.state), tuple(y in angles for y in self.measurement)

    def _validate_nodes(
        self, transition_nodes: list[Expression], measurement_nodes: list[Expression]
    ) -> None:
        if max(len(self.state), self.measurement_size) > MAX_COMPONENTS:
            raise InputError(
                f"StateSpace: state and measurement may have up to {MAX_COMPONENTS} components each, but "
                f"have {len(self.state)} and {self.measurement_size}. Split it into independent systems."
            )
        covariance_nodes = parsing.collect_nodes(self._process_noise, self._measurement_noise)
        for node in [*covariance_nodes, *set(transition_nodes).intersection(measurement_nodes)]:
            if isinstance(node, Noise):
                raise InputError(
                    f"StateSpace: {node!r} may occur in transition or in measurement, but not in both or in "
                    "a covariance. Make a shared noise a component of the state."
                )
        for node in transition_nodes + measurement_nodes:
            if node.args and node.op not in OPERATIONS:
                raise InputError(f"StateSpace: the integral {node!s:.60} must be wrapped in fk.Function.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_canonical_form"}

    def __repr__(self) -> str:
        parts = (", ".join(map(str, part)) for part in (self.names, self.transition, self.measurement))
        return "StateSpace([{}], transition=[{}], measurement=[{}])".format(*parts)
