"""The density of a product of PDFs: independent, conditional, or a shape times an acceptance."""

import graphlib
import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Expression, Observable
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ONE
from fitkit.graph.parameter import ByName, collect_parameters
from fitkit.graph.tables import collect_observables
from fitkit.pdfs.composition.piecewise_constant import PiecewiseConstantDensity
from fitkit.pdfs.density import Density
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import integrate_formula, substitute_expression
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.weighted_forms import WeightedForm
lazy from fitkit.pdfs.integration import Box


class _FactorList[Component: Density](Density[Component]):
    """A list of factors without yields."""

    pdfs: Sequence[Component]

    @property
    def components(self) -> tuple[Component, ...]:
        return tuple(self.pdfs)

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        pdfs: Sequence[Density] = self.pdfs if isinstance(self.pdfs, tuple) else ()
        if not pdfs or not all(isinstance(pdf, Density) and not pdf.extended for pdf in pdfs):
            raise InputError(f"Product takes a list of PDFs without yields, but got {self.pdfs!r:.80}.")
        return tuple(dict.fromkeys(x for pdf in pdfs for x in pdf.observables))

    @property
    def _has_one_continuous_observable(self) -> bool:
        """Whether the other observables are categories and no sample integrates them, as a form requires."""
        return len(self.observables) - len(self.categories) == 1 and not self.sample_rules

    def __repr__(self) -> str:
        return " * ".join(map(repr, self.pdfs))


class OverlapDensity[Component: Density](_FactorList[Component]):
    """Factors that share observables, so that their product must be renormalised."""

    def shape(self, x: Expression) -> Expression:
        form = self.get_weighted_form()
        return self._multiply_shapes(self.pdfs) if form is None else form.formula

    def get_weighted_form(self) -> WeightedForm | None:
        form: WeightedForm | None = self._weighted_form
        return form

    def build_own_requirements(self) -> Sequence[Requirement]:
        return () if self._weighted_form is None else self._weighted_form.build_requirements()

    @identity_cached_property
    def _weighted_form(self) -> WeightedForm | None:
        """The form of the first factor that has one, weighted by the other factors."""
        for index, pdf in enumerate(self.pdfs if self._has_one_continuous_observable else ()):
            form = pdf.get_weighted_form()
            # A normalisation that depends on none of the observables cancels.
            if form is None or not set(self.observables).isdisjoint(collect_observables(pdf.shape_integral)):
                form = pdf.build_density_form()
            if form is not None:
                return form.apply_weight(self._multiply_shapes([*self.pdfs[:index], *self.pdfs[index + 1 :]]))
        return None

    @identity_cached_property
    def shape_integral(self) -> Expression:
        histogram = self._acceptance_map
        integral = histogram.integrate_product(self._smooth_shape, self.observables) if histogram else None
        return super().shape_integral if integral is None else integral

    def integrate_within_bin(self, box: Box) -> Expression:
        """Integrate over a `box` in all the observables that lies within one bin of every template."""
        if self._acceptance_map is None:
            return self.integrate_box(box)
        midpoint = {x: (low + high) / 2 for x, (low, high) in box.items()}
        acceptance = substitute_expression(self._acceptance_map.density, midpoint)
        return acceptance * integrate_formula(self._smooth_shape, box) / self.shape_integral

    @cached_property
    def _acceptance_map(self) -> PiecewiseConstantDensity | None:
        """The factor that is a multidimensional histogram, whose discontinuities make cubature slow."""
        maps = [f for f in self.pdfs if isinstance(f, PiecewiseConstantDensity) and len(f.observables) > 1]
        return maps[0] if len(maps) == 1 and not self.discrete_observables else None

    @cached_property
    def _smooth_shape(self) -> Expression:
        return self._multiply_shapes(pdf for pdf in self.pdfs if pdf is not self._acceptance_map)

    def _multiply_shapes(self, pdfs: Iterable[Density]) -> Expression:
        """Multiply the densities, omitting factors that are constant in the observables and so cancel."""
        product, observables = ONE, set(self.observables)
        for shape in (pdf.density for pdf in pdfs):
            while shape.op in ("multiply", "divide"):
                varying = [arg for arg in shape.args if not observables.isdisjoint(collect_observables(arg))]
                if len(varying) != 1 or (shape.op == "divide" and varying[0] is not shape.args[0]):
                    break
                shape = varying[0]
            product *= shape
        return product


class ProductDensity[Component: Density](_FactorList[Component]):
    """A product of normalised `blocks`, each independent of or conditional on the earlier ones."""

    def __attrs_post_init__(self) -> None:
        self.conditions, self.parameters  # noqa: B018  (validates that names are unique)

    def _merge_factors(self, pdfs: Sequence[Component]) -> Component:
        """Return the renormalised product of `pdfs`, which share observables."""
        raise NotImplementedError

    @identity_cached_property
    def blocks(self) -> tuple[Component, ...]:
        """Normalised factors with disjoint observables, in topological order of their conditions."""
        members = group_factors(self.pdfs, is_joint=True) if self.observables else []
        blocks = [pdfs[0] if len(pdfs) == 1 else self._merge_factors(pdfs) for pdfs in members]
        owners = {x: block for block in blocks for x in block.observables}
        dependencies = {block: [owners[x] for x in block.conditions if x in owners] for block in blocks}
        try:
            return tuple(graphlib.TopologicalSorter(dependencies).static_order())
        except graphlib.CycleError:
            raise InputError(
                f"The factors of {self} are conditional on each other, so their product is not a density. "
                "Write p(x | y) * p(y), or one fk.Generic in all the observables."
            ) from None

    def build_own_requirements(self) -> Sequence[Requirement]:
        return [r for block in self.blocks if block not in self.pdfs for r in block.build_own_requirements()]

    @cached_property
    def density(self) -> Expression:
        return math.prod((block.density for block in self.blocks), start=ONE)

    def build_density_form(self) -> WeightedForm | None:
        for block in self.blocks if self._has_one_continuous_observable else ():
            if (form := block.build_density_form()) is not None:
                others = (other.density for other in self.blocks if other is not block)
                return form.apply_weight(math.prod(others, start=ONE))
        return None

    def integrate_box(self, box: Box) -> Expression:
        """Integrate the blocks in reverse order, jointly with the later factors that depend on them."""
        factors: list[tuple[Expression, set[Observable]]] = []
        for block in reversed(self.blocks):
            referenced = {x for _, conditions in factors for x in conditions}
            if not referenced.isdisjoint(block.sample_rules):
                referenced |= set(block.sample_rules)  # a sample integrates its observables jointly
            coupled = {x: box[x] for x in block.observables if x in box and x in referenced}
            integral = block.integrate_box(
                {x: box[x] for x in block.observables if x in box and x not in coupled}
            )
            if coupled:
                dependent = [factor for factor, conditions in factors if not conditions.isdisjoint(coupled)]
                factors = [(f, conditions) for f, conditions in factors if conditions.isdisjoint(coupled)]
                integral = integrate_formula(math.prod(dependent, start=integral), coupled, self.integrators)
            factors.append((integral, set(collect_observables(integral))))
        return math.prod((factor for factor, _ in factors), start=ONE)

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        events = dict(given)
        for block in self.blocks:
            events |= block.draw_events(count, rng, at, {x: events[x] for x in block.conditions})
        return {x: events[x] for x in self.observables}


def group_factors[Component: Density](pdfs: Sequence[Component], is_joint: bool) -> list[list[Component]]:
    """Group the factors that share observables, and so are renormalised together.

    That changes the distribution of the group's conditions, so with `is_joint` their factors join it too.
    """
    groups: list[list[Component]] = []
    pending = list(pdfs)
    while pending:
        group, size = pending[:1], 0
        while size < len(group):
            size, linked = len(group), {x for pdf in group for x in pdf.observables}
            if is_joint and size > 1:
                linked |= {x for pdf in group for x in pdf.conditions}
            group = [pdf for pdf in pdfs if not linked.isdisjoint(pdf.observables)]
        groups = [*(other for other in groups if other[0] not in group), group]
        pending = [pdf for pdf in pending if pdf not in group]
    return groups


def find_acceptance_observables(formula: Expression, observables: Sequence[Observable]) -> list[Observable]:
    """Return the `observables` in `formula`. If there are none, it is a coefficient and not an acceptance."""
    referenced = set(collect_observables(formula) if formula.axes else ())
    shared = [x for x in observables if x in referenced]
    if shared and formula.op == "multiply" and not formula.args[0].axes:
        scale, shape = formula.args
        shape_parameters = set(collect_parameters(shape))
        if redundant := [
            parameter for parameter in collect_parameters(scale) if parameter not in shape_parameters
        ]:
            raise InputError(
                f"{redundant[0].name!r} only scales the acceptance {formula}, so the normalisation cancels "
                "it. If it is a yield, write n * (acceptance * pdf)."
            )
    return shared
