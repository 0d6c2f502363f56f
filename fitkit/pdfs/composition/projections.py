"""The marginal density of some of a model's observables."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Argument, Expression, Observable
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.parameter import ByName
from fitkit.pdfs.density import Density
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.windows import find_observable, is_full_range, parse_window
lazy from fitkit.pdfs.integration import Box


class ProjectionDensity[Component: Density](Density[Component]):
    """`model` integrated over each `(observable, low, high)` in `over`."""

    model: Component
    over: Sequence[tuple[Observable, Argument, Argument]]

    @property
    def components(self) -> tuple[Component, ...]:
        return (self.model,)

    @cached_property
    def observables(self) -> tuple[Observable, ...]:
        return tuple(x for x in self.model.observables if x not in self._box)

    @cached_property
    def _box(self) -> Box:
        return {x: (low, high) for x, low, high in self.over}

    def shape(self, x: Expression) -> Expression:
        return self.model.integrate_box(self._box)

    @identity_cached_property
    def shape_integral(self) -> Expression:
        return self.model.integrate_box({x: self._box.get(x, x.range) for x in self.model.observables})

    def integrate_box(self, box: Box) -> Expression:
        return self.model.integrate_box({**box, **self._box}) / self.shape_integral

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        if not is_full_range(self._box, list(self._box)):
            return super().draw_events(count, rng, at, given)
        events = self.model.draw_events(count, rng, at, given)
        return {x: events[x] for x in self.observables}

    def _format_heading(self) -> str:
        return f"Projection onto {', '.join(x.name for x in self.observables)}"

    def __repr__(self) -> str:
        return f"({self.model}).projection({', '.join(x.name for x in self.observables)})"


def build_marginal_box(observables: Sequence[Observable], keys: Any, window: Any) -> Box:
    """Return the integration bounds of the `observables` that are not in `keys`: `window`, or their range."""
    keys = (keys or [None]) if isinstance(keys, list | tuple) else [keys]
    retained = {find_observable(key, observables) for key in keys}
    box = {} if window is None else parse_window(window, observables)
    if names := [x.name for x in box if x in retained]:
        raise InputError(f"projection: window must slice the other observables, not {names[0]!r} itself.")
    return {x: box.get(x, x.range) for x in observables if x not in retained}
