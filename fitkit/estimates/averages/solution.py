"""The best linear unbiased estimate (BLUE) of quantities that were measured several times."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Array


@attrs.frozen(eq=False)
class Inputs:
    """The input measurements of a combination. Each field has one element per input."""

    labels: Sequence[str]
    #: The name of the quantity that each input measures.
    quantities: Sequence[str]
    values: Array
    errors: Array


@attrs.frozen(eq=False)
class Solution:
    """The minimum of χ² = (y − U x)ᵀ V⁻¹ (y − U x), where the design matrix U maps quantities to inputs."""

    names: tuple[str, ...]
    values: Array
    #: A factor of the covariance (Uᵀ V⁻¹ U)⁻¹.
    factor: Array
    #: W in x = W y.
    weights: Array
    chi2: float


def solve_blue(inputs: Inputs, whiten: Callable[[Array, bool], Array]) -> Solution:
    """Minimise χ² by QR. `whiten(columns, transposed)` multiplies by L⁻¹ or L⁻ᵀ, where V = L Lᵀ."""
    index_by_name = {name: k for k, name in enumerate(dict.fromkeys(inputs.quantities))}
    quantity_indices = np.array([index_by_name[name] for name in inputs.quantities])
    design = whiten(np.eye(len(index_by_name))[quantity_indices], False)
    # Sorting rows by decreasing norm keeps QR accurate for errors of very different magnitudes.
    order = np.argsort(-np.abs(design).max(axis=1), kind="stable")
    basis = np.empty_like(design)
    basis[order], upper_factor = np.linalg.qr(design[order])
    factor = np.linalg.inv(upper_factor)
    # Subtracting origin, each quantity's most precise input, avoids cancellation for a large common offset.
    error_order = np.argsort(inputs.errors, kind="stable")
    origin = inputs.values[error_order[np.unique(quantity_indices[error_order], return_index=True)[1]]]
    offsets = whiten(inputs.values - origin[quantity_indices], False)
    projection = basis.T @ offsets
    chi2 = float(np.sum((offsets - basis @ projection) ** 2)) if len(offsets) > len(origin) else 0.0
    weights = factor @ whiten(basis, True).T
    return Solution(tuple(index_by_name), origin + factor @ projection, factor, weights, chi2)


def validate_scale_factor(scale_factor: Any) -> bool:
    if not isinstance(scale_factor, bool | np.bool_):
        raise InputError(
            f"scale_factor must be True or False, not {scale_factor!r:.60}: the factor is computed from χ². "
            "For a common relative uncertainty, pass scale_error=."
        )
    return bool(scale_factor)


def compute_chi2_scale(inputs: Inputs, solution: Solution) -> float:
    """Compute max(√(χ²/ndf), 1)."""
    return math.sqrt(max(solution.chi2 / max(len(inputs.values) - len(solution.names), 1), 1.0))


def compute_pdg_scale(inputs: Inputs, solution: Solution) -> float:
    """Compute the scale factor without inputs of error >= 3 √N σ, which add to ndf but hardly to χ²."""
    is_precise = inputs.errors < 3 * math.sqrt(len(inputs.errors)) * abs(solution.factor[0, 0])
    if is_precise.sum() < 2:
        return compute_chi2_scale(inputs, solution)
    pulls = ((inputs.values - solution.values[0]) / inputs.errors)[is_precise]
    return math.sqrt(max(pulls @ pulls / (len(pulls) - 1), 1.0))
