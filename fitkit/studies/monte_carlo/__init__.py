"""Toys and resampling: an estimate is repeated on many samples, to find its bias, spread and coverage."""
