"""Events whose weights were estimated from the same data, with the statistical variation of those weights."""

from collections.abc import Mapping
from typing import Any

import attrs
from numpy.typing import ArrayLike

from fitkit.data.columns import validate_row_selection
from fitkit.data.dataset import Dataset
from fitkit.errors import InputError
from fitkit.graph import Array, Observable
from fitkit.graph.parameter import get_name


@attrs.frozen(eq=False)
class WeightVariation:
    """The dependence of weights on estimated quantities φ, which have a unit covariance matrix.

    Attributes
    ----------
    identity
        Equal for subsets of one weighted sample, which share φ.
    derivatives
        ∂weight/∂φ, with one row per event.
    influences
        The change of φ if the event occurred once more, with one row per event.
    """

    identity: str
    derivatives: Array
    influences: Array


class SWeightedDataset(Dataset):
    """sWeighted events. Access to a fitted observable raises an error that explains its removal."""

    fitted_names: frozenset[str]
    variation: WeightVariation | None

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str | Observable):
            if get_name(key) in self.fitted_names and key not in self:
                raise build_fitted_observable_error(get_name(key))
            return super().__getitem__(key)
        rows, old = validate_row_selection(key, len(self), "a Dataset"), self.variation
        variation = old and WeightVariation(old.identity, old.derivatives[rows], old.influences[rows])
        return create_sweighted_dataset(super().__getitem__(key), self.fitted_names, variation)

    def with_columns(self, columns: Mapping[Any, ArrayLike]) -> Dataset:
        return create_sweighted_dataset(super().with_columns(columns), self.fitted_names, self.variation)

    def __reduce__(self) -> tuple[Any, ...]:
        return create_sweighted_dataset, (Dataset(self), self.fitted_names, self.variation)


def create_sweighted_dataset(
    data: Dataset, fitted_names: frozenset[str], variation: WeightVariation | None
) -> Dataset:
    dataset = SWeightedDataset.adopt_arrays({name: data[name] for name in data}, data.weights, data.units)
    vars(dataset).update(fitted_names=fitted_names, variation=variation)
    return dataset


def get_weight_variation(data: Dataset) -> WeightVariation | None:
    return data.variation if isinstance(data, SWeightedDataset) else None


def build_fitted_observable_error(name: str) -> InputError:
    return InputError(
        f"The sWeights were computed from {name!r}, so its weighted distribution is not that of a component. "
        f"Use a column that is independent of {name!r} within each component."
    )
