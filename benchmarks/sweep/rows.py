"""Every row by name. Each is a function from a multiple of the base input to a `Case`."""

from .algorithms import ALGORITHMS
from .commands import COMMANDS
from .oracles import ORACLES
from .readers import READERS

_GROUPS = {"command": COMMANDS, "algorithm": ALGORITHMS, "oracle": ORACLES, "reader": READERS}
ROWS = {f"{group} {name}": row for group, rows in _GROUPS.items() for name, row in rows.items()}
