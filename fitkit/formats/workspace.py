"""A model together with its data and its parameters of interest."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs

from fitkit.costs import CostFunction
from fitkit.costs.binned.centres import BinCentreNLL
from fitkit.costs.default_cost import build_default_cost
from fitkit.costs.simultaneous import ChannelCosts
from fitkit.costs.unbinned import is_binned
from fitkit.data import Dataset, Histogram
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph import Parameter
from fitkit.graph.parameter import ByName, get_name
from fitkit.pdfs import PDF, Channel, Simultaneous


def _convert_names(poi: Any) -> tuple[str, ...]:
    return () if poi is None else tuple(map(get_name, poi if isinstance(poi, list | tuple) else [poi]))


@attrs.frozen(eq=False, repr=False, slots=False, init=False)
class Workspace:
    """A model with its data, as `read_workspace` returns it and `write_workspace` takes it.

    Parameters
    ----------
    model : PDF
        The model, with its constraints.
    data : Dataset, Histogram or mapping
        The data. For a `Simultaneous` model, those of each channel.
    poi : str, Parameter or list of these, optional
        The parameters of interest.
    bin_centres : bool, default False
        Whether `cost` evaluates a parametric model at the centres of the bins, as RooFit does, instead of
        integrating it over them.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.Parameter("n", 5) * fk.Uniform(fk.Observable("x", 0, 2))
    >>> workspace = fk.Workspace(model, fk.Histogram([3, 6], [0, 1, 2]), poi="n")
    >>> round(fk.fit(workspace.cost).values[workspace.poi], 3)
    9.0
    """

    model: PDF
    data: Any
    #: The names of all parameters of interest.
    pois: tuple[str, ...]
    bin_centres: bool
    #: The cost to minimise: -2 ln L up to a constant, with the constraints.
    cost: CostFunction

    def __init__(
        self,
        model: PDF,
        data: Any,
        poi: str | Parameter | Sequence[str | Parameter] | None = None,
        *,
        bin_centres: bool = False,
    ) -> None:
        if not isinstance(model, PDF):
            raise InputError(f"Workspace takes a PDF and its data, but model={model!r:.60}.")
        cost: Any = (_build_centre_cost if bin_centres else build_default_cost)(model, data)
        if isinstance(model, Simultaneous):
            data = {label: _get_data(term, cost.data[label]) for label, term in cost.channels.items()}
        else:
            data = _get_data(cost, data)
        self.__attrs_init__(model, data, _convert_names(poi), bool(bin_centres), cost)
        for name in self.pois:
            if not isinstance(name, str) or name not in self.parameters:
                raise build_unknown_name_error("parameter of interest", name, "The model", self.parameters)

    @property
    def poi(self) -> str | None:
        """The name of the first parameter of interest, or None if there is none."""
        return self.pois[0] if self.pois else None

    @cached_property
    def parameters(self) -> ByName[Parameter]:
        """The parameters by name. Fits use their current values, limits and `fixed` flags."""
        return ByName((parameter.name, parameter) for parameter in self.model.parameters)

    def list_channels(self) -> dict[str, tuple[PDF, Any]]:
        """Internal: return the model and the cost of each channel by its label, as text."""
        if not isinstance(self.model, Simultaneous):
            return {"channel": (self.model, self.cost)}
        costs: Any = self.cost
        channels = {
            str(label): (model, costs.channels[label]) for label, model in self.model.channels.items()
        }
        if len(channels) < len(costs.channels):
            raise InputError(f"The labels {list(costs.channels)!s:.200} must differ as text. Rename them.")
        return channels

    def __repr__(self) -> str:
        channel_count = len(self.data) if isinstance(self.data, Mapping) else 1
        return (
            f"<Workspace: {channel_count} channel{'s' * (channel_count != 1)}, "
            f"{len(self.model.free_parameters)} of {len(self.parameters)} parameters free, poi={self.poi!r}>"
        )


def _build_centre_cost(model: PDF, data: Any, *, ranges: Any = None) -> CostFunction:
    if isinstance(model, Simultaneous):
        return ChannelCosts(model, data, ranges, _build_centre_cost)
    is_parametric_binned = is_binned(data) and not isinstance(model, Channel)
    return (BinCentreNLL if is_parametric_binned else build_default_cost)(model, data, ranges=ranges)


def _get_data(cost: Any, data: Any) -> Any:
    """Return `data`, or its conversion by `cost` if it is of another library's type."""
    return data if isinstance(data, Dataset | Histogram) else cost.data
