"""The plot function for each type of object."""

from collections.abc import Callable
from typing import Any

from fitkit.costs import CostFunction
from fitkit.costs.unbinned import is_binned
from fitkit.data import Dataset, Points
from fitkit.data.columns import has_named_columns
from fitkit.engine.tracing import is_python_function
from fitkit.errors import InputError
from fitkit.estimates import Covariance, Estimate
from fitkit.estimates.averages.results import AverageResult
from fitkit.fitting import Fit, FitResult
from fitkit.fitting.scans import Contour, Profile
from fitkit.formats import Workspace
from fitkit.graph import Expression
from fitkit.graph.complex import ComplexExpression
from fitkit.kalman import KalmanRun, States
from fitkit.pdfs import PDF
from fitkit.plotting import (
    data,
    estimates,
    fits,
    kalman,
    limits,
    nuisance_parameters,
    posteriors,
    scans,
    toys,
    tracks,
)
from fitkit.studies import (
    Consistency,
    Impacts,
    Marginal,
    NuisancePulls,
    Posterior,
    Significance,
    Study,
    UpperLimit,
)
from fitkit.tracking import KalmanTrack, Tracks

#: A subclass must precede its base class.
_PLOT_FUNCTIONS: dict[type, Callable[..., Any]] = {
    FitResult: fits.plot_result,
    Fit: fits.plot_fit,
    CostFunction: fits.plot_cost,
    Workspace: fits.plot_workspace,
    PDF: fits.plot_model,
    Expression: fits.plot_model,
    ComplexExpression: fits.plot_model,
    Dataset: data.plot_events,
    Points: data.plot_points,
    Profile: scans.plot_profile,
    Contour: scans.plot_contour,
    Study: toys.plot_study,
    Consistency: toys.plot_consistency,
    Significance: toys.plot_significance,
    UpperLimit: limits.plot_limit,
    Posterior: posteriors.plot_posterior,
    Marginal: posteriors.plot_marginal,
    Impacts: nuisance_parameters.plot_impacts,
    NuisancePulls: nuisance_parameters.plot_pulls,
    KalmanRun: kalman.plot_run,
    States: kalman.plot_states,
    KalmanTrack: tracks.plot_tracks,
    Tracks: tracks.plot_tracks,
    AverageResult: estimates.plot_average,
    Estimate: estimates.plot_correlations,
    Covariance: estimates.plot_correlations,
}


def get_plot_function(source: Any) -> Callable[..., Any]:
    for kind, function in _PLOT_FUNCTIONS.items():
        if isinstance(source, kind):
            return function
    if isinstance(source, dict) and source and all(isinstance(item, UpperLimit) for item in source.values()):
        return limits.plot_limits
    if is_python_function(source):
        return fits.plot_model
    if is_binned(source):
        return data.plot_histogram
    if has_named_columns(source):
        return data.plot_events
    raise InputError(
        f"plot cannot draw the {type(source).__name__} {source!r:.60}. It takes a result, a model, data, "
        "a scan, an estimate, a study, a Kalman run or a track. Wrap an array in a Dataset or Points."
    )
