"""Asymmetric intervals and confidence levels."""

import math
lazy import statistics

import attrs
lazy from scipy.special import stdtrit

from fitkit.errors import InputError, build_unknown_name_error
from fitkit.estimates.formatting import Tabular, format_rounded
from fitkit.graph import Parameter
from fitkit.graph.expression import is_number
from fitkit.graph.parameter import ByName, get_name


@attrs.frozen(repr=False)
class Interval:
    """An asymmetric interval [value + lower, value + upper], as returned by `FitResult.minos`.

    Parameters
    ----------
    name : str
        The name of the parameter.
    value : float
        The fitted value.
    lower, upper : float
        The offsets from `value` at which the profile reaches the confidence level. `lower` is negative.
    lower_at_limit, upper_at_limit : bool
        Whether a limit or the boundary of the model's domain truncates that side.
    blind : bool
        Whether `value` includes a blinding offset.

    Examples
    --------
    >>> import fitkit as fk
    >>> interval = fk.fit(fk.Constraint(fk.Parameter("a", 1, (0, None)), 0.5, 1)).minos("a")
    >>> round(interval.lower, 3), interval.lower_at_limit, round(interval.upper, 3)
    (-0.5, True, 1.0)
    """

    name: str
    value: float
    lower: float
    upper: float
    lower_at_limit: bool = False
    upper_at_limit: bool = False
    blind: bool = False

    @property
    def ends(self) -> tuple[float, float]:
        """The lower and upper bounds of the interval."""
        return self.value + self.lower, self.value + self.upper

    def format_values(self) -> tuple[str, str, str]:
        """Format the value and both offsets with a common precision."""
        value, lower, upper = format_rounded(self.value, -self.lower, self.upper)
        suffixes = [" (limit)" if at_limit else "" for at_limit in (self.lower_at_limit, self.upper_at_limit)]
        return value, f"-{lower.lstrip('-')}{suffixes[0]}", f"+{upper}{suffixes[1]}"

    def __getitem__(self, key: str | Parameter) -> Interval:
        """Return the interval itself, so that `minos("mean")["mean"]` equals `minos()["mean"]`."""
        if get_name(key) != self.name:
            raise build_unknown_name_error("parameter", get_name(key), "The interval", [self.name])
        return self

    def __repr__(self) -> str:
        return f"{self.name} = {' '.join(self.format_values())}{' (blind)' * self.blind}"

    def _repr_html_(self) -> str:
        return Intervals([(self.name, self)])._repr_html_()


class Intervals(Tabular, ByName[Interval]):
    """A mapping from parameter names to intervals."""

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        rows = [[name, *interval.format_values()] for name, interval in self.items()]
        return ["parameter", "value", "lower", "upper"], rows

    def _format_caption(self) -> list[str]:
        return format_blind_caption([name for name, interval in self.items() if interval.blind])


def format_blind_caption(names: list[str]) -> list[str]:
    """Return the line that marks the blind values of a table, if it has any."""
    return [f"Blind: {', '.join(names)}."] if names else []


def validate_confidence_level(cl: float) -> float:
    if not is_number(cl) or not 0 < cl < 1:
        raise InputError(f"The confidence level cl must lie between 0 and 1, such as 0.95, but got {cl!r}.")
    return float(cl)


def compute_delta_cost(cl: float | None, scatter_ndf: float = math.inf) -> float:
    """Return the cost increase that bounds one parameter at the level `cl`, or 1 if `cl` is None.

    For errors that are estimated with `scatter_ndf` degrees of freedom, it is the square of Student's t.
    """
    if cl is None:
        return 1.0
    tail_probability = (1 - validate_confidence_level(cl)) / 2
    if scatter_ndf == math.inf:
        return statistics.NormalDist().inv_cdf(tail_probability) ** 2
    return float(stdtrit(scatter_ndf, tail_probability)) ** 2
