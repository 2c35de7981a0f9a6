"""Measuring one stepstore command in a process of its own. Its imports are left out of the time."""

import json
import sys

from common import in_new_process, peak_megabytes, timed


def measure_command(*arguments):
    """Return the command's seconds and its peak memory in MB."""
    return in_new_process(sys.executable, __file__, *arguments)


if __name__ == "__main__":
    import stepstore as ss
    from stepstore.cli import main

    for name in ("cwa", "export", "length_error", "probe", "save", "write_report"):
        getattr(ss, name)
    print(json.dumps([timed(main, sys.argv[1:])[1], peak_megabytes()]))
