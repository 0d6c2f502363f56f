"""Random variates: inverse transform sampling in one observable, and rejection sampling in several."""

from fitkit.pdfs.sampling.arguments import Events, Seed, create_generator, evaluate_arguments, validate_count

__all__ = ["Events", "Seed", "create_generator", "evaluate_arguments", "validate_count"]
