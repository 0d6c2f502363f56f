"""The decomposition of the models of a fit into linear parameters, their basis functions and components."""

import functools
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fitkit.costs.formula import get_parameters
from fitkit.estimates.validation import Mask
from fitkit.fitting.search.broadcasting import get_broadcast_operands, is_opaque
from fitkit.fitting.search.roles import Kind, Role, compute_degree, find_roles
from fitkit.fitting.search.views import ViewFormula
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.derivatives import Differentiator, has_nonsmooth_dependence, is_linear_in
from fitkit.graph.expression import ONE, ZERO, sort_nodes_topologically
from fitkit.graph.substitution import rewrite_graph

_MAX_WIDTH_RATIO, _MAX_SLOPE_RATIO = 2.0, 4.0


class ModelStructure:
    """The analysis of `formulae` as functions of `free`. It does not depend on the data or on any value.

    Parameters are identified by their index in `free`. `fraction_flags` marks those whose range or start
    suggests a fraction.
    """

    def __init__(
        self,
        formulae: Sequence[ViewFormula],
        free: Sequence[Parameter],
        fraction_flags: Sequence[bool],
        opaque_linear: Sequence[int],
    ) -> None:
        self.formulae, self.free, self._opaque_linear = formulae, free, list(opaque_linear)
        self._fraction_flags = fraction_flags
        self._indices = {parameter: index for index, parameter in enumerate(free)}
        self._supports = [set(self.get_indices(formula.model)) for formula in formulae]
        self._junctions = [(role, k) for k, f in enumerate(formulae) for role in find_roles(f.shapes, free)]

    @cached_property
    def linear(self) -> list[int]:
        """The parameters in which all models are jointly linear."""
        scalars = (role.scalar for role, _ in self._junctions if role.kind < Kind.GAIN)
        shape_parameters = {index for scalar in scalars for index in self.get_indices(scalar)}
        used = sorted(
            set().union(*self._supports), key=lambda i: (i in shape_parameters, self._fraction_flags[i], i)
        )
        return self._opaque_linear or sorted(self._select_linear_parameters(used))

    @cached_property
    def nonlinear(self) -> list[int]:
        """The other parameters on which any model depends."""
        return sorted(set().union(*self._supports).difference(self.linear))

    @cached_property
    def roles(self) -> dict[int, tuple[Role, int]]:
        """For each nonlinear parameter that has one, its role and the index of the formula with the junction.

        They are in an order in which each role's operand depends only on earlier ones.
        """
        return self._assign_roles(self._junctions)

    def get_indices(self, node: Expression) -> list[int]:
        """Return the parameters on which `node` depends."""
        return [self._indices[p] for p in get_parameters(node) if p in self._indices]

    def _select_linear_parameters(self, candidates: list[int]) -> list[int]:
        selected: list[int] = []
        for index in candidates:
            pairs = ((f, s) for f, s in zip(self.formulae, self._supports, strict=True) if index in s)
            if all(
                is_linear_in(f.model, [self.free[i] for i in (*selected, index) if i in s]) for f, s in pairs
            ):
                selected.append(index)
        return selected

    def _assign_roles(self, junctions: list[tuple[Role, int]]) -> dict[int, tuple[Role, int]]:
        """Give each junction one parameter to solve for. Those with fewer parameters choose first."""
        nonlinear = set(self.nonlinear)
        candidates = [[i for i in self.get_indices(role.scalar) if i in nonlinear] for role, _ in junctions]

        def get_role_sort_key(index: int) -> tuple[bool, int, int, bool]:
            role = junctions[index][0]
            return (
                role.kind == Kind.GAIN,
                len(candidates[index]),
                role.kind,
                role.kind == Kind.LOCATION and role.degree < 0,
            )

        assigned: dict[int, int] = {}
        used_scalars = set()
        for index in sorted(range(len(junctions)), key=get_role_sort_key):
            role = junctions[index][0]
            available = [i for i in candidates[index] if i not in assigned]
            if available and role.scalar not in used_scalars:
                assigned[min(available, key=lambda i: _measure_depth(role.scalar, self.free[i]))] = index
                used_scalars.add(role.scalar)
        stages = {Kind.THRESHOLD: 0, Kind.SHAPE: 0, Kind.GAIN: 2}
        ordered = sorted(
            assigned.items(), key=lambda item: (stages.get(junctions[item[1]][0].kind, 1), item[1])
        )
        return {i: (_merge_occurrences(junctions[k][0], self.free[i]), junctions[k][1]) for i, k in ordered}

    def get_kind(self, index: int) -> Kind | None:
        return self.roles[index][0].kind if index in self.roles else None

    @cached_property
    def opaque_views(self) -> dict[int, int]:
        """For each argument of a Python function, the index of a formula that calls the function."""
        calls = (
            (n, k)
            for k, f in enumerate(self.formulae)
            for n in sort_nodes_topologically(f.shapes)
            if n.op == "call"
        )
        return {index: k for node, k in calls for index in self.get_indices(node)}

    @cached_property
    def has_fitted_integrals(self) -> bool:
        """Whether a model has an integral or a table that depends on parameters, as a convolution does."""
        nodes = sort_nodes_topologically(
            [formula.model for formula in self.formulae], operands=get_broadcast_operands
        )
        return any(is_opaque(node) and node.op != "call" and self.get_indices(node) for node in nodes)

    @cached_property
    def sign_ambiguous_indices(self) -> list[int]:
        """The nonlinear parameters of which both signs may give the same model: all but plain locations."""
        locations = {i: role for i, (role, _) in self.roles.items() if role.kind == Kind.LOCATION}
        degrees = {i: compute_degree(role.scalar, self.free[i]) for i, role in locations.items()}
        return [i for i in self.nonlinear if i not in degrees or (degrees[i] or 1) % 2 == 0]

    @cached_property
    def coefficients(self) -> list[int]:
        """The parameters that are the factor of one term of a sum, as c in 1 + c x², and may be 0."""
        roles = ((index, role) for index, (role, _) in self.roles.items() if role.kind == Kind.RATIO)
        return [
            index
            for index, role in roles
            if role.degree * (compute_degree(role.scalar, self.free[index]) or 0.0) == 1
            and not any(node.op == "exp" for node in sort_nodes_topologically([role.operand]))
        ]

    @cached_property
    def scales(self) -> list[int]:
        """The other factors of a rate or a ratio, which vary over orders of magnitude."""
        roles = ((i, r) for i, (r, _) in self.roles.items() if r.kind in (Kind.RATE, Kind.RATIO, Kind.GAIN))
        return [i for i, r in roles if compute_degree(r.scalar, self.free[i]) and i not in self.coefficients]

    @cached_property
    def bases(self) -> list[list[Expression]]:
        """For each formula, the coefficient of each of `linear`, followed by the remaining term."""
        return [self._build_basis(formula.model) for formula in self.formulae]

    def _build_basis(self, model: Expression) -> list[Expression]:
        parameters = [self.free[index] for index in self.linear]
        zeros = dict.fromkeys(parameters, ZERO)
        (offset,) = rewrite_graph([model], _fold_zeros, zeros)
        if self._opaque_linear:
            units = (rewrite_graph([model], _fold_zeros, zeros | {p: ONE})[0] for p in parameters)
            return [*(unit - offset for unit in units), offset]
        gradient = Differentiator(parameters).compute_gradient(model)
        return [*(gradient.get(index, ZERO) for index in range(len(parameters))), offset]

    @cached_property
    def dependencies(self) -> np.ndarray[tuple[int, int], np.dtype[np.bool_]]:
        """Whether each entry of a basis, in the columns, depends on each of `free`, in the rows."""
        matrix = np.zeros((len(self.free), len(self.linear) + 1), dtype=bool)
        for basis in self.bases:
            for column, function in enumerate(basis):
                if function is not ZERO:
                    matrix[self.get_indices(function), column] = True
        return matrix

    @cached_property
    def components(self) -> list[list[int]]:
        """The nonlinear parameters, grouped by the basis functions that depend on them."""
        groups: dict[bytes, list[int]] = {}
        for index in self.nonlinear:
            groups.setdefault(self.dependencies[index].tobytes(), []).append(index)
        return list(groups.values())

    @cached_property
    def similar_components(self) -> list[list[list[int]]]:
        """The sets of components with the same roles in the same views, which may be exchangeable."""
        sets: dict[tuple[tuple[Kind, int], ...], list[list[int]]] = {}
        for group in self.components:
            if all(index in self.roles for index in group):
                ordered = sorted(group, key=lambda index: self.roles[index][0].kind)
                key = tuple((self.roles[index][0].kind, self.roles[index][1]) for index in ordered)
                sets.setdefault(key, []).append(ordered)
        return [groups for groups in sets.values() if len(groups) > 1]

    @cached_property
    def positions(self) -> list[int]:
        """The parameters that may select one of several features of the data."""
        kinds = Kind.LOCATION, Kind.FREQUENCY
        # `roles` needs the derivatives of all models, so it is not built without a junction of these kinds.
        has_junction = any(role.kind in kinds for role, _ in self._junctions)
        with_roles = [i for i in self.roles if self.get_kind(i) in kinds] if has_junction else []
        return [*with_roles, *(i for i in self.opaque_views if i in self.nonlinear)]

    @cached_property
    def movable_basis_mask(self) -> Mask:
        """The entries of a basis that depend on `positions`."""
        return np.asarray(self.dependencies[self.positions].any(axis=0))

    @cached_property
    def widths(self) -> list[int]:
        """The `scales` of the components that have a position."""
        return [index for index in self.scales if self.dependencies[index, self.movable_basis_mask].any()]

    @cached_property
    def max_start_ratios(self) -> Array:
        """For each of `free`, the factor by which a minimum may differ from a start in the same basin.

        A scale that shares no basis function with a position, as the slope of a background, has the widest.
        """
        ratios = np.ones(len(self.free))
        has_position = self.dependencies[:, self.movable_basis_mask].any(axis=1)
        ratios[self.scales] = np.where(has_position[self.scales], _MAX_WIDTH_RATIO, _MAX_SLOPE_RATIO)
        ratios[[index for groups in self.similar_components for group in groups for index in group]] = 1.0
        ratios[self.linear] = np.inf
        return ratios

    @cached_property
    def boundaries(self) -> list[int]:
        """The locations at which a model has a kink or a step, such as an end point."""
        locations = (i for i in self.roles if self.get_kind(i) == Kind.LOCATION)
        return [
            i
            for i in locations
            if any(
                has_nonsmooth_dependence(shape, [self.free[i]]) for f in self.formulae for shape in f.shapes
            )
        ]

    @cached_property
    def amplitudes(self) -> list[int]:
        """The linear parameters that multiply a function of `positions`."""
        return self._select_coefficients(self.positions) if self.positions else []

    @cached_property
    def shape_coefficient_indices(self) -> list[int]:
        """The linear parameters that multiply a function of any parameter with a role."""
        return self._select_coefficients(list(self.roles))

    def _select_coefficients(self, indices: list[int]) -> list[int]:
        return [self.linear[column] for column in np.flatnonzero(self.dependencies[indices, :-1].any(axis=0))]


@functools.lru_cache(maxsize=64)
def get_structure(
    formulae: tuple[ViewFormula, ...],
    free: tuple[Parameter, ...],
    fraction_flags: tuple[bool, ...],
    opaque_linear: tuple[int, ...],
) -> ModelStructure:
    """Return the cached structure. `opaque_linear` replaces the graph's analysis of linearity."""
    return ModelStructure(formulae, free, fraction_flags, opaque_linear)


def _merge_occurrences(role: Role, parameter: Parameter) -> Role:
    """Make `parameter` the scalar of a ratio in which it occurs twice, as in (x / f) / (f / x)."""
    degree = compute_degree(role.operand, parameter) if role.kind == Kind.RATIO else None
    if degree and degree != role.degree * (compute_degree(role.scalar, parameter) or 0.0):
        return role._replace(scalar=parameter, degree=degree)
    return role


def _measure_depth(root: Expression, parameter: Parameter) -> int:
    """Return the least number of operations other than sums between `root` and `parameter`."""
    depths: dict[Expression, int] = {parameter: 0}
    for node in sort_nodes_topologically([root]):
        if inner := [depths[arg] for arg in node.args if arg in depths]:
            depths[node] = min(inner) + (node.op not in ("add", "subtract"))
    return depths[root]


def _fold_zeros(_: Expression, node: Expression) -> Expression:
    if node.op == "multiply" and any(arg is ZERO for arg in node.args):
        return ZERO
    if node.op in ("divide", "negative") and node.args[0] is ZERO:
        return ZERO
    if node.op in ("add", "subtract"):
        return node.args[0] + node.args[1] if node.op == "add" else node.args[0] - node.args[1]
    return node
