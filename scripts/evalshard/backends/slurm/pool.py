"""The entry point of the SLURM backend. It imports the rest of the backend only when that is needed."""

import os
import shlex

from evalshard.backends.base import Backend, Context
from evalshard.backends.pool import Coverage, terms
from evalshard.backends.slurm import image
from evalshard.backends.slurm.settings import SlurmSettings
from evalshard.manifest.rows import Row


class SlurmPool(SlurmSettings, frozen=True, kw_only=True):
    """Runs rows as SLURM jobs. The run folder must be on a disk that the nodes share."""

    def __post_init__(self) -> None:
        for key in ("slurm_extra", "container"):
            try:
                shlex.split(getattr(self, key))
            except ValueError as error:
                raise ValueError(f"`{key}`: {error}") from None
        if self.slurm_extra or self.gres or self.gpu_model or self.runtime:
            from evalshard.backends.slurm import request

            request.check(self)

    def lanes(self, row: Row) -> int:
        if not (self.gres and row.size.gpus):
            return super().lanes(row)
        from evalshard.backends.slurm import request

        return request.gpus(self, row)[1] // row.size.gpu_share

    @property
    def has_image(self) -> bool:
        return bool(self.container)

    @property
    def setup_lines(self) -> tuple[str, ...]:
        return self.setup

    def image_digest(self) -> str:
        return image.ImageWatch(self.image_name).now() or super().image_digest()

    def approval_covers(self) -> Coverage:
        # Each listed partition and cluster is a term of its own, so that a shorter list needs no new approval.
        queues = [f"slurm_partition={name or 'default'}" for name in self.slurm_partition.split(",")]
        queues += [f"clusters={name or 'default'}" for name in self.clusters.split(",") if self.clusters]
        queues += terms(
            slurm_account=self.slurm_account or "default",
            qos=self.qos,
            reservation=self.reservation,
            slurm_extra=self.slurm_extra,
        )
        hardware = terms(constraint=self.constraint, gres=self.gres, gpu_model=self.gpu_model)
        return Coverage(queues, hardware, self.mem_mb)

    def connect(self, context: Context) -> Backend:
        from evalshard.backends.slurm.backend import SlurmBackend

        return SlurmBackend(context, self.with_defaults(os.environ))
