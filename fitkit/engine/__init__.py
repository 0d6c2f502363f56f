"""Evaluation of graphs: with NumPy, or with a kernel compiled by LLVM when that takes less total time."""

from fitkit.engine.evaluation import evaluate_expression
from fitkit.engine.evaluator import Evaluator
from fitkit.engine.settings import options

__all__ = ["Evaluator", "evaluate_expression", "options"]
