"""Combination of estimates, such as fit results, whose quantities are matched by name."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.averages.results import Combination
from fitkit.estimates.averages.solution import Inputs, compute_chi2_scale, solve_blue, validate_scale_factor
from fitkit.estimates.covariance import compute_cholesky, set_read_only, solve_lower_triangular_system
from fitkit.estimates.estimate import Estimate
from fitkit.graph import Array
from fitkit.graph.blinding import BlindValue, get_blinding_offset


def combine(
    estimates: Iterable[Estimate] | Mapping[str, Estimate],
    *,
    cross_covariance: Mapping[tuple[Any, Any], ArrayLike] | ArrayLike | None = None,
    scale_factor: bool = False,
) -> Combination:
    """Compute the best linear unbiased estimate from several estimates, matching quantities by name.

    It minimises Σ (x − xₖ)ᵀ Cₖ⁻¹ (x − xₖ). A quantity that only one estimate has is retained, and is updated
    through its correlations. A parameter that was fixed in a fit is not an input.

    Parameters
    ----------
    estimates : iterable of Estimate, or mapping of labels to Estimate
    cross_covariance : mapping or array_like, optional
        Maps a pair of indices or labels to the matrix cov(first, second), in the order of their `names`. For
        two estimates it may be that matrix itself. By default the estimates are independent.
    scale_factor : bool, default False
        Whether to multiply the errors by √(χ²/ndf) if that exceeds 1.

    Returns
    -------
    Combination

    Raises
    ------
    InputError
        If an estimate is invalid or has a singular covariance, or if the blinding offsets differ.

    Examples
    --------
    >>> import fitkit as fk
    >>> first = fk.Estimate({"m": 10.0, "w": 2.0}, covariance=[[0.09, 0.03], [0.03, 0.04]])
    >>> both = fk.combine([first, fk.Estimate({"m": 11.0}, errors=[0.4])])
    >>> round(both.values["m"], 2), round(both.values["w"], 2), both.ndf
    (10.36, 2.12, 1)
    """
    estimates_by_key = _validate_estimates(estimates)
    blind, constants = _collect_blind_parameters(estimates_by_key), _collect_fixed_values(estimates_by_key)
    covariances = {key: e.covariance.select(e.free) for key, e in estimates_by_key.items() if e.free}
    if not covariances:
        raise InputError(
            f"combine: every parameter of every estimate is fixed: {list(constants)}. Pass an estimate with "
            "a free parameter."
        )
    factors = {
        key: covariance.compute_cholesky(f"combine: the covariance of estimate {key!r}")
        for key, covariance in covariances.items()
    }
    stop_indices = itertools.accumulate(map(len, factors.values()))
    rows = {key: slice(end - len(factors[key]), end) for key, end in zip(factors, stop_indices, strict=True)}
    pairs = [(key, name) for key, covariance in covariances.items() for name in covariance.names]
    inputs = Inputs(
        [str(key) for key, _ in pairs],
        [name for _, name in pairs],
        set_read_only(np.array([estimates_by_key[key].values[name] for key, name in pairs])),
        set_read_only(np.concatenate([covariance.errors for covariance in covariances.values()])),
    )
    # Whiten each estimate with its covariance factor first, which has less rounding error than the matrix.
    joint_factor = None
    if cross_covariance is not None:
        correlation = np.eye(len(pairs))
        for (a, b), block in _validate_cross_covariance(cross_covariance, estimates_by_key).items():
            correlation[rows[b], rows[a]] = solve_lower_triangular_system(
                factors[b], solve_lower_triangular_system(factors[a], block).T
            )
            correlation[rows[a], rows[b]] = correlation[rows[b], rows[a]].T
        joint_factor = compute_cholesky(correlation, "combine: the joint covariance with cross_covariance")

    def whiten_columns(columns: Array, transposed: bool) -> Array:
        if joint_factor is not None and transposed:
            columns = solve_lower_triangular_system(joint_factor, columns, True)
        columns = np.concatenate(
            [solve_lower_triangular_system(factors[key], columns[rows[key]], transposed) for key in rows]
        )
        return (
            columns
            if joint_factor is None or transposed
            else solve_lower_triangular_system(joint_factor, columns)
        )

    solution = solve_blue(inputs, whiten_columns)
    scale = compute_chi2_scale(inputs, solution) if validate_scale_factor(scale_factor) else 1.0
    return Combination.create_from_solution(
        inputs, solution, scale, constants=constants
    ).record_blind_parameters(blind)


def _collect_blind_parameters(estimates: dict[Any, Estimate]) -> tuple[BlindValue, ...]:
    """Return the blind parameters, each of which must have the same offset in all `estimates`."""
    blind = {name: p for estimate in estimates.values() for name, p in estimate.blind.items()}
    for key, estimate in estimates.items():
        estimate.reject_derived_blind_values(estimate.names, "combine")
        own_blind = estimate.blind
        for name in blind.keys() & estimate.values.keys():
            if name not in own_blind or get_blinding_offset(own_blind[name]) != get_blinding_offset(
                blind[name]
            ):
                raise InputError(
                    f"combine: {name!r} is blind in one estimate, but not blind or blinded differently in "
                    f"estimate {key!r}. Blind all of them with one phrase and scale, or unblind them first."
                )
    return tuple(blind.values())


def _validate_estimates(estimates: Any) -> dict[Any, Estimate]:
    items = estimates if np.iterable(estimates) else ()
    estimates_by_key = dict(items if isinstance(items, Mapping) else enumerate(items))
    if not estimates_by_key:
        raise InputError(f"combine takes a list of fit results or estimates, but got {estimates!r:.60}.")
    for key, estimate in estimates_by_key.items():
        if not isinstance(estimate, Estimate):
            raise InputError(
                f"combine: entry {key!r} is {estimate!r:.60}, not a fit result or an Estimate. "
                "For floats, use average(values, errors)."
            )
        if not estimate.valid:
            raise InputError(
                f"combine: estimate {key!r} is an invalid fit, so its values and errors are unreliable. "
                "Refit it, or remove it from estimates."
            )
    return estimates_by_key


def _collect_fixed_values(estimates: dict[Any, Estimate]) -> dict[str, float]:
    """Return the values of the parameters that are fixed in every estimate that has them."""
    free = {name for estimate in estimates.values() for name in estimate.free}
    constants: dict[str, float] = {}
    for key, estimate in estimates.items():
        for name, value in estimate.values.items():
            if name not in free and constants.setdefault(name, value) != value:
                raise InputError(
                    f"combine: {name!r} is fixed at {value!r} in estimate {key!r}, but at "
                    f"{constants[name]!r} in an earlier one. If that is intended, combine only the other "
                    "quantities, with estimate.select([...])."
                )
    return constants


def _validate_cross_covariance(cross_covariance: Any, estimates: dict[Any, Estimate]) -> dict[Any, Array]:
    """Return the cross-covariance blocks, without the rows and columns of fixed parameters."""
    blocks: dict[tuple[Any, Any], Array] = {}
    if not isinstance(cross_covariance, Mapping):
        cross_covariance = {tuple(estimates): cross_covariance}
    for pair, matrix in cross_covariance.items():
        if not (isinstance(pair, tuple) and len(set(pair) & estimates.keys()) == len(pair) == 2):
            raise InputError(
                f"combine: cross_covariance maps pairs of different estimates, out of {list(estimates)}, to "
                f"matrices, as in {{(0, 1): matrix}}, but has the key {pair!r}."
            )
        if pair[::-1] in blocks:
            raise InputError(f"combine: cross_covariance has both {pair} and {pair[::-1]}. Pass only one.")
        first, second = (estimates[key] for key in pair)
        label = f"combine: the cross-covariance of {pair}"
        block = np.atleast_2d(convert_to_floats(matrix, label))
        if block.shape == (len(first.names), len(second.names)):
            block = block[np.ix_(np.isin(first.names, first.free), np.isin(second.names, second.free))]
        if block.shape != (len(first.free), len(second.free)) or not np.isfinite(block).all():
            raise InputError(
                f"{label} needs finite numbers, with rows for {list(first.free)} and columns for "
                f"{list(second.free)}, but got {matrix!r:.60} of shape {block.shape}."
            )
        if block.size:
            blocks[pair] = block
    return blocks
