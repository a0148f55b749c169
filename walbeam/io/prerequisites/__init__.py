"""What a subscription needs of both servers. `check` lists every problem, and a run refuses the fatal ones."""

from walbeam.io.prerequisites.definitions import definition_problems
from walbeam.io.prerequisites.identities import missing_publication_problems
from walbeam.io.prerequisites.problem import Problem, require
from walbeam.io.prerequisites.room import publisher_room_problems, target_room_problems
from walbeam.io.prerequisites.servers import publisher_problems, server_problems, target_problems
from walbeam.io.prerequisites.tables import table_problems

__all__ = [
    "Problem",
    "definition_problems",
    "missing_publication_problems",
    "publisher_problems",
    "publisher_room_problems",
    "require",
    "server_problems",
    "table_problems",
    "target_problems",
    "target_room_problems",
]
