"""What a seed draws for one torture test."""

import random
import sys
from dataclasses import dataclass

from tests.torture.load import Table

# These end a process or a connection. The numbers are weights.
INTERRUPTIONS = {
    "kill walbeam": 3,
    "stop walbeam": 1,
    "end a writer": 6,
    "end the sender": 4,
    "end any backend": 4,
    "crash the publisher": 2,
    "crash the target": 2,
    "restart the publisher": 1,
    "restart the target": 1,
}
_MEMBERSHIP = {"publish a table": 2, "resync a table": 2}
_LARGE = {"build a backlog": 1, "interrupt a copy": 2}
# Small ranges and a log that is written every second, so that a fault can hit each stage of either.
_SMALL_RANGES = "import walbeam.io.copy.ranges as ranges; ranges.RANGE_PAGES = 8"
_BUSY_LOG = "import walbeam.pipelines.run.change_log as exporter; exporter.LONGEST_WAIT_S = 0"


@dataclass(frozen=True)
class Scenario:
    runner: str
    binary: bool
    two_phase: bool
    change_log: bool
    first_tables: tuple[Table, ...]  # published from the start
    late_tables: tuple[Table, ...]
    large_table: Table | None  # its copy has many ranges
    backlog_table: Table | None  # changes only while a backlog is built
    follow_ddl: bool = False  # then further tables come, change and go

    @classmethod
    def draw(cls, seed, publisher_major, runner=None, large=True):
        """Without `large` there is no large table and no backlog, each of which takes several seconds."""
        rng = random.Random(seed)
        binary, two_phase = rng.random() < 0.6, rng.random() < 0.4 and publisher_major >= 15
        tables = [Table.draw(rng, f"t{number}", two_phase) for number in range(rng.randint(4, 7))]
        late = rng.randint(1, 3)
        change_log, drawn_runner = rng.random() < 0.4, rng.choices(["direct", "spark"], [4, 1])[0]
        large_table = Table.draw(rng, "large", two_phase) if large else None
        backlog_table = Table("backlog", "primary key", "float8", False, False, False) if large else None
        first_tables, late_tables = tuple(tables[:-late]), tuple(tables[-late:])
        return cls(
            runner or drawn_runner,
            binary,
            two_phase,
            change_log,
            first_tables,
            late_tables,
            large_table,
            backlog_table,
            follow_ddl=large and rng.random() < 0.4,
        )

    @property
    def loaded_tables(self):
        return [*self.first_tables, *self.late_tables, *filter(None, [self.large_table])]

    @property
    def tables(self):
        return [*self.loaded_tables, *filter(None, [self.backlog_table])]

    @property
    def faults(self):
        return INTERRUPTIONS | _MEMBERSHIP | (_LARGE if self.large_table else {})

    @property
    def program(self):
        lines = [_SMALL_RANGES, *[_BUSY_LOG] * self.change_log, "import walbeam.cli; walbeam.cli.main()"]
        return sys.executable, "-c", "\n".join(lines)
