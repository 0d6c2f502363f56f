"""Selection of constraints such that each external measurement counts once."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, Self, runtime_checkable

from fitkit.errors import InputError
from fitkit.graph import Expression


class MeasurementKey(NamedTuple):
    """Identifies the measurement of one quantity. Equal keys are the same measurement."""

    origin: str
    #: The identity of the quantity, and the measured value.
    observation: Hashable
    #: For a constraint from a file that stores no origins, the identifier of that load; otherwise None.
    load_id: str | None


@runtime_checkable
class ModelConstraint(Protocol):
    """A cost that a model can hold, such as `fk.Constraint`."""

    @property
    def measurement_keys(self) -> Sequence[MeasurementKey]:
        """One key for each measured quantity."""

    def replace_parameters(self, replacements: Mapping[Expression, Expression]) -> Self:
        """Return a copy in which each key of `replacements` is replaced by its value."""


def find_repeated_measurements[C: ModelConstraint](constraints: Iterable[C]) -> dict[C, tuple[bool, ...]]:
    """Map each constraint that adds a measurement to the mask of its quantities that an earlier one holds."""
    counted_keys: set[MeasurementKey] = set()
    load_ids: dict[Hashable, str] = {}
    masks = {}
    for constraint in dict.fromkeys(constraints):
        keys = constraint.measurement_keys
        mask = tuple(key in counted_keys for key in keys)
        if all(mask):
            continue
        for key in keys:
            if key.load_id and load_ids.setdefault(key.observation, key.load_id) != key.load_id:
                raise InputError(
                    f"The constraint {constraint!r} was loaded twice, from files of fitkit 0.2.0 or older, "
                    "which do not record whether equal constraints are one measurement. If they are, write "
                    "model.replace({duplicate: original}) with the objects in the models' .constraints. If "
                    "they are independent, replace one with a new constraint."
                )
        counted_keys.update(keys)
        masks[constraint] = mask
    return masks
