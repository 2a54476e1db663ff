"""A project whose rows police themselves, and the promises that its finished run is held to.

Rows take file locks, which the kernel keeps true through any kill: one for the row, and one slot of each limit that
applies to it. A service holds its job's slot, and a row that cannot reach it still exits 0.
"""

import contextlib
import json
from collections import Counter, defaultdict

import psutil

SECRET = "campaign-0123456789-secret"
SLOTS, PROVIDER_SLOTS = 3, 1
_POLICE = """
import fcntl, os, socket, sys, time
trace, row, held = sys.argv[1], os.environ.get("EVALSHARD_ROW_ID", "service"), []
def note(event):
    with open(trace + "/log", "a") as log:
        log.write(" ".join([event, row, os.environ["EVALSHARD_ATTEMPT"]]) + "\\n")
def take(name, slots):
    for slot in range(slots):
        held.append(open("%s/%s.%d" % (trace, name, slot), "w"))
        try:
            return fcntl.flock(held[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            pass
    note("breach-of-" + name)
"""
SERVER = f"""{_POLICE}
take("pool", {SLOTS})
print(os.environ["CAMPAIGN_KEY"])
server = socket.create_server(("127.0.0.1", int(sys.argv[2])))
while True:
    server.accept()[0].close()
"""
ROW = f"""{_POLICE}
note("start")
take(row, 1)
for limit in sys.argv[3:]:
    take(limit.split("=")[0], int(limit.split("=")[1]))
print(os.environ["CAMPAIGN_KEY"])
time.sleep(float(sys.argv[2]))
if "MODEL_PORT" in os.environ and socket.socket().connect_ex(("127.0.0.1", int(os.environ["MODEL_PORT"]))):
    row = "a wrong answer"
open(os.environ["EVALSHARD_ROW_DIR"] + "/out", "w").write(row)
if "SUCCESS" in os.environ:
    open(os.environ["EVALSHARD_ROW_DIR"] + "/scores.json", "w").write('{{"success": %s}}' % os.environ["SUCCESS"])
"""


def policed_row(project, row_id, seconds, *limits, **more):
    limits += () if "uses" in more else (f"pool={SLOTS}",)
    command = ["python3", "-I", "-S", "-c", ROW, project.trace_in_job, str(seconds), *limits]
    return {"id": row_id, "command": command, "inputs": {"ignore": [project.trace_in_job]}, **more}


def copies_of(count):
    return {"n": {"range": [0, max(1, count)]}}


def write_manifest(project, copies, seconds, *more_rows, **more):
    """A producer with consumers, and provider, plain and served rows. `copies` is the number of plain ones."""
    project.env["CAMPAIGN_KEY"] = SECRET
    project.write("config/config.yaml", {"manifest": "evals.yaml", "secrets": ["CAMPAIGN_KEY"]})
    model = {
        "command": ["python3", "-S", "-c", SERVER, project.trace_in_job, "{port}"],
        "health_url": "tcp://127.0.0.1:{port}",
        "env": {"MODEL_PORT": "{port}"},
        "max_rows": 2,
    }
    several, provider_limit = copies_of(copies // 8), f"provider={PROVIDER_SLOTS}"
    project.manifest(
        policed_row(project, "fit", seconds),
        policed_row(project, "use{n}", seconds, matrix=several, depends_on=["fit"]),
        policed_row(project, "ask{n}", seconds, provider_limit, matrix=several, provider="acme"),
        policed_row(project, "plain{n}", seconds, matrix=copies_of(copies)),
        policed_row(project, "served{n}", seconds, matrix=copies_of(copies // 3), uses=["model"]),
        *more_rows,
        services={"model": model},
        providers={"acme": {"targets": ["local", "slurm", "kubernetes"], "max_active": PROVIDER_SLOTS}},
        **more,
    )


def row_ids(copies):
    """The IDs of the rows that `write_manifest` always writes."""
    counts = {"use": copies // 8, "ask": copies // 8, "plain": copies, "served": copies // 3}
    return {"fit", *(f"{name}{n}" for name, count in counts.items() for n in range(max(1, count)))}


def verify(project, expected, workers_killed, services_killed=False, redone=()):
    """Hold a finished run, which must have exactly the `expected` rows, to every promise."""
    events = project.events()
    assert [event for event in events if event[0] != "start"] == []
    collection = project.collection()
    assert (sorted(collection["accepted"]), collection["problems"]) == (sorted(expected), []), "a row was lost"
    assert not (collection["out_of_date"] or collection["unverified"])
    finished_in, discarded = defaultdict(set), Counter()
    for journal in project.root.glob("ops/attempts/*/journal.jsonl"):
        for result in map(json.loads, journal.read_text().splitlines()):
            if result.get("event") == "discarded":
                discarded[result["row_id"]] += 1
            if result.get("outcome") == "passed":
                finished_in[result["row_id"]].add(result["attempt"])
    for row_id in expected:
        result, attempts = project.result(row_id), [int(event[2]) for event in events if event[1] == row_id]
        assert len(finished_in[row_id]) <= 1 + (row_id in redone), f"{row_id} finished twice"
        assert len(attempts) - len(set(attempts)) <= discarded[row_id], f"{row_id} started twice in one attempt"
        # A service that is killed while it loads, or again and again, blocks its rows.
        if services_killed and result["outcome"] == "blocked" and "service model" in result["detail"]:
            continue
        if result["outcome"] == "skipped":
            continue
        if result["outcome"] == "passed" or (finished_in[row_id] and row_id not in redone):
            last = (result["outcome"], max(attempts))
            assert last == ("passed", max(finished_in[row_id])), f"{row_id} had finished, and ran again"
            assert (project.root / "rows" / row_id / "out").read_text() == row_id
        elif result["blocker_category"] != "dependency_blocked":
            assert result["failure_class"] == "infrastructure", f"{row_id}: {result['detail']}"
            assert result["attempt"] > 1, f"{row_id} was given up without a retry"
        if not workers_killed:
            assert result["outcome"] == "passed", result
            allowed = 1 + (row_id in redone) + discarded[row_id]
            assert len(set(attempts)) <= allowed, f"{row_id} was started again for no reason"
    assert workers_killed or services_killed or not discarded
    assert not servers(project), "a server outlived its job"
    assert not project.files_holding(SECRET)
    exit_code = {"passed": 0, "failed": 1, "incomplete": 2}[collection["verdict"]]
    assert project.cli("check", project.root).returncode == exit_code


class Ledger:
    def __init__(self, project):
        self.path, self.seen = project.root / "ops/task-receipts.jsonl", b""

    def must_have_only_grown(self):
        now = self.path.read_bytes() if self.path.exists() else b""
        assert now.startswith(self.seen)
        self.seen = now


def workers(project):
    """This run's supervisors and lanes, on any backend whose nodes are this machine."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            argv = process.cmdline()
            if "-I" in argv and argv[-1].startswith(str(project.root)):
                found.add(process)
            elif ROW in argv and project.trace_in_job in argv:
                # In a pod, only a running row shows whose the worker is.
                found.update(
                    each
                    for each in process.parents()[:2]
                    if each.name().startswith("python") and "-I" in each.cmdline()
                )
    return sorted(found, key=lambda process: process.pid)


def servers(project):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if {SERVER, project.trace_in_job} <= set(process.cmdline()):
                found.append(process)
    return found
