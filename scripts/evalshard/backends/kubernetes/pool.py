"""The entry point of the Kubernetes backend. It imports the rest of the backend only when that is needed."""

from typing import ClassVar

from evalshard.backends.base import Backend, Context
from evalshard.backends.kubernetes.settings import KubernetesSettings
from evalshard.backends.pool import Coverage, terms


class KubernetesPool(KubernetesSettings, frozen=True, kw_only=True):
    """Runs rows as Kubernetes Jobs."""

    SHARES_DISK: ClassVar[bool] = False

    def image_digest(self) -> str:
        from evalshard.backends.kubernetes.preflight import digest_to_pin

        return super().image_digest() or digest_to_pin(self)

    def approval_covers(self) -> Coverage:
        queues = terms(
            context=self.context or "default",
            namespace=self.namespace or "default",
            priority_class_name=self.priority_class_name,
            kueue=self.labels.get("kueue.x-k8s.io/queue-name"),
        )
        selector = " and ".join(f"{label}={value}" for label, value in sorted(self.node_selector.items()))
        hardware = terms(machine_type=self.machine_type, node_selector=selector, mig_profile=self.mig_profile)
        return Coverage(queues, hardware, self.mem_mb)

    def connect(self, context: Context) -> Backend:
        from evalshard.backends.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(context, self)
