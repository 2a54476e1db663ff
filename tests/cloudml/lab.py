"""Sets up the CloudML stand-in in a folder, with a registry that has its images."""

import json
import shlex
import sys
from pathlib import Path

import yaml

from cloudml.registry import Registry
from cloudml.standin.state import CLUSTER, CPU, FINAL, GPU, QUEUE, VOLUME, State, read
from project import wait_until

POOLS = ("cloudml-cpu", "cloudml-cpu-mujoco", "cloudml-gpu")


class Lab(State):
    def __init__(self, home):
        super().__init__(home)
        self.path, self.bin, self.volume = home, home / "bin", Path(self.on_volume(""))
        for folder in (self.bin, self.volume, home / "tasks"):
            folder.mkdir(parents=True)
        (home / "faults.json").write_text("{}")
        (home / "calls.jsonl").touch()
        paths = [str(Path(__file__).parent), str(Path(yaml.__file__).parents[1])]
        for name in ("cml", "executor"):
            code = f"import sys; sys.path += {paths}; import standin.{name} as it; it.main({self.home!r}, sys.argv[1:])"
            (self.bin / name).write_text(
                f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", "-c", code])} "$@"\n'
            )
            (self.bin / name).chmod(0o755)
        self.registry = Registry()
        self.digest = self.registry.push("team/eval", "v1")
        self.image = f"{self.registry.host}/team/eval:v1"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.down()

    def down(self):
        self.inject(hold_replies=False)
        for task in self.tasks():
            if task["state"] not in FINAL:
                self.order(task["id"], "vanish")
        wait_until(lambda: all(task["state"] in FINAL for task in self.tasks()), "the stand-in's tasks to end")
        self.registry.__exit__()

    def environ(self, *, mounted=True):
        """What the shipped profile reads."""
        values = {
            "CPU_IMAGE": self.image,
            "GPU_IMAGE": f"{self.image}@{self.digest}",
            "CPU_QUEUE": QUEUE,
            "GPU_QUEUE": QUEUE,
            "CPU_RESOURCE": CPU,
            "GPU_RESOURCE": GPU,
            "VOLUME": VOLUME,
            "CLUSTER": CLUSTER,
            "MOUNTED_AT": str(self.volume) if mounted else "",
            "CONSOLE_URL": "" if mounted else "https://console.invalid/volume",
        }
        return {f"EVALSHARD_CLOUDML_{name}": value for name, value in values.items()}

    def quick(self, **guesses):
        """Settings that suit a stand-in, which answers at once and shares this machine's /tmp."""
        return {
            "poll_s": [0.1, 0.5],
            "scratch": str(self.path / "scratch"),
            "client": {"guesses": {"visible_within_s": 0, "listed_within_s": 0, **guesses}},
        }

    def pool(self, *, mounted=True, guesses=None, **more):
        """A whole CPU pool, which finds the stand-in without PATH."""
        route = {"mounted_at": str(self.volume)} if mounted else {"console_url": "https://console.invalid/volume"}
        settings = self.quick(**guesses or {})
        settings["client"] |= {"cml": [str(self.bin / "cml")], "executor": [str(self.bin / "executor")]}
        where = {"image": self.image, "queue_id": QUEUE, "resource_name": CPU}
        storage = {"volume": VOLUME, "cluster": CLUSTER, **route}
        return {"backend": "cloudml", "provides": ["*"], **where, "storage": storage, **settings, **more}

    def serve(self, project, *, mounted=True):
        """Point a project's shipped cloudml profile at the stand-in."""
        project.env |= self.environ(mounted=mounted) | {"PATH": f"{self.bin}:{project.env['PATH']}"}
        project.write("profiles/cloudml/site.local.yaml", {"pools": {name: self.quick() for name in POOLS}})

    def serve_alone(self, project, **settings):
        """Give a project one pool, named cloud, in place of the shipped ones."""
        (project.path / "profiles/cloudml/site.local.yaml").unlink(missing_ok=True)
        return project.site(cloud=self.pool(**settings))

    def wait(self, task_id, *states):
        """Until the task is in one of these states, or else has ended."""
        wait_until(lambda: self.task(task_id)["state"] in (states or FINAL), f"{task_id} to be {states or 'over'}")

    def spec(self, task_id):
        return read(f"{self.folder(task_id)}/spec.json")

    def calls(self, *verbs):
        lines = (self.path / "calls.jsonl").read_text().split("\n")[:-1]
        return [call for call in map(json.loads, lines) if not verbs or call["verb"] in verbs]
