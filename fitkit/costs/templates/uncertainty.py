"""The contents and statistical errors of the templates in a model."""

from collections.abc import Mapping

import attrs
import numpy as np

from fitkit.costs.bin_contents import Contents
from fitkit.costs.bin_statistics import TOTAL
from fitkit.costs.templates.components import Components, get_templates, get_uncertain_templates
from fitkit.graph import Array, Expression
from fitkit.graph.tables import Bindings
from fitkit.pdfs import PDF, Template
lazy from fitkit.costs.templates.cells import Cells
lazy from fitkit.costs.templates.entries import compute_effective_entries
lazy from fitkit.costs.templates.profile import Profile
lazy from fitkit.costs.templates.simulations import (
    get_nominal_contents,
    group_templates_by_simulation,
    resample_simulations,
)

#: The finite-difference step of a template bin, in standard deviations.
DIFFERENCE_STEP = 1e-4


@attrs.frozen(eq=False)
class TemplateUncertainty:
    """The template contents with which a likelihood of `model` is evaluated."""

    model: PDF
    #: Whether the totals of the templates are measurements, as in an extended likelihood.
    extended: bool
    #: Contents that override the nominal contents of some templates, as in a toy.
    overrides: Mapping[Template, Contents] = frozendict()

    @property
    def uncertain_templates(self) -> list[Template]:
        """The templates that are not declared exact."""
        return get_uncertain_templates(self.model)

    def replace_contents(self, contents: Mapping[Template, Contents]) -> TemplateUncertainty:
        return attrs.evolve(self, overrides={**self.overrides, **contents}) if contents else self

    def resample_contents(self, rng: np.random.Generator | None) -> TemplateUncertainty:
        """Resample each uncertain template; restore its nominal contents if `rng` is None."""
        if rng is None:
            return self.replace_contents({t: get_nominal_contents(t) for t in self.uncertain_templates})
        return self.replace_contents(resample_simulations(self.uncertain_templates, rng))

    def get_uncertain_contents(self) -> dict[Template, Contents]:
        return {template: self.get_contents(template) for template in self.uncertain_templates}

    def shift_contents(self, steps: Mapping[Template, Array]) -> TemplateUncertainty:
        """Add `steps` to the bins of some templates."""
        return self.replace_contents({t: self.get_contents(t).shift_counts(s) for t, s in steps.items()})

    def compute_difference_steps(self, template: Template) -> Array:
        """Compute the finite-difference step of each bin. An empty bin has the step of a single entry."""
        contents = self.get_contents(template)
        sigmas = np.where(contents.counts > 0, np.sqrt(contents.variances), contents.mean_weight)
        return np.asarray(DIFFERENCE_STEP * sigmas * (template.bin_coverage > 0))

    def compute_shifts(self, jacobians: Mapping[Template, Array]) -> Array:
        """Convert derivatives by template bins to changes per standard deviation of the independent bins."""
        contents = self.get_uncertain_contents()
        return np.vstack(
            [
                simulation.compute_shifts([(t, jacobians[t]) for t in simulation.templates], contents)
                for simulation in group_templates_by_simulation(contents)
            ]
        )

    def compute_probabilities(self) -> dict[Template, Array]:
        """Compute the probability of each bin, for all templates of the model."""
        return {t: self.get_contents(t).counts / self.compute_total(t) for t in get_templates(self.model)}

    def build_bindings(self) -> dict[Expression, Array]:
        return {
            template.bin_probabilities: values for template, values in self.compute_probabilities().items()
        }

    def build_profile(
        self, cells: Cells, components: Components, data: Contents, bindings: Bindings, **scaling: float
    ) -> Profile:
        """Build the profiled likelihood of `data` in `cells`. `scaling` holds its factor or offset."""
        templates = {template: self.get_contents(template) for template in components.templates}
        entries, weights = compute_effective_entries(cells, templates, components.other_pdfs, data)
        probabilities = weights * cells.coverage / [[self.compute_total(template)] for template in templates]
        bindings = {**bindings, TOTAL: data.counts.sum()}
        unit, extended = data.mean_weight, self.extended
        return Profile(components, bindings, cells, entries, probabilities, unit, extended, **scaling)

    def get_contents(self, template: Template) -> Contents:
        return self.overrides.get(template) or get_nominal_contents(template)

    def compute_total(self, template: Template) -> float:
        """Compute the normalisation. Yields refer to the nominal total, so that the total can fluctuate."""
        nominal = float(get_nominal_contents(template).counts.sum())
        return nominal if self.extended else float(self.get_contents(template).counts.sum()) or nominal
