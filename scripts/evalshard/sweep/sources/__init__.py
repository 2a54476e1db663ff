"""One source for each backend: it lists a cluster's jobs, and words the commands that a sweep recommends."""

from importlib import import_module
from typing import Any

from evalshard.sweep.settings import Cluster
from evalshard.sweep.sources.base import Source


def source_of(cluster: Cluster) -> Source[Any]:
    """Imported on demand, since the Kubernetes client is slow to load."""
    source: Source[Any] = import_module(f"{__name__}.{cluster.backend}").SOURCE(cluster)
    return source
