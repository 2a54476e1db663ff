"""Spares each start of Snakemake the import of pandas.

Snakemake imports all installed plugins, a folder's in the order of their names, so this one comes before the SLURM
plugin. That imports pandas for its efficiency report, which few runs ask for. So a stand-in takes the place of the
report's module, and imports the real one once it is used.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_REPORT = "snakemake_executor_plugin_slurm.efficiency_report"


class _DeferredReport(ModuleType):
    def create_efficiency_report(self, *arguments: Any, **options: Any) -> Any:
        """The SLURM plugin takes this function as it is imported, so that must not count as a use."""
        return self._real().create_efficiency_report(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._real(), name)

    def _real(self) -> ModuleType:
        if sys.modules.get(_REPORT) is self:
            del sys.modules[_REPORT]
        return import_module(_REPORT)


def defer_pandas() -> None:
    sys.modules.setdefault(_REPORT, _DeferredReport(_REPORT))
