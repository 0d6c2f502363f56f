"""The state of the discrete profiles of a problem: which parameters are in use, and their penalty."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import attrs

from fitkit.costs import CostFunction
from fitkit.costs.protocols import ModelTerm
from fitkit.errors import InputError
from fitkit.graph import Parameter
from fitkit.pdfs.discrete_profile import (
    DiscreteProfile,
    collect_active_parameters,
    collect_profiles,
    get_index,
)

#: The value of each parameter, or at least of each index of a discrete profile.
type Values = Mapping[Parameter, float]


@attrs.frozen(eq=False, slots=False)
class Selection:
    """The discrete profiles of a cost.

    Attributes
    ----------
    penalised
        The parameters that the user has not fixed. A refit that fixes one keeps its penalty.
    suspended
        The parameters that the user has not fixed, but that are constant in a minimisation of the selected
        candidates: the indices, and the parameters that only other candidates have.
    """

    profiles: tuple[DiscreteProfile, ...]
    penalised: frozenset[Parameter] = frozenset()
    suspended: frozenset[Parameter] = frozenset()

    @cached_property
    def candidate_counts(self) -> dict[Parameter, int]:
        """The number of candidates, by index."""
        counts = {get_index(profile): len(profile.pdfs) for profile in self.profiles}
        for profile in self.profiles:
            if counts[index := get_index(profile)] != len(profile.pdfs):
                raise InputError(
                    f"Discrete profiles with {len(profile.pdfs)} and {counts[index]} candidates share the "
                    f"index {index.name!r}. Pass each its own index=."
                )
        return counts

    def find_unused_parameters(self, terms: Sequence[CostFunction], values: Values) -> set[Parameter]:
        """Return the parameters that occur only in candidates that `values` do not select."""
        unused = {parameter for profile in self.profiles for parameter in profile.parameters}
        for term in terms:
            if isinstance(term, ModelTerm):
                unused -= collect_active_parameters(term.model, values)
            else:
                unused.difference_update(term.own_parameters)
        return unused

    def compute_penalty(self, values: Values) -> float:
        """Return the penalty of the candidates that `values` select. Each parameter counts once."""
        nested = {p for profile in self.profiles for pdf in profile.pdfs for p in collect_profiles(pdf)}
        penalties = {
            parameter: profile.penalty
            for profile in self.profiles
            if profile not in nested
            for parameter in collect_active_parameters(profile, values) & self.penalised
            if parameter not in self.candidate_counts
        }
        return float(sum(sorted(penalties.values())))


def create_selection(terms: Sequence[CostFunction]) -> Selection | None:
    """Return the discrete profiles of the models of `terms`, or None if there are none."""
    models = [term.model for term in terms if isinstance(term, ModelTerm)]
    profiles = dict.fromkeys(profile for model in models for profile in collect_profiles(model))
    return Selection(tuple(profiles)) if profiles else None
