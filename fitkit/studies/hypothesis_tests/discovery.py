"""The significance of a signal."""

import math
from typing import Any

import numpy as np

from fitkit.estimates.covariance import set_read_only
from fitkit.fitting import FitResult
from fitkit.graph import Parameter
from fitkit.pdfs.sampling import Seed
from fitkit.studies.arguments import validate_method
from fitkit.studies.hypothesis_tests.exact_counting import detect_counting_experiment
from fitkit.studies.hypothesis_tests.low_counts import bound_yields_at_zero, has_low_counts
from fitkit.studies.hypothesis_tests.p_values import Significance, compute_delta_cost
from fitkit.studies.hypothesis_tests.pooled_toys import PooledToys, ToyOptions, can_pool_toys
from fitkit.studies.hypothesis_tests.signal_strength import Signal, build_signal
from fitkit.studies.hypothesis_tests.tail_probabilities import compute_student_logcdf


def significance(
    result: FitResult,
    name: str | Parameter,
    *,
    null: float = 0.0,
    method: str = "auto",
    toys: int | None = None,
    seed: Seed = 0,
    executor: Any = None,
    progress: bool | None = None,
) -> Significance:
    """Test whether a parameter exceeds `null`, with q0 = -2 ln[L(null) / L(best fit)] profiled.

    Asymptotically z = √q0. The fitted strength is bounded below by `null`, so a deficit gives z = 0.

    Parameters
    ----------
    result : FitResult
        An unweighted fit.
    name : str or Parameter
        The signal strength.
    null : float, default 0
        The strength without a signal.
    method : {"auto", "asymptotic", "exact", "toys"}
        "auto" is "asymptotic" unless fewer than about ten events lie under the signal. It is then "exact"
        for pure counting and "toys" otherwise. A free peak position requires "toys", which searches each toy
        between the parameter limits and gives the global significance.
    toys : int, optional
        The total number of toys. The default is 2,000 if they can be pooled.
    seed : int or numpy.random.Generator, default 0
        The random seed of the toys.
    executor, progress : optional
        As in `toys`.

    Returns
    -------
    Significance
        q0, the p-value and z.

    Raises
    ------
    FitError
        If the data are weighted, the strength is blind, or `method` does not apply to the model.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = (fk.Parameter("signal", 10) + 100) * fk.Uniform(fk.Observable("x", 0, 1))
    >>> fk.significance(fk.fit(model, fk.Histogram([300], [0, 1])), "signal")
    z = 16.10, p = 1.3e-58 (asymptotic)
    """
    method, signal = validate_method(method), build_signal(result, name, null, "significance")
    if method != "toys":
        signal.reject_unidentified_signal(
            ', for the local significance; or pass method="toys" for the global one'
        )
    q0 = compute_delta_cost(signal.null_fit.cost, signal.best_fit.cost)
    if method == "asymptotic" or (method == "auto" and not has_low_counts(signal)):
        q0 *= signal.get_statistic_scale(signal.null)
        return Significance(q0, compute_student_logcdf(-math.sqrt(q0), signal.residual_ndf), "asymptotic")
    if counting := detect_counting_experiment(signal, method):
        return Significance(q0, counting.compute_log_p(), "exact")
    return _compute_toy_significance(bound_yields_at_zero(signal), ToyOptions(toys, seed, executor, progress))


def _compute_toy_significance(signal: Signal, options: ToyOptions) -> Significance:
    """Estimate the p-value. Pooled toys generated at the fitted strength sample the far tail of q0."""
    q0, is_pooled = compute_delta_cost(signal.null_fit.cost, signal.best_fit.cost), can_pool_toys(signal)
    truths = [signal.null_fit.x, signal.best_fit.x] if is_pooled else [signal.null_fit.x]
    toys = PooledToys(signal, np.array(truths), [0], options)
    log_p, relative_error = toys.compute_log_p(q0)
    if not is_pooled or math.isinf(log_p):
        return Significance.estimate_toy_significance(q0, toys.statistics[toys.origins == 0, 0])
    return Significance(
        q0,
        min(log_p, 0.0),
        "toys",
        p_error=relative_error * math.exp(log_p),
        toy_statistics=set_read_only(toys.statistics[:, 0]),
        toy_weights=set_read_only(np.exp(toys.log_weights[:, 0])),
    )
