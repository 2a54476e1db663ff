"""Whether the kernel has killed a process of this container for its memory."""

from __future__ import annotations

import contextlib

# A container sees its own control group at the top: version 2, then version 1.
COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


def oom_kills() -> int:
    for path in COUNTERS:
        with contextlib.suppress(OSError), open(path) as counters:
            return sum(int(line.split()[1]) for line in counters if line.startswith("oom_kill "))
    return 0
