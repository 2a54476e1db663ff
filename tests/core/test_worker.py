import base64
import hashlib
import os
import signal
import sys
import urllib.parse

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalshard.model.spec import SpecService
from evalshard.worker import slots
from evalshard.worker.credentials import Mask, credentials, within_reach
from project import wait_until

SECRET = "sk-0123/456+789 abc"


def noted(worker, name="pids", number=1):
    path = worker.folder / name
    wait_until(lambda: path.exists() and len(path.read_text().split()) >= number, name)
    return [int(pid) for pid in path.read_text().split()]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failed_row_does_not_stop_the_others(worker):
    worker.run("exit 3", "no-such-program", "kill -KILL $$", "echo fine")
    endings = [(each["failure_class"], each["exit_code"]) for each in map(worker.result, ["r0", "r1", "r2", "r3"])]
    assert endings == [("agent_behavior", 3), ("harness", 127), ("infrastructure", 137), ("", 0)]
    assert (worker.marker()["status"], len(worker.marker()["results"])) == ("failed", 4)


def test_a_timeout_ends_the_whole_tree_even_what_detaches_or_ignores_sigterm(worker):
    detached = "(setsid env -i sh -c 'trap \"\" TERM; echo $$ >> pids; exec sleep 300' &)"
    result = worker.run(f"{detached}; sleep 300 & echo $! >> pids; wait", timeout_s=2)
    assert (result["failure_class"], result["exit_code"]) == ("timeout", 124)
    assert all(map(gone, noted(worker, number=2)))


def test_a_daemon_left_behind_is_ended_with_its_row(worker):
    assert worker.run("setsid sleep 300 & echo $! > pids", "! kill -0 $(cat pids)")["outcome"] == "passed"
    assert worker.result("r1")["outcome"] == "passed"


def test_a_row_that_reads_stdin_or_closes_its_output_still_ends(worker):
    assert worker.run("cat; yes | head -1; exec >&- 2>&-; sleep 0.2; exit 4")["exit_code"] == 4
    assert worker.text("stderr.log") == ""


def test_logs_reach_the_disk_while_the_row_runs_and_a_stop_leaves_no_result(worker):
    worker.prepare("trap 'exit 0' TERM; echo early; sleep 300 & wait", "true")
    process = worker.start()
    wait_until(lambda: (worker.out / "rows/r0/stdout.log").exists() and worker.text("stdout.log") == "early\n")
    process.terminate()
    assert process.wait() == 1
    assert (worker.marker()["ending"], worker.marker()["results"]) == ("stopped", {})


@pytest.mark.parametrize("victim", ["supervisor", "lane"])
def test_whichever_half_of_the_worker_is_killed_the_other_ends_the_row(worker, victim):
    worker.prepare("echo $$ $PPID > pids; sleep 300")
    process = worker.start()
    row, lane = noted(worker, number=2)
    os.kill(lane if victim == "lane" else process.pid, signal.SIGKILL)
    wait_until(lambda: gone(row) and gone(lane))
    assert process.wait() != 0


def test_much_binary_output_is_kept_whole_in_constant_memory(worker):
    script = "head -c 200M /dev/zero; printf '\\377\\0' >&2; grep VmHWM /proc/$PPID/status > $1/peak"
    result = worker.run(script, environ={"HF_TOKEN": SECRET})
    assert result["artifacts"]["stdout.log"] == hashlib.sha256(bytes(200 << 20)).hexdigest()
    assert (worker.out / "rows/r0/stderr.log").read_bytes() == b"\xff\0"
    assert int(worker.text("peak").split()[1]) < 50_000


def test_endless_output_ends_at_the_timeout(worker):
    assert worker.run("while echo more; do :; done", timeout_s=0.3)["failure_class"] == "timeout"


def test_a_row_cannot_write_its_own_result_or_lose_its_logs(worker):
    result = worker.run('echo before; rm -r $1; mkdir $1; echo \'{"outcome": "passed"}\' > $1/row_result.json; exit 1')
    assert (result["outcome"], worker.text("stdout.log")) == ("failed", "before\n")
    assert "passed" in worker.text("own-row_result.json")


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ("mv $1 $1.old", []),
        ("mv $1/stdout.log $1/mine.log", ["mine.log"]),
        ("rm -r $1; echo 1 > $1", ["own-row_dir"]),
        ("mv $1 elsewhere; ln -s $PWD/elsewhere $1", ["own-row_dir"]),
    ],
)
def test_a_row_that_moves_or_replaces_its_folder_keeps_its_logs(worker, script, kept):
    result = worker.run(f"echo before; {script}; echo after")
    assert list(result["artifacts"]) == [*kept, "stderr.log", "stdout.log"]
    assert worker.text("stdout.log") == "before\nafter\n"
    assert not (worker.out / "rows/r0").is_symlink()


def test_links_pipes_and_odd_names_are_recorded_without_being_followed(worker):
    artifacts = worker.run("cd $1; ln -s /etc outside; mkfifo pipe; touch $'\\377'")["artifacts"]
    assert artifacts.keys() == {"outside", "\\xff", "stdout.log", "stderr.log"}
    assert artifacts["outside"] == "link:/etc"


def test_a_second_start_of_one_attempt_runs_nothing(worker):
    worker.run("echo once >> starts")
    assert worker.start().wait() == 75
    assert (worker.folder / "starts").read_text() == "once\n"


def test_rows_that_would_outlast_the_wall_time_are_not_started(worker):
    worker.run("true", "true", timeout_s=100, wall_s=50)
    assert list(worker.marker()["results"]) == ["r0"]


def test_the_worker_checks_the_providers_targets_again(worker):
    result = worker.run("touch called", targets=("local",), target="cloudml")
    assert result["outcome"] == "blocked"
    assert not (worker.folder / "called").exists()


def test_more_lanes_take_each_row_once(worker):
    worker.prepare(
        *["echo $EVALSHARD_ROW_ID >> starts; while [ $(wc -l < starts) -lt 3 ]; do sleep 0.02; done"] * 30, lanes=3
    )
    process = worker.start()
    assert process.wait() == 0
    assert sorted((worker.folder / "starts").read_text().split()) == sorted(f"r{number}" for number in range(30))


@given(st.lists(st.integers(0, 400), max_size=30), st.integers(0, 2))
def test_a_credential_is_masked_in_any_spelling_however_the_output_is_cut(cuts, shift):
    encoded = base64.b64encode(b"x" * shift + SECRET.encode() + b"tail")
    output = b" ".join([b"sk-01", SECRET.encode(), urllib.parse.quote_plus(SECRET).encode(), encoded, b"sk-"])
    mask, written, held = Mask({"KEY": SECRET}), b"", b""
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), len(output)], strict=True):
        ready, held = mask.split(held + output[start:end])
        written += ready
    assert (written + held).count(b"[masked KEY]") == 3
    assert (written + held).startswith(b"sk-01 [masked KEY] [masked KEY] ")
    assert (written + held).endswith(b" sk-")


def test_credentials_are_told_from_settings():
    secret = ["HF_TOKEN", "OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "GITHUB_PAT", "DECLARED"]
    settings = ["ACME_MODEL", "TOKENIZERS_PARALLELISM", "MAX_TOKENS", "EOS_TOKEN", "HF_TOKEN_PATH", "PATH", "KEYBOARD"]
    environ = dict.fromkeys(secret + settings, "some-long-value") | {"VLLM_API_KEY": "EMPTY"}
    assert list(credentials(environ, ["DECLARED", "ACME_MODEL", "VLLM_API_KEY"])) == secret
    keys = dict.fromkeys(["HF_TOKEN_WRITE", "OPENAI_KEY_PROD", "OPENAI_API_KEYS"], "sk-0123456789abc")
    declared = {"ACME_MODEL_ID": "gpt-4o-mini-2024", "ACME_TEMPERATURE": "0.75", "ACME_SEED": "12345678"}
    assert credentials(keys | declared | {"AUTH_MODE": "interactive", "MAX_TOKENS": "4096"}, declared) == keys


def test_the_password_in_an_address_is_a_credential_whatever_its_variable_is_called():
    environ = {"INDEXES": "http://me:s3cr3t-0123456@a http://me:s3cr3t-6543210@b", "DB": "pg://postgres:postgres@db"}
    for declared in ([], ["INDEXES"]):
        found = set(within_reach(environ, declared, {}).values()) - {environ["INDEXES"]}
        assert found == {"s3cr3t-0123456", "s3cr3t-6543210"}


def ranks(worker, script, **more):
    worker.prepare(script, nodes=2, gpus=4, **more)
    return [worker.start(NODE_RANK=str(rank), MASTER_ADDR="localhost") for rank in (0, 1)]


def test_every_rank_gets_the_rendezvous_and_leaves_its_logs(worker):
    script = "echo $NODE_RANK $NNODES $WORLD_SIZE $NPROC_PER_NODE $NUM_GPU_PER_NODE $MASTER_ADDR $MASTER_PORT"
    assert [process.wait() for process in ranks(worker, script)] == [0, 0]
    first, second = worker.text("stdout.log").split(), worker.text("stdout.rank1.log").split()
    assert (first[:6], second) == (["0", "2", "2", "4", "4", "localhost"], ["1", *first[1:]])
    assert "stdout.rank1.log" in worker.result()["artifacts"]


def test_the_ranks_of_a_row_share_one_view_of_its_producer(worker):
    folder, view = worker.folder / "rows/prep", worker.folder / "views/prep"
    folder.mkdir(parents=True)
    (folder / "data").touch()
    read = slots.slot("${prep:.}")
    # Rank 0 ends first, and rank 1 still needs the view after that.
    script = f"""touch {read}/from-$NODE_RANK; until [ -e {read}/from-$((1 - NODE_RANK)) ]; do sleep 0.02; done
        sleep 0.$((3 * NODE_RANK)); ls {read}; ls {folder}"""
    started = ranks(worker, script, timeout_s=20, inputs={"${prep:.}": str(folder)}, views={str(folder): str(view)})
    assert [process.wait() for process in started] == [0, 0]
    assert worker.text("stdout.log") == worker.text("stdout.rank1.log") == "data\nfrom-0\nfrom-1\ndata\n"
    assert os.listdir(view.parent) == ["prep"] and os.listdir(view) == ["data"]


@pytest.mark.parametrize("rank_zero", ["exit 0", "sleep 300"])
def test_a_row_passes_only_if_every_rank_does(worker, rank_zero):
    for process in ranks(worker, f"if [ $NODE_RANK = 1 ]; then sleep 0.3; exit 7; fi; {rank_zero}"):
        process.wait()
    assert (worker.result()["outcome"], worker.result()["detail"]) == ("failed", "rank 1: exit code 7")


def test_a_lost_rank_leaves_the_row_without_a_result(worker):
    first, second = ranks(worker, "echo $$ >> pids; sleep 300")
    rows = noted(worker, number=2)
    second.terminate()
    assert (first.wait(), second.wait(), worker.marker()["results"]) == (1, 1, {})
    assert all(map(gone, rows))


def sidecar(script, timeout_s=60):
    url = "http://127.0.0.1:{port}/"
    return {
        "services": (
            SpecService(
                name="detector:x", command=("sh", "-c", script), health_url=url, env={"URL": url}, timeout_s=timeout_s
            ),
        )
    }


SERVE = f"echo $$ > pids; sleep 0.3; exec {sys.executable} -m http.server --bind 127.0.0.1 {{port}}"
FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).status)"
ASK = f"no_proxy=127.0.0.1 {sys.executable} -c '{FETCH}' $URL"


def test_a_sidecar_is_healthy_before_the_row_and_gone_after_it(worker):
    worker.run(ASK, **sidecar(SERVE))
    assert worker.text("stdout.log") == "200\n"
    assert gone(noted(worker)[0])


@pytest.mark.parametrize(
    ("script", "timeout_s", "reason"), [("exit 1", 60, "ended before"), ("sleep 300", 0.3, "within 0.3 s")]
)
def test_a_sidecar_that_never_answers_blocks_the_row(worker, script, timeout_s, reason):
    result = worker.run("touch ran", **sidecar(script, timeout_s))
    assert (result["outcome"], reason in result["detail"], (worker.folder / "ran").exists()) == ("blocked", True, False)


def test_a_row_whose_sidecar_dies_runs_again(worker):
    worker.run(f"if mkdir once; then kill -KILL $(cat pids); sleep 300; fi; {ASK}", **sidecar(SERVE))
    assert worker.text("stdout.log") == "200\n"
