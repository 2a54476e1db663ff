"""Chooses the GPUs of each job, on a pool that hands them out itself."""

from collections.abc import Callable, Mapping
from fractions import Fraction

from evalshard.lifecycle.admission import Admission, Ticket
from evalshard.lifecycle.submitter import Submitter
from evalshard.manifest.forms import Resources


class GpuPicker:
    def __init__(self, pool_name: str, submitter: Submitter, admission: Admission, tell: Callable[[str], None]) -> None:
        self._pool_name, self._pool, self._backend = pool_name, submitter.pool, submitter.backend
        self._admission, self._tell = admission, tell
        self._said_busy = False

    def assign(self, ticket: Ticket, size: Resources) -> bool:
        """Reserve the job's GPUs, if the pool hands any out. Returns False while none has room for it."""
        if not size.gpus or not (devices := self._pool.devices()):
            return True
        share = Fraction(1, size.rows_per_gpu)

        def choose(used: Mapping[str, Fraction]) -> tuple[str, ...]:
            full = [device for device in used if used[device] + share > 1]
            # Fill the fullest first, which keeps whole GPUs free for the rows that need them.
            found = self._backend.reserve_gpus(sorted(devices, key=lambda each: -used.get(each, 0)), full, size.gpus)
            if not found and len(set(devices) - set(used)) >= size.gpus and not self._said_busy:
                self._said_busy = True
                self._tell(f"pool {self._pool_name}: waiting for GPUs that another run of yours is using")
            return found

        self._admission.assign(ticket, share, choose)
        return bool(ticket.devices)
