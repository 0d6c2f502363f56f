"""The cost of a model with several channels."""

from collections.abc import Callable, Mapping
from typing import Any

from fitkit.costs.cost import CostFunction, CostSum
from fitkit.errors import InputError
from fitkit.pdfs import Simultaneous


class ChannelCosts(CostSum):
    """The sum of `build_cost(pdf, data, ranges=...)` over the channels, and of each constraint once.

    `ranges` applies to all channels, unless it maps channel labels to ranges.
    """

    def __init__(self, model: Simultaneous, data: Any, ranges: Any, build_cost: Callable[..., Any]) -> None:
        self.model, self.data = model, model.split(data)
        is_per_channel = isinstance(ranges, Mapping) and any(key in model.channels for key in ranges)
        ranges = (
            model.validate_labels(ranges, "ranges")
            if is_per_channel
            else dict.fromkeys(model.channels, ranges)
        )
        #: The cost of each channel by its label, which is also the `channel` attribute of that cost.
        self.channels: dict[Any, CostFunction] = {}
        for label, pdf in model.channels.items():
            try:
                cost = build_cost(pdf, self.data[label], ranges=ranges.get(label))
            except InputError as error:
                raise type(error)(f"Channel {label!r}: {error}") from None
            self.channels[label] = cost.assign_channel(label, model)
        super().__init__([*self.channels.values(), *model.constraints])

    def __repr__(self) -> str:
        return f"<Costs of the channels {', '.join(map(repr, self.channels))}>"
