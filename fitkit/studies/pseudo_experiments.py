"""Generation of new data for a cost at given true parameter values.

A study represents its experiment as a `Problem` whose start values are the true values.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.costs import Chi2, CostFunction
from fitkit.costs.cost import CostSum
from fitkit.costs.default_cost import build_default_cost
from fitkit.costs.pdf_cost import PDFCost
from fitkit.costs.protocols import generate_toys, get_channel, resample_term
from fitkit.costs.templates.simulations import resample_simulations
from fitkit.errors import InputError
from fitkit.fitting import FitResult
from fitkit.fitting.batch import Terms
from fitkit.fitting.envelope import minimise_envelope
from fitkit.fitting.problem import Problem
from fitkit.fitting.template_errors import find_terms_with_shared_simulations
from fitkit.graph import Array, At, Parameter
from fitkit.graph.blinding import SamplingValues
from fitkit.graph.parameter import ByName, find_parameter_index, resolve_values
from fitkit.pdfs import PDF, Simultaneous, Template
from fitkit.pdfs.sampling import Seed, create_generator

#: The input of a study. A cost or a result also defines the bins, points and fit ranges.
type Source = PDF | CostFunction | FitResult

#: The maximum number of toys in a block, and the maximum total number of their events or bins.
MAX_BLOCK_SIZE, _MAX_BLOCK_ROW_COUNT = 16, 20_000


class PseudoExperiment(CostSum):
    """The cost for generated data, with the central values of its constraints generated too."""

    def __init__(self, terms: Sequence[CostFunction]) -> None:
        # CostSum.__init__ would add the original constraints of each term's model.
        self._terms = tuple(terms)

    @property
    def data(self) -> Any:
        """The data of the only term with data; for several terms, a mapping by channel or else a list."""
        data_terms = [term for term in self._terms if term.data is not None]
        by_channel = {get_channel(term): term.data for term in data_terms}
        if data_terms and len(by_channel.keys() - {None}) == len(data_terms):
            return by_channel
        return data_terms[0].data if len(data_terms) == 1 else [term.data for term in data_terms]


class RandomStreams:
    """Independent random generators by key, so that a toy does not depend on the process or task order."""

    def __init__(self, seed: Seed) -> None:
        self._entropy = create_generator(seed).integers(2**32, size=4, dtype=np.uint32)

    def __getitem__(self, key: int | tuple[int, int]) -> np.random.Generator:
        spawn_key = key if isinstance(key, tuple) else (key,)
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=spawn_key))


class ToySource:
    """The toys of one cost by index. They are generated in fixed blocks, with one random stream per block."""

    def __init__(self, problem: Problem, streams: RandomStreams, stream_id: int = 0) -> None:
        self._terms, self._streams, self._stream_id = problem.terms, streams, stream_id
        self.truth = get_named_values(problem)
        #: The index and the toys of the most recently generated block.
        self._cached_block: tuple[int | None, list[Terms]] = (None, [])

    @functools.cached_property
    def _block_size(self) -> int:
        row_count = count_rows(resample_terms(self._terms, self.truth, np.random.default_rng(0)))
        size = MAX_BLOCK_SIZE
        while size > 1 and size * row_count > _MAX_BLOCK_ROW_COUNT:
            size //= 2
        return size

    def __getitem__(self, index: int) -> Terms:
        block_index, offset = divmod(index, self._block_size)
        cached_index, toys = self._cached_block  # a single read, because threads share this object
        if cached_index != block_index:
            rng = self._streams[self._stream_id, block_index]
            toys_by_term = [generate_toys(term, self.truth, rng, self._block_size) for term in self._terms]
            toys = resample_shared_templates(list(zip(*toys_by_term, strict=True)), rng)
            self._cached_block = block_index, toys
        return toys[offset]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached_block": (None, [])}


def count_rows(terms: Terms) -> int:
    """Count the events, bins and points of `terms`."""
    return sum([term.rows or 0 for term in terms])


def resample_shared_templates(experiments: list[Terms], rng: np.random.Generator) -> list[Terms]:
    """Resample each template that several terms share once per experiment, because it is one simulation."""
    if not (shared := find_terms_with_shared_simulations(experiments[0])):
        return experiments
    templates = [template for term in shared for template in term.templates.uncertain_templates]
    return [resample_templates(terms, templates, rng) for terms in experiments]


def resample_templates(terms: Terms, templates: Sequence[Template], rng: np.random.Generator) -> Terms:
    """Build `terms` with new contents for `templates`, drawn once for each simulation."""
    contents = resample_simulations(templates, rng)
    return tuple(
        term.replace_templates({t: contents[t] for t in term.templates.uncertain_templates if t in contents})
        if isinstance(term, PDFCost) and term.templates.uncertain_templates
        else term
        for term in terms
    )


def build_problem(source: Source, at: At = None, events: Any = None, ranges: Any = None) -> Problem:
    """Build the fit that a study repeats, with the true values as its start values."""
    if isinstance(source, FitResult | CostFunction):
        if events is not None or ranges is not None:
            raise InputError(
                f"events={events!r} and ranges={ranges!r} must be omitted for a {type(source).__name__}, "
                "which already defines both. To set them, pass the model."
            )
        return replace_values(
            source.problem if isinstance(source, FitResult) else Problem.create_problem(source), at
        )
    if not isinstance(source, PDF):
        raise InputError(
            f"model must be a PDF, a cost or a FitResult, but got {source!r:.60}. For a curve, pass its "
            "cost, as in fk.Chi2(curve, points)."
        )
    data = _generate_placeholder_data(source, at, events, ranges)
    return replace_values(Problem.create_problem(build_default_cost(source, data, ranges=ranges)), at)


def _generate_placeholder_data(model: PDF, at: At, events: Any, ranges: Any) -> Any:
    """Generate data from which to build the cost of `model`. The toys use only their size."""
    if model.conditions:
        raise InputError(
            f"{model} is conditional on {[x.name for x in model.conditions]}, whose values come from data. "
            "Pass its cost or a result, as in fk.NLL(model, data)."
        )
    if model.extended and events is not None:
        raise InputError(
            f"The yields of {model} set the number of events, so events={events!r} is not allowed. "
            "Set the yields with at=."
        )
    if not model.extended and not events:
        raise InputError(
            f"{model} has no yields, so a study needs events= of at least 1, but got {events!r}."
        )
    if not model.extended and ranges is not None:
        raise InputError(
            f"events={events!r} is ambiguous with ranges={ranges!r}: it may count inside them or in the full "
            "range. Pass fk.NLL(model, data, ranges=...), whose toys have the event count of data in ranges."
        )
    if model.extended:
        events = dict.fromkeys(model.channels, 0) if isinstance(model, Simultaneous) else 0
    return model.sample(events, seed=0, at=SamplingValues.resolve_point(model.parameters, at))


def replace_values(problem: Problem, at: At) -> Problem:
    """Return `problem` with the values in `at`. Parameters that `at` omits keep their values."""
    if at is None:
        return problem
    new_values = resolve_values(problem.parameters, at)
    keys = at if isinstance(at, Mapping) else at.values
    is_replaced = np.array([p.name in keys or p in keys for p in problem.parameters], dtype=bool)
    values = np.where(is_replaced, new_values, problem.values)
    for parameter, value, (low, high) in zip(problem.parameters, values, problem.limits, strict=True):
        if not low <= value <= high:
            raise InputError(
                f"Parameter {parameter.name!r}: the value {value:g} is outside the limits ({low:g}, "
                f"{high:g}). Choose a value inside the limits, or widen them."
            )
    return attrs.evolve(problem, values=values).select_candidates({})


def fix_parameters(problem: Problem, fix: Any) -> Problem:
    """Return `problem` with further parameters fixed. `fix` maps names to values, or lists names."""
    names = [fix] if isinstance(fix, str | Parameter) else [] if fix is None else list(fix)
    problem = replace_values(problem, fix if isinstance(fix, Mapping) else None).release_suspended()
    is_free = problem.is_free.copy()
    is_free[[find_parameter_index(problem.parameters, name) for name in names]] = False
    return attrs.evolve(problem, is_free=is_free).select_candidates({})


def get_named_values(problem: Problem, free_values: Array | None = None) -> ByName[float]:
    """Return the values of all parameters by name, optionally with `free_values` for the free ones."""
    values = problem.values if free_values is None else problem.expand_values(free_values)
    return ByName(zip((parameter.name for parameter in problem.parameters), values.tolist(), strict=True))


def resample_terms(terms: Terms, truth: ByName[float], rng: np.random.Generator | None) -> Terms:
    """Build `terms` for data generated at `truth`; for Asimov data if `rng` is None."""
    return tuple([resample_term(term, truth, rng) for term in terms])


def fit_experiment(problem: Problem) -> FitResult:
    """Fit one experiment with the same minimiser as `fk.fit`."""
    return FitResult(PseudoExperiment(problem.terms), *minimise_envelope(problem))


def build_generating_likelihood(term: CostFunction) -> CostFunction | None:
    """Build -2 ln of the distribution that generates the toy data of `term`; None if it is unknown."""
    if isinstance(term, Chi2):
        has_exact_x = all(errors is None for errors in term.points.x_errors)
        is_gaussian = term.traits.follows_chi_square and has_exact_x and not term.points.scale_error
        return term if is_gaussian else None
    if isinstance(term, PDFCost):
        return term.build_generating_likelihood()
    return term if term.is_constraint else None


def is_exact_likelihood(term: CostFunction) -> bool:
    """Return whether `term` is itself -2 ln of the distribution of its toy data."""
    return build_generating_likelihood(term) is term
