import os
import signal

from backend_suite import BackendSuite


class TestLocal(BackendSuite):
    def kill_worker(self, project, receipt):
        os.kill(int(receipt["task_id"].rpartition(":")[2]), signal.SIGKILL)
