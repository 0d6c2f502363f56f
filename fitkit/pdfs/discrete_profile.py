"""A PDF that is one of several candidates, among which a fit selects."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import attrs
import numpy as np

from fitkit.errors import InputError
from fitkit.graph import At, Expression, Observable, Parameter
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import is_number
from fitkit.graph.functions import where
from fitkit.graph.parameter import ByName, collect_parameters, resolve_values
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.model import Model
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.sampling import Events
lazy from fitkit.pdfs.integration import Box

_DEFAULT_NAME_PREFIX = "candidate("


class DiscreteProfile(PDF):
    """One of several candidate PDFs, whose index is a discrete nuisance parameter.

    A fit minimises -2 ln L + penalty · k over the candidates too, where k is the number of free parameters of
    the candidate. MINOS, profiles, contours, toys and limits repeat the selection in each refit, so they
    follow the lower envelope of the candidates' profiles.

    Parameters
    ----------
    pdfs : list of PDF
        The candidates, which have the same observables. Either all or none have yields.
    penalty : float, default 1.0
        The cost of each free parameter of a candidate, in -2 ln L. Akaike's criterion has 2.
    index : Parameter or int, optional
        The index of the selected candidate in `pdfs`. If it is fixed, a fit uses only that candidate.
        The default is a new parameter with the value 0, named after the parameters of the candidates.

    Examples
    --------
    >>> import fitkit as fk
    >>> x = fk.Observable("x", 1, 9)
    >>> shape = fk.DiscreteProfile([fk.Uniform(x), fk.Exponential(x, fk.Parameter("slope", -1))])
    >>> shape.get_selected_pdf(at=fk.fit(shape, [1.1, 1.5, 2.0, 2.5, 4.0]))
    Exponential(x, slope)
    """

    pdfs: Sequence[PDF]
    penalty: float = 1.0
    index: Parameter | int | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        self.observables  # noqa: B018  (validates pdfs)
        if not is_number(self.penalty) or not 0 <= self.penalty < math.inf:
            raise InputError(f"DiscreteProfile: penalty must be a number >= 0, not {self.penalty!r:.60}.")
        index, name = self.index, self._format_index_name()
        # A copy from `replace` whose candidates have other parameters is selected independently.
        is_copied = isinstance(index, Parameter) and index.name.startswith(_DEFAULT_NAME_PREFIX)
        if index is None or (is_copied and get_index(self).name != name):
            vars(self)["index"] = Parameter(name, 0)
        elif not isinstance(index, Parameter):
            value = index.payload if isinstance(index, Expression) and index.op == "constant" else index
            vars(self)["index"] = Parameter(name, self.validate_index(value), fixed=True)
        self.validate_index(get_index(self).value)
        super().__attrs_post_init__()

    def _format_index_name(self) -> str:
        shared = set.intersection(*(set(pdf.parameters) for pdf in self.pdfs))
        labels = (",".join(p.name for p in pdf.parameters if p not in shared) for pdf in self.pdfs)
        return f"{_DEFAULT_NAME_PREFIX}{'|'.join(labels)})"

    def validate_index(self, value: object) -> int:
        """Internal: return `value` as an index into `pdfs`, or raise `InputError`."""
        if not is_number(value) or value not in range(len(self.pdfs)):
            raise InputError(
                f"DiscreteProfile: index must be a Parameter or an integer with a value from 0 to "
                f"{len(self.pdfs) - 1}, not {value!r:.60}."
            )
        return range(len(self.pdfs)).index(value)  # type: ignore[arg-type]

    def get_selected_pdf(self, *, at: At = None) -> PDF:
        """Return the selected candidate.

        Parameters
        ----------
        at : FitResult or mapping, optional
            The source of the value of `index`. The default is its current value.

        Returns
        -------
        PDF
            One of `pdfs`.

        Examples
        --------
        >>> import fitkit as fk
        >>> x = fk.Observable("x", 1, 9)
        >>> fk.DiscreteProfile([fk.Uniform(x), fk.Exponential(x, -1)], index=1).get_selected_pdf()
        Exponential(x, -1)
        """
        values = dict(zip(self.parameters, resolve_values(self.parameters, at).tolist(), strict=True))
        return self.pdfs[self.validate_index(values[get_index(self)])]

    @property
    def components(self) -> tuple[PDF, ...]:
        return tuple(self.pdfs)

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        pdfs = self.pdfs if isinstance(self.pdfs, tuple) else ()
        if not pdfs or not all(isinstance(pdf, PDF) for pdf in pdfs):
            raise InputError(f"DiscreteProfile takes a list of PDFs first, but got {self.pdfs!r:.80}.")
        signatures = [(set(pdf.observables), pdf.discrete_observables, pdf.extended) for pdf in pdfs]
        for pdf, signature in zip(pdfs, signatures, strict=True):
            if signature != signatures[0]:
                raise InputError(
                    "The candidates of a DiscreteProfile must have the same observables, and yields in all "
                    f"or in none, but {pdfs[0]} and {pdf} differ."
                )
        return tuple(pdfs[0].observables)

    def _select_term(self, terms: Sequence[Expression]) -> Expression:
        """Return the entry of `terms` at `index`; NaN if there is none."""
        selected: Expression | float = math.nan
        for candidate, term in reversed(list(enumerate(terms))):
            selected = where(get_index(self) == candidate, term, selected, smooth=True)
        assert isinstance(selected, Expression)
        return selected

    @identity_cached_property
    def density(self) -> Expression:
        return self._select_term([pdf.density for pdf in self.pdfs])

    @identity_cached_property
    def intensity(self) -> Expression:
        return self._select_term([pdf.intensity for pdf in self.pdfs])

    @identity_cached_property
    def expected(self) -> Expression | None:
        totals = [pdf.expected for pdf in self.pdfs if pdf.expected is not None]
        return self._select_term(totals) if totals else None

    def integrate_box(self, box: Box) -> Expression:
        return self._select_term([pdf.integrate_box(box) for pdf in self.pdfs])

    @identity_cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        """The requirements of each candidate, which hold trivially while it is not selected."""
        return tuple(
            attrs.evolve(
                r,
                margin=where(is_selected := get_index(self) == candidate, r.margin, 1, smooth=True),
                only_if=None if r.only_if is None else where(is_selected, r.only_if, 0, smooth=True),
            )
            for candidate, pdf in enumerate(self.pdfs)
            for r in pdf.requirements
        )

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        return self.get_selected_pdf(at=at).draw_events(count, rng, at, given)

    def _validate_product_operand(self) -> None:
        if self.extended:
            raise InputError(f"{self} has yields, so it cannot be multiplied. Multiply each candidate.")

    def _format_labels(self) -> Sequence[str]:
        return [f"{candidate}: " for candidate in range(len(self.pdfs))]


def get_index(profile: DiscreteProfile) -> Parameter:
    """Return `profile.index`, which the constructor has converted to a `Parameter`."""
    assert isinstance(profile.index, Parameter)
    return profile.index


def collect_profiles(model: Model) -> list[DiscreteProfile]:
    """Return the discrete profiles in the tree of `model`."""
    return [pdf for pdf in model._collect_descendants() if isinstance(pdf, DiscreteProfile)]


def collect_active_parameters(model: Model, values: Mapping[Parameter, float]) -> set[Parameter]:
    """Return the parameters on which `model` depends if the indices of its profiles have these `values`."""
    if not collect_profiles(model):
        return set(model.parameters)
    components = model.components
    if isinstance(model, DiscreteProfile):
        components = (model.pdfs[model.validate_index(values[get_index(model)])],)
    own = set(collect_parameters(*model.collect_argument_formulae()))
    return own.union(*(collect_active_parameters(component, values) for component in components))
