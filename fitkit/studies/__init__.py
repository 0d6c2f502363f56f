"""Toys, resampling, limits and other studies of a fit."""

lazy from fitkit.studies.bayesian.log_probability import LogProbability
lazy from fitkit.studies.bayesian.posterior import Marginal, Posterior, posterior
lazy from fitkit.studies.expected_errors import FisherInformation, asimov, fisher_information
lazy from fitkit.studies.hypothesis_tests.discovery import significance
lazy from fitkit.studies.hypothesis_tests.goodness_of_fit import goodness_of_fit
lazy from fitkit.studies.hypothesis_tests.likelihood_ratio import likelihood_ratio_test
lazy from fitkit.studies.hypothesis_tests.limit_result import CLs, UpperLimit
lazy from fitkit.studies.hypothesis_tests.p_values import Significance
lazy from fitkit.studies.hypothesis_tests.unified_intervals import compute_interval
lazy from fitkit.studies.hypothesis_tests.upper_limits import compute_cls, upper_limit
lazy from fitkit.studies.many_fits.interface import fit_many
lazy from fitkit.studies.many_fits.results import FitResults
lazy from fitkit.studies.monte_carlo.consistency import Consistency, consistency
lazy from fitkit.studies.monte_carlo.resampling import bootstrap, split_sample
lazy from fitkit.studies.monte_carlo.summaries import Study
lazy from fitkit.studies.monte_carlo.toys import ToyStudy, toys
lazy from fitkit.studies.nuisance_parameters import NuisancePulls, compute_nuisance_pulls
lazy from fitkit.studies.splot import SWeights, sweights
lazy from fitkit.studies.systematics import Breakdown, Impact, Impacts, error_breakdown, impacts
lazy from fitkit.studies.yield_tables import YieldTable, compute_yield_table

__all__ = [
    "Breakdown",
    "CLs",
    "Consistency",
    "FisherInformation",
    "FitResults",
    "Impact",
    "Impacts",
    "LogProbability",
    "Marginal",
    "NuisancePulls",
    "Posterior",
    "SWeights",
    "Significance",
    "Study",
    "ToyStudy",
    "UpperLimit",
    "YieldTable",
    "asimov",
    "bootstrap",
    "compute_cls",
    "compute_interval",
    "compute_nuisance_pulls",
    "compute_yield_table",
    "consistency",
    "error_breakdown",
    "fisher_information",
    "fit_many",
    "goodness_of_fit",
    "impacts",
    "likelihood_ratio_test",
    "posterior",
    "significance",
    "split_sample",
    "sweights",
    "toys",
    "upper_limit",
]
