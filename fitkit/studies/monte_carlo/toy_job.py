"""The job that `toys` schedules: generation and estimation of toys by index."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.constraint_base import BaseConstraint
from fitkit.costs.default_cost import build_default_cost
from fitkit.costs.protocols import ModelTerm, get_channel, resample_term
from fitkit.costs.templates.simulations import group_templates_by_simulation
from fitkit.errors import InputError
from fitkit.fitting.batch import Terms
from fitkit.fitting.problem import Problem
from fitkit.graph import Expression
from fitkit.graph.parameter import ByName
from fitkit.pdfs import PDF
from fitkit.studies.monte_carlo.sample_fits import Outcome, fit_samples, run_estimator
from fitkit.studies.pseudo_experiments import (
    PseudoExperiment,
    RandomStreams,
    ToySource,
    fit_experiment,
    get_named_values,
    resample_templates,
)


@attrs.frozen(eq=False, slots=False)
class ToyJob:
    """Generates and estimates toys by index."""

    #: The generating cost, with the true values as its start values.
    generating: Problem
    streams: RandomStreams
    #: The fit of each toy at its start values, or an estimator that takes the data of a toy.
    method: Problem | Callable[[Any], Any]
    #: The model to fit if it is not the generating one, or a function from the data of a toy to its cost.
    alternative: Any = None
    minos: bool = False

    @functools.cached_property
    def _source(self) -> ToySource:
        return ToySource(self.generating, self.streams)

    @functools.cached_property
    def _reference(self) -> Problem:
        """The fit of the first toy."""
        assert isinstance(self.method, Problem)
        terms = self.build_fit_terms(0, ToySource(self.generating, self.streams)[0])
        return self.method.replace_terms(terms).replace_start(self.method.start)

    @property
    def truth(self) -> ByName[float]:
        return self._source.truth

    def __call__(self, indices: range) -> list[Outcome]:
        if not isinstance(self.method, Problem):
            return [run_estimator(self.method, self.generate_data(index), self.minos) for index in indices]
        experiments = (self.build_fit_terms(index, self.generate_terms(index)) for index in indices)
        return fit_samples(self.method, experiments, lambda: self._reference, self.minos)

    def generate_terms(self, index: int) -> Terms:
        """Build the generating cost for the data of the toy `index`."""
        return self._source[index]

    def build_fit_terms(self, index: int, toy: Terms) -> Terms:
        """Build the cost to minimise for `toy`, which is `generate_terms(index)`."""
        if self.alternative is None:
            return toy
        rng, pairs = self.streams[index], zip(self.generating.terms, toy, strict=True)
        drawn = {term.measurement_keys: new for term, new in pairs if isinstance(term, BaseConstraint)}
        terms = tuple(
            drawn.get(term.measurement_keys) or self._resample_constraint(term, rng)
            if isinstance(term, BaseConstraint)
            else term
            for term in build_alternative_cost(self.alternative, toy).terms
        )
        # A function may simulate its own templates for each toy, which must not fluctuate a second time.
        generating = [t for term in self.generating.terms for t in term.traits.uncertain_templates]
        templates = [template for term in terms for template in term.traits.uncertain_templates]
        if not isinstance(self.alternative, PDF):
            groups = (s.templates for s in group_templates_by_simulation([*generating, *templates]))
            shared = {t for group in groups if not set(group).isdisjoint(generating) for t in group}
            templates = [template for template in templates if template in shared]
        return resample_templates(terms, templates, rng) if templates else terms

    def _resample_constraint(self, constraint: CostFunction, rng: np.random.Generator) -> CostFunction:
        """Resample a constraint of the fitted model only. Start values replace unknown true values."""
        assert isinstance(self.method, Problem)
        return resample_term(constraint, ByName({**get_named_values(self.method), **self.truth}.items()), rng)

    def generate_data(self, index: int) -> Any:
        return PseudoExperiment(self.generate_terms(index)).data

    def compute_result(self, index: int) -> Any:
        if not isinstance(self.method, Problem):
            return self.method(self.generate_data(index))
        return fit_experiment(
            self.method.replace_terms(self.build_fit_terms(index, self.generate_terms(index)))
        )


def build_alternative_cost(alternative: Any, toy: Terms) -> CostFunction:
    """Build the cost of the model `alternative` for the data of `toy`, in the same fit ranges."""
    data = PseudoExperiment(toy).data
    if not isinstance(alternative, PDF | Expression):
        cost = alternative(data) if callable(alternative) else None
        if not isinstance(cost, CostFunction):
            raise InputError(
                f"fit must be a model or a function from data to a cost, but got {alternative!r:.60}."
            )
        return cost
    ranges = {
        get_channel(term): [dict(zip(term.model.observables, window, strict=True)) for window in term.windows]
        for term in toy
        if isinstance(term, ModelTerm) and term.windows
    }
    return build_default_cost(alternative, data, ranges=ranges.get(None, ranges or None))
