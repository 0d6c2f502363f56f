"""`autoMCStats`: the parameters for the statistical errors of a channel's templates."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit import pdfs
from fitkit.formats.combine.process import Process
from fitkit.formats.declarations import Declarations

_PULL_LIMIT = 7


def _count_effective_entries(content: float, error: float) -> float:
    return float(np.floor(0.5 + min(abs(content / error), 1e100) ** 2))


def add_bin_error_modifiers(
    declarations: Declarations,
    channel: str,
    processes: Sequence[Process],
    threshold: float,
    includes_signal: bool,
) -> None:
    """Add one parameter to each bin with over `threshold` effective entries, and else one for each process.

    That of a process is a Poisson mean if it has 1 to `threshold` effective entries, and otherwise a pull.
    """
    if not processes:
        return
    yields, errors = np.array([p.yields for p in processes]), np.array([p.errors for p in processes])
    weights = np.array(
        [
            math.prod(f.value for f in p.factors) * (includes_signal or not p.column.is_signal)
            for p in processes
        ]
    )
    totals, total_errors = weights @ yields, np.sqrt(weights**2 @ errors**2)
    pulls: Any = np.zeros(yields.shape, dtype=object)
    factors: Any = np.ones(yields.shape, dtype=object)
    for index in np.flatnonzero(total_errors > 0).tolist():
        name = f"prop_bin{channel}_bin{index}"
        if _count_effective_entries(totals[index], total_errors[index]) > threshold:
            pull = declarations.declare_pull(name, _PULL_LIMIT)
            for row in pulls:
                row[index] = pull
            continue
        for row, process in enumerate(processes):
            content, error = float(yields[row, index]), float(errors[row, index])
            if error <= 0 or content < 0:
                continue
            own_name, count = f"{name}_{process.column.process}", _count_effective_entries(content, error)
            if content >= 0.999 * error and count <= threshold:
                mean = declarations.declare_parameter(own_name, count, (0.0, None))
                declarations.add_poisson_constraint(mean, count)
                factors[row, index] = mean / count
            else:
                pulls[row, index] = declarations.declare_pull(own_name, _PULL_LIMIT)
    for process, own_pulls, own_factors in zip(processes, pulls.tolist(), factors.tolist(), strict=True):
        if not all(isinstance(pull, int) for pull in own_pulls):
            process.modifiers.append(pdfs.AutoMCStats(own_pulls, process.errors))
        if not all(isinstance(factor, int) for factor in own_factors):
            process.modifiers.append(pdfs.ShapeFactor(own_factors))
