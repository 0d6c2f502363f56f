"""The bias of a cost that takes noisy templates as given.

To second order, the mean gradient at the true values is ½ Σ σ² ∂²g/∂a², summed over the contents a of the
simulated bins. It is estimated by second differences along directions with a random sign for each bin.
"""

from collections.abc import Callable, Mapping

import numpy as np

from fitkit.costs.bin_contents import Contents
from fitkit.costs.templates.bias import MIN_SPARSE_CELLS
from fitkit.costs.templates.simulations import group_templates_by_simulation
from fitkit.graph import Array
from fitkit.pdfs import Template

#: The step is in standard deviations.
_DIRECTION_COUNT, _STEP = 12, 0.01
#: The bias in standard deviations is at most about the root of Σ 1 / entries, so a smaller sum is negligible.
_MIN_RELATIVE_VARIANCE_SUM = 0.1


def has_many_noisy_bins(contents: Mapping[Template, Contents]) -> bool:
    templates = [contents[s.templates[-1]] for s in group_templates_by_simulation(contents)]
    relative_variances = np.concatenate(
        [(c.variances / np.maximum(c.counts, 1e-150) ** 2) for c in templates]
    )
    has_many_bins = np.count_nonzero(relative_variances) >= MIN_SPARSE_CELLS
    return bool(has_many_bins and relative_variances.sum() > _MIN_RELATIVE_VARIANCE_SUM)


def estimate_second_order_bias(
    compute_gradient: Callable[[Mapping[Template, Array]], Array], contents: Mapping[Template, Contents]
) -> Array:
    """Return columns whose sum is the bias. `compute_gradient` takes the steps of the template bins."""
    rng, nominal, estimates = np.random.default_rng(0), compute_gradient({}), []
    simulations = [(s, s.merge_contents(contents)) for s in group_templates_by_simulation(contents)]
    for _ in range(_DIRECTION_COUNT):
        steps: dict[Template, Array] = {}
        for simulation, merged in simulations:
            sizes = np.clip(_STEP * np.sqrt(merged.variances), 0.0, 0.5 * np.abs(merged.counts))
            signed = sizes * rng.choice([-1.0, 1.0], len(sizes))
            steps |= {t: grid.compute_coarse_sums(signed) for t, grid in simulation.bin_maps.items()}
        total = np.add(compute_gradient(steps), compute_gradient({t: -step for t, step in steps.items()}))
        estimates.append((total - 2 * nominal) / (2 * _STEP**2))
    return np.transpose(estimates) / _DIRECTION_COUNT
