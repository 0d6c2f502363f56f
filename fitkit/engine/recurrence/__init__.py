"""Evaluation of a graph step by step: along one long series, or across many series in SIMD lanes."""

from fitkit.engine.recurrence.batch import Batch, Stage
from fitkit.engine.recurrence.definition import Recurrence
from fitkit.engine.recurrence_schedule import Carried, Search

__all__ = ["Batch", "Carried", "Recurrence", "Search", "Stage"]
