"""A linear state-space model as one dense least-squares problem: the reference for the smoother."""

import numpy as np


def compute_square_root(covariance):
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(np.where(values > 1e-13 * values.max(), values, 0))


def solve_dense(transition, measurement, process_noise, measurement_noise, measured, prior=None):
    """Return the smoothed values and covariances, the chi-square and ln L, given one matrix per step."""
    steps, size = len(measured), transition.shape[-1]
    # The unknowns are the initial state and each step's noise, in units of their standard deviations.
    offset, jacobians = np.zeros((steps, size)), np.zeros((steps, size, steps * size))
    offset[0], jacobians[0, :, :size] = (
        (0, np.eye(size)) if prior is None else (prior[0], compute_square_root(prior[1]))
    )
    for k in range(1, steps):
        offset[k], jacobians[k] = transition[k] @ offset[k - 1], transition[k] @ jacobians[k - 1]
        jacobians[k, :, k * size : (k + 1) * size] = compute_square_root(process_noise[k])
    rows = [np.eye(steps * size)[size if prior is None else 0 :]]
    targets, constant = [np.zeros(len(rows[0]))], 0.0
    for k in range(steps):
        is_present = ~np.isnan(measured[k])
        lower = np.linalg.cholesky(measurement_noise[k][np.ix_(is_present, is_present)])
        rows.append(np.linalg.solve(lower, measurement[k][is_present] @ jacobians[k]))
        targets.append(np.linalg.solve(lower, (measured[k] - measurement[k] @ offset[k])[is_present]))
        constant += 2 * np.log(np.diag(lower)).sum() + is_present.sum() * np.log(2 * np.pi)
    design, target = np.vstack(rows), np.concatenate(targets)
    q, r = np.linalg.qr(design)
    solution, factor = np.linalg.solve(r, q.T @ target), jacobians @ np.linalg.inv(r)
    chi2 = np.sum((design @ solution - target) ** 2)
    cost = chi2 + constant + 2 * np.log(np.abs(np.diag(r))).sum()
    return offset + jacobians @ solution, factor @ factor.swapaxes(1, 2), chi2, -0.5 * cost
