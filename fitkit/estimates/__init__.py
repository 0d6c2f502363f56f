"""Values with covariances, error propagation and averages."""

lazy from fitkit.estimates.averages.combination import combine
lazy from fitkit.estimates.averages.results import Average, Combination
lazy from fitkit.estimates.averages.weighted_mean import average
lazy from fitkit.estimates.covariance import Covariance
lazy from fitkit.estimates.estimate import Estimate
lazy from fitkit.estimates.propagation_results import Measurement
lazy from fitkit.estimates.sources import Source

__all__ = ["Average", "Combination", "Covariance", "Estimate", "Measurement", "Source", "average", "combine"]
