"""Blind parameters: a fit varies the true value plus an offset, which only the model subtracts."""

import math
import struct
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any
lazy import hashlib

from fitkit.errors import InputError
from fitkit.graph.expression import NO_AXES, Expression, intern_node, is_number
from fitkit.graph.parameter import At, ByName, Limits, Parameter, resolve_values, validate_label

#: The smallest magnitude of a new offset, as a fraction of `scale`.
MIN_OFFSET_FRACTION = 0.5


def draw_offsets(phrase: str, name: str, scale: float) -> list[float]:
    """Draw deterministic, platform-independent offsets, uniform within ±scale, until one is large enough.

    A new parameter uses the last draw. Files of versions 0.1 and 0.2 hold the first.
    """
    if not isinstance(phrase, str) or not phrase.strip():
        raise InputError(
            f"The phrase that blinds {name!r} must be a non-empty string, but got "
            f"{'a blank string' if isinstance(phrase, str) else type(phrase).__name__}."
        )
    normalised_phrase = unicodedata.normalize("NFC", " ".join(phrase.split()))
    digest, fractions = f"{normalised_phrase}\n{name}".encode(), [0.0]
    while abs(fractions[-1]) < MIN_OFFSET_FRACTION:
        digest = hashlib.sha256(digest).digest()
        fractions.append((int.from_bytes(digest[:8]) >> 11) / 2**52 - 1)
    return [scale * fraction for fraction in fractions[1:]]


class _Offset(Expression):
    """A constant that is not interned, so that an evaluator can bind this node alone to another value.

    Like other constants, it is a run-time input of compiled code.
    """

    __slots__ = ("_owner",)

    def __init__(self, owner: BlindValue, offset: float) -> None:
        self.op, self.args, self.payload, self.axes = "constant", (), offset, NO_AXES
        self._owner = owner

    def __str__(self) -> str:
        return f"offset of {self._owner.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_offset_node, (self._owner,)


class BlindValue(Parameter):
    """The true value plus the offset. Fits vary and report only this value."""

    __slots__ = ("in_models", "scale")

    def __init__(self, name: str, scale: float, offset: float) -> None:
        super().__init__(name, 0.0)
        self.scale = scale
        #: The node for the true value. No other node has the offset as an operand.
        self.in_models = true_value = object.__new__(BlindParameter)
        true_value.op = "unblinded"
        true_value.args = (self, _Offset(self, offset))
        true_value.payload = None
        true_value.axes = NO_AXES
        intern_node(true_value)  # a copied formula must resolve to this instance

    def convert_value(self, estimate: Any) -> float:
        """Return the blind value with the same true value as in `estimate`, whose offset may be another."""
        value, source = float(estimate.values[self.name]), estimate.blind.get(self.name)
        if source is not None:
            return value + (get_blinding_offset(self) - get_blinding_offset(source))
        return value + get_blinding_offset(self) if self.name in estimate.blind_values else value

    def __repr__(self) -> str:
        return f"Blind{super().__repr__()[:-1]}, scale={self.scale!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return decode_blind_value, (self.name, self.scale, encode_offset(self)), super().__reduce__()[2]


def _delegate_attribute(name: str, doc: str) -> Any:
    """Create a property that reads and writes the attribute `name` of `self.parameter`."""
    return property(
        lambda self: getattr(self.parameter, name), lambda self, x: setattr(self.parameter, name, x), doc=doc
    )


class BlindParameter(Expression):
    """A parameter whose fitted value is hidden by an offset that is derived from a phrase.

    Use it in a model like a `Parameter`. Costs, toys and plots use the true value, so the errors, the
    minimum and the drawn curves are those of an unblinded fit. Every other input and output is blind,
    true + offset: the start, a fixed value, results, scans, and any formula or density that you evaluate.
    `result.unblind(phrase)` returns the true values.

    Parameters
    ----------
    name : str
        The name, which also enters the offset.
    value : float, default 0
        The blind start value.
    limits : (float or None, float or None), optional
        The limits of the true value. They are widened by `scale`, so that they exclude no true value.
    phrase : str
        The secret from which the offset is derived.
    scale : float
        The magnitude of the offset is between scale / 2 and scale.
    fixed, unit, label
        As for `Parameter`.

    Examples
    --------
    >>> import fitkit as fk
    >>> asymmetry = fk.BlindParameter("asymmetry", 0.0, phrase="no peeking", scale=0.2)
    >>> result = fk.fit(fk.Constraint(asymmetry, 0.031, 0.012))
    >>> abs(result.values["asymmetry"] - 0.031) > 0.012
    True
    >>> result.unblind("no peeking").propagate(asymmetry)
    0.031 ± 0.012
    """

    __slots__ = ()

    def __new__(
        cls,
        name: str,
        value: float = 0.0,
        limits: Limits | None = None,
        *,
        phrase: str,
        scale: float,
        fixed: bool = False,
        unit: str = "",
        label: str = "",
    ) -> BlindParameter:
        if not (is_number(scale) and 0 < scale < math.inf):
            raise InputError(f"BlindParameter {name!r}: scale must be a positive number, but got {scale!r}.")
        blind_limits = _widen_limits(name, value, limits, scale)
        blind = BlindValue(name, float(scale), draw_offsets(phrase, name, float(scale))[-1])
        blind.value, blind.fixed, blind.unit, blind.label = value, fixed, unit, validate_label(name, label)
        blind.limits = blind_limits
        return blind.in_models

    @property
    def parameter(self) -> BlindValue:
        """The parameter that fits vary and `model.parameters` lists."""
        return self.args[0]  # type: ignore[return-value]

    name = _delegate_attribute("name", "The name, which identifies the parameter in results.")
    value = _delegate_attribute("value", "The blind value at which a fit starts or the parameter is fixed.")
    fixed = _delegate_attribute("fixed", "Whether fits keep the parameter constant.")
    unit = _delegate_attribute("unit", "The unit, for labels.")
    label = _delegate_attribute("label", "The text that replaces the name in plots and LaTeX tables.")

    @property
    def limits(self) -> Limits:
        """The limits of the true value. Those of the blind value are wider by `scale`."""
        (low, high), scale = self.parameter.limits, self.parameter.scale
        return None if low is None else low + scale, None if high is None else high - scale

    @limits.setter
    def limits(self, limits: Limits | None) -> None:
        self.parameter.limits = _widen_limits(self.name, self.value, limits, self.parameter.scale)

    def fix(self, value: float | None = None) -> None:
        """Keep the parameter constant, at the blind `value` if one is given; see `Parameter.fix`."""
        self.parameter.fix(value)

    def release(self) -> None:
        """Let fits vary the parameter again."""
        self.parameter.release()

    def __repr__(self) -> str:
        return repr(self.parameter)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.parameter, "in_models")


def _widen_limits(name: str, value: float, limits: Limits | None, scale: float) -> Limits:
    low, high = Parameter(name, value, limits).bounds
    # This check must not depend on the offset, or an exception would leak information about it.
    if not low <= value - scale < value + scale <= high:
        raise InputError(
            f"BlindParameter {name!r}: value ± scale = {value:g} ± {scale:g}, the range of the true start "
            f"value, must lie inside the limits {limits}. Change value, or reduce scale."
        )
    return low - scale, high + scale


def _get_offset_node(blind: BlindValue) -> Expression:
    return blind.in_models.args[1]


def get_blinding_offset(blind: BlindValue) -> float:
    """Return the offset for internal use. It is not an attribute, so that users do not see it by accident."""
    return float(_get_offset_node(blind).payload)


def reveal_blinding_offset(blind: BlindValue, phrases: tuple[str, ...]) -> float:
    """Return the offset if one of `phrases` generates it, and raise `InputError` otherwise."""
    offset = get_blinding_offset(blind)
    if not any(offset in draw_offsets(phrase, blind.name, blind.scale) for phrase in phrases):
        raise InputError(f"{blind.name!r} was blinded with another phrase. Check its spelling and its case.")
    return offset


def bind_zero_offsets(parameters: Iterable[Parameter]) -> dict[Any, Any]:
    """Return the bindings with which an evaluator subtracts no offset from `parameters`.

    Every evaluation whose numbers are returned to the user includes them, and takes its parameter values
    from `get_reported_values`. Its result is then a function of values that the user can already see.
    """
    return {_get_offset_node(p): 0.0 for p in parameters if isinstance(p, BlindValue)}


def get_reported_values(at: At) -> At:
    """Return an estimate's values as a mapping, to which no offset is added, and any other `at` unchanged."""
    return at.values if hasattr(at, "blind_values") else at  # type: ignore[union-attr, return-value]


class SamplingValues(ByName[float]):
    """Parameter values at which `sample` accepts a blind model, because no user receives its events."""

    @classmethod
    def resolve_point(cls, parameters: Sequence[Parameter], at: At) -> SamplingValues:
        return cls(zip((p.name for p in parameters), resolve_values(parameters, at).tolist(), strict=True))


def reject_blind_sampling(parameters: Iterable[Parameter], at: At) -> None:
    """Raise if a parameter is blind in `at`, since events drawn at its true value would reveal the offset."""
    for parameter in () if isinstance(at, SamplingValues) else parameters:
        if isinstance(parameter, BlindValue) and parameter.name not in getattr(at, "blind_values", ()):
            raise InputError(
                f"sample: the events would reveal the true value of the blind parameter {parameter.name!r}. "
                "Use fk.toys, pass at=result.unblind(phrase), or choose a true value with "
                f"model.replace({{{parameter.name!r}: value}})."
            )


def _obfuscate_bytes(content: bytes, name: str) -> bytes:
    """XOR `content` with a hash of `name`. The function is its own inverse, and is not encryption."""
    return bytes(a ^ b for a, b in zip(content, hashlib.sha256(name.encode()).digest(), strict=False))


def encode_offset(blind: BlindValue) -> str:
    """Return the obfuscated offset, as files and pickles hold it."""
    return _obfuscate_bytes(struct.pack(">d", get_blinding_offset(blind)), blind.name).hex()


def decode_blind_value(name: str, scale: float, encoded_offset: str) -> BlindValue:
    """Create a blind value from the result of `encode_offset`."""
    (offset,) = struct.unpack(">d", _obfuscate_bytes(bytes.fromhex(encoded_offset), name))
    if not abs(offset) <= scale < math.inf:
        raise InputError(f"'veil' does not match name={name!r:.60} and scale={scale}.")
    return BlindValue(name, scale, offset)
