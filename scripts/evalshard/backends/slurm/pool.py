"""A pool on a SLURM cluster. Settings that snakemake-executor-plugin-slurm has as resources keep their names."""

import re
import shlex
from typing import Annotated, ClassVar

from evalshard.backends.base import Backend, Context
from evalshard.backends.pool import Claim, Pool
from evalshard.documents import about
from evalshard.manifest.model import Row

_IMAGE = re.compile(r"--container-image=(.+)|([^-].*\.(?:sif|simg|sqsh)|(?:docker|oras|library)://.+)")
_NAMES = r"^[\w.,+-]*$"


class SlurmPool(Pool, frozen=True, kw_only=True):
    """Runs rows as SLURM jobs. The run root must be on a disk that the nodes share."""

    slurm_partition: Annotated[
        str, about("Unset is the default partition, or the best fit for rows that it cannot hold.", pattern=_NAMES)
    ] = ""
    slurm_account: Annotated[str, about("Unset is the user's default account.")] = ""
    qos: Annotated[str, about("sbatch's --qos.")] = ""
    constraint: Annotated[str, about("sbatch's --constraint.")] = ""
    reservation: Annotated[str, about("sbatch's --reservation.")] = ""
    clusters: Annotated[str, about("sbatch's --clusters.", pattern=_NAMES)] = ""
    gres: Annotated[str, about("A generic resource for every job, such as `lscratch:50` or `gpu:a100:1`.")] = ""
    gpu_model: Annotated[str, about("The type of GPU for rows that ask for any.")] = ""
    mem_mb: Annotated[int, about("Memory for rows that name none; 0 is the partition's default.", ge=0)] = 0
    runtime: Annotated[str, about("Wall time for rows without a timeout: minutes, or as in `2h`.")] = ""
    slurm_extra: Annotated[str, about("Further options for sbatch.")] = ""
    setup: Annotated[tuple[str, ...], about("Lines of bash that run first, such as `module load cuda`.")] = ()
    container: Annotated[
        str, about("A command to put before the worker, such as `apptainer exec env.sif`, or Pyxis flags for srun.")
    ] = ""
    python: Annotated[
        str, about("Python 3.8 or later for the worker. Unset is the driver's, or python3 in a container.")
    ] = ""
    latency_wait: Annotated[float, about("Seconds that a job's files may take to show up.", ge=0)] = 60
    command_timeout_s: Annotated[float, about("How long one of SLURM's commands may take.", gt=0)] = 60

    # Queueing is SLURM's job, so more tasks may be sent than packing counts on running at once.
    MOST_SENT: ClassVar[int] = 500

    def __post_init__(self) -> None:
        for key in ("slurm_extra", "container"):
            try:
                shlex.split(getattr(self, key))
            except ValueError as error:
                raise ValueError(f"`{key}`: {error}") from None
        if self.slurm_extra or self.gres or self.gpu_model or self.runtime:
            from evalshard.backends.slurm import request

            request.check(self)

    @property
    def image_name(self) -> str:
        words = shlex.split(re.sub(r"--container-image\s+", "--container-image=", self.container))
        return next((match[1] or match[2] for word in reversed(words) if (match := _IMAGE.fullmatch(word))), "")

    def claims(self, name: str, row: Row) -> list[Claim]:
        return [Claim(f"pool:{name}", 1, self.max_active or self.MOST_SENT)]

    def connect(self, context: Context) -> Backend:
        from evalshard.backends.slurm.backend import SlurmBackend

        return SlurmBackend(context, self)
