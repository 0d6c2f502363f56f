"""Interleaved storage of look-up tables, so that the entries of one row share a few cache lines."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fitkit.engine.backends.stages import TableField
from fitkit.engine.schedule import Loop, Schedule
from fitkit.graph.expression import Expression

#: With fewer tables along an axis, the strided stores cost more than the look-ups gain.
_MIN_TABLE_COUNT = 4


def interleave_tables(schedule: Schedule) -> dict[Expression, TableField]:
    """Assign the temporaries that only "take" reads to one array of records per axis."""
    contiguous = {*_iterate_loads(schedule.steps), *(n.args[0] for n in schedule.nodes if n.op == "locate")}
    groups = defaultdict(list)
    for table in schedule.temporaries:
        if table not in contiguous:
            groups[table.axes].append(table)
    return {
        table: TableField(tables[0], offset, len(tables))
        for tables in groups.values()
        if len(tables) >= _MIN_TABLE_COUNT
        for offset, table in enumerate(tables)
    }


def _iterate_loads(steps: Sequence[Expression | Loop]) -> Iterator[Expression]:
    for step in steps:
        if isinstance(step, Loop):
            yield from step.loads
            yield from _iterate_loads(step.steps)
