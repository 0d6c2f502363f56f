"""Bayesian posteriors, by direct integration or through a sampler."""
