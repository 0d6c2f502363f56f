"""The inputs of a sampler: the seed, the number of events and the values of a shape's arguments."""

import numbers

import numpy as np

from fitkit.engine import Evaluator
from fitkit.errors import InputError
from fitkit.graph import Array, Expression, Observable, Parameter
from fitkit.pdfs.integration.python_functions import cache_unless_python_call

type Events = dict[Observable, Array]
type Seed = int | np.random.Generator | np.random.SeedSequence | None


def create_generator(seed: Seed) -> np.random.Generator:
    """Create the NumPy generator for a `seed` argument. The global random state is never used."""
    try:
        return np.random.default_rng(seed)
    except TypeError, ValueError:
        raise InputError(
            f"seed must be an integer of at least 0 or a NumPy Generator, not {seed!r}."
        ) from None


def validate_count(count: object, argument_name: str) -> int:
    """Return `count` as an int, or raise `InputError` unless it is a non-negative integer."""
    if not isinstance(count, numbers.Real) or not (float(count) >= 0 and float(count).is_integer()):
        raise InputError(f"{argument_name} must be an integer of at least 0, but got {count!r}.")
    return int(float(count))


def evaluate_arguments(
    formulae: tuple[Expression, ...], parameters: tuple[Parameter, ...], values: Array, given: Events
) -> Array:
    """Evaluate `formulae` for each row of `given`. If it is empty the result is cached, for toys."""
    if given:
        return Evaluator(formulae, parameters, given)(values)
    return _evaluate_scalars(formulae, parameters, tuple(values.tolist()))


@cache_unless_python_call
def _evaluate_scalars(
    formulae: tuple[Expression, ...], parameters: tuple[Parameter, ...], values: tuple[float, ...]
) -> Array:
    return Evaluator(formulae, parameters)(values)
