"""`evalshard view` in real Chromium, following real runs."""

import getpass
import re
import shutil
import sys

import psutil
import pytest

from deciding import RULE
from evalshard.testing.project import wait_until
from page.runs import column, tab_to

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
PATIENT = {"timeout": 60_000}
KEY = "sk-4f9a1c77e2b04d58a6"
# Waits for its gate, prints, waits for a second one, and leaves a score or fails.
ROW = """
until [ -e "$1/$2" ]; do sleep 0.05; done
echo "loaded $2 with $ACME_API_KEY"
until [ -e "$1/$2-end" ]; do sleep 0.05; done
[ $2 != broken ] || { echo "RuntimeError: no weights" >&2; exit 1; }
echo "{\\"acc\\": 0.${#2}, \\"n\\": 500}" > "$3/s.json"
"""


@pytest.mark.parametrize("width", [1280, 390])
def test_a_run_is_followed_from_start_to_finish_by_keyboard(project, view, visit, width):
    project.write("row.sh", ROW)
    project.env["ACME_API_KEY"] = KEY
    server = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "{port}"]
    row = {
        "id": "{model}",
        "matrix": {"model": ["tiny", "broken", "largest"]},
        "command": ["sh", "row.sh", str(project.trace), "{model}", "{row_dir}"],
        "inputs": {"ignore": [str(project.trace)]},
        "scores": "s.json",
        "secrets": ["ACME_API_KEY"],
        "uses": ["files"],
    }
    service = {"command": server, "health_url": "http://127.0.0.1:{port}/", "max_rows": 1, "max_copies": 1}
    project.manifest(row, services={"files": service})
    project.site(local={"backend": "local", "cpus": 2})
    driver = project.start()
    wait_until((project.root / "ops/plan.json").exists)
    viewer = view(project.root)
    port = int(re.search(r":(\d+)/", viewer.address)[1])
    assert f"ssh -N -L {port}:127.0.0.1:{port} {getpass.getuser()}@" in viewer.said
    listening = [each.laddr for each in psutil.Process(viewer.process.pid).net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", port)]

    page = visit(viewer.address, width)
    expect(page.locator("h1")).to_contain_text("0 of 3 rows done", **PATIENT)
    expect(page.locator("#jobs")).to_contain_text("Service files is ready", **PATIENT)
    expect(page.locator("#jobs").get_by_role("link", name="tiny")).to_be_visible(**PATIENT)
    tab_to(page, "tiny")
    page.keyboard.press("Enter")
    expect(page.locator("#row-logs")).to_contain_text("stdout.log is empty", **PATIENT)
    project.open_gate("tiny")
    expect(page.locator("#row-logs")).to_contain_text("loaded tiny with [masked ACME_API_KEY]", **PATIENT)
    page.keyboard.press("Escape")
    expect(page.locator("#jobs").get_by_role("link", name="tiny")).to_be_focused()

    tab_to(page, "Search rows")
    project.open_gate("tiny-end")
    wait_until(lambda: list(project.root.glob("ops/attempts/*/rows/tiny/row_result.json")))
    expect(page.locator("#scores table")).to_contain_text("0.4", timeout=2000)
    expect(page.locator("h1")).to_contain_text(re.compile("1 of 3 rows done, about .* left"))
    for gate in ("broken", "broken-end"):
        project.open_gate(gate)
    expect(page.locator("#failures")).to_contain_text("RuntimeError: no weights", **PATIENT)
    page.keyboard.type("failed")
    assert column(page, "rows") == ["broken"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.screenshot(path=project.trace / "live.png", full_page=True)

    for gate in ("largest", "largest-end"):
        project.open_gate(gate)
    assert driver.wait() == 1
    expect(page.locator("h1")).to_contain_text("A required row failed (2 passed, 1 failed)", **PATIENT)
    assert "largest" in page.inner_text("#answers") and page.is_visible("#timeline") and not page.is_visible("#jobs")
    expect(page.locator("#rows input")).to_be_focused()
    report = visit(project.root / "report.html", width)
    for part in ("#verdict", "#scores", "#failures", "#time", "#identities"):
        assert page.text_content(part) == report.text_content(part)
    viewer.end()
    expect(page.locator("#connection")).to_contain_text("The viewer does not answer")


@pytest.mark.parametrize("width", [1280, 390])
def test_a_result_shows_while_the_table_is_still_being_laid_out(project, view, visit, width):
    wait = f"until [ -e '{project.trace}/{{metric}}' ]; do sleep 0.05; done"
    row = {
        "id": "{metric}-row",
        "matrix": {"metric": ["acc", "bleu"]},
        "shell": wait + """; echo '{"{metric}": 0.25}' > {row_dir}/s.json""",
        "inputs": {"ignore": [str(project.trace)]},
        "scores": "s.json",
    }
    project.manifest(row, project.traced("last", "end", after=["*-row"]))
    project.site(local={"backend": "local", "cpus": 2})
    driver = project.start()
    wait_until((project.root / "ops/plan.json").exists)
    page, held = visit(view(project.root).address, width), []
    expect(page.locator("h1")).to_contain_text("0 of 3 rows done", **PATIENT)
    expect(page.locator("#latest")).to_be_hidden()
    page.route("**/table?*", lambda request: held.append(request))
    for metric in ("acc", "bleu"):
        project.open_gate(metric)
        expect(page.locator("#latest tbody tr").first).to_contain_text(f"{metric} 0.25", **PATIENT)
    assert column(page, "latest") == ["bleu-row", "acc-row"] and "0.25" not in page.inner_text("#scores")
    assert page.locator("#latest td.note").first.is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.screenshot(path=project.trace / "latest.png", full_page=True)
    held[0].continue_()
    expect(page.locator("#scores table")).to_contain_text("0.25", **PATIENT)
    tab_to(page, "Latest")
    page.keyboard.press("Enter")
    tab_to(page, "bleu-row")
    page.keyboard.press("Enter")
    expect(page.locator("#row-scores")).to_contain_text("0.25", **PATIENT)
    project.open_gate("end")
    assert driver.wait() == 0


def test_the_intervals_of_a_decision_are_charted_as_they_narrow(project, view, visit):
    # The eleventh row to start waits for the gate.
    count, gate = project.trace / "count", project.trace / "go"
    wait = f"echo >> '{count}'; [ $(wc -l < '{count}') -le 10 ] || until [ -e '{gate}' ]; do sleep 0.05; done"
    row = {
        "id": "m{model}-{seed}",
        "matrix": {"model": [1, 9], "seed": {"range": [0, 40]}},
        "shell": wait + """; echo '{"success": 0.{model}}' > {row_dir}/s.json""",
        "inputs": {"ignore": [str(project.trace)]},
        "scores": "s.json",
    }
    project.manifest(row, decide=RULE)
    project.site(local={"backend": "local", "cpus": 1})
    driver = project.start()
    wait_until(count.exists)
    page = visit(view(project.root).address, 390)
    expect(page.locator("#decision")).to_contain_text(re.compile("Undecided after [1-5] of 40 values"), **PATIENT)
    assert page.locator("#decision polygon").bounding_box()["height"] > 50
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    project.open_gate()
    assert driver.wait() == 0
    expect(page.locator("#decision")).to_contain_text("That saved", **PATIENT)
    assert page.inner_html("#decision") == visit(project.root / "report.html").inner_html("#decision")


def test_a_run_is_followed_through_a_stop_a_resume_and_a_revision(project, view, visit):
    rows = project.traced("first", "go"), project.traced("second", depends_on=["first"])
    project.manifest(*rows)
    driver = project.start()
    wait_until(project.starts)
    page = visit(view(project.root).address)
    expect(page.locator("#jobs")).to_contain_text("In no job yet: 1 row, waiting for producers", **PATIENT)
    project.cli("stop", project.root, code=0)
    driver.wait()
    expect(page.locator("#verdict")).to_contain_text("No driver is running", **PATIENT)
    project.open_gate()
    project.run()
    expect(page.locator("h1")).to_contain_text("Every required row passed (2 passed)", **PATIENT)

    project.manifest(*rows, project.traced("added", "later"))
    driver = project.start()
    expect(page.locator("h1")).to_contain_text("2 of 3 rows done", **PATIENT)
    project.open_gate("later")
    expect(page.locator("h1")).to_contain_text("Every required row passed (3 passed)", **PATIENT)


def test_a_watched_checkpoint_joins_the_open_page_as_if_it_had_been_reloaded(project, view, visit):
    def save(step):
        project.write(f"checkpoints/step-{step}/s.json", f'{{"acc": 0.{step}, "n": 500}}')
        project.write(f"checkpoints/step-{step}/DONE", "")

    project.write(".gitignore", "checkpoints/\nruns/\n.snakemake/\n")
    row = {
        "id": "{ckpt}-{task}",
        "matrix": {"ckpt": {"glob": "checkpoints/step-*", "ready": ["DONE"]}, "task": ["arc", "piqa"]},
        "command": "cp {ckpt.path}/s.json {row_dir}/s.json",
        "scores": "s.json",
    }
    project.manifest(row)
    for step in (20, 40):
        save(step)
    driver = project.start(watch="{until: checkpoints/FINISHED}")
    wait_until(lambda: len(list(project.root.glob("ops/attempts/*/rows/*/row_result.json"))) == 4)
    page, asked = visit(view(project.root).address), []
    expect(page.locator("h1")).to_contain_text("4 of 4 rows done", **PATIENT)
    page.on("response", lambda reply: asked.append(reply))
    for step, rows in ((80, 6), (30, 8)):
        save(step)
        expect(page.locator("h1")).to_contain_text(f"{rows} of {rows} rows done", **PATIENT)
    reloaded = visit(view(project.root).address)
    expect(reloaded.locator("#answers")).to_contain_text(re.compile("Best so far of 4.*step-80.*Improving"))
    for part in ("#scores", "#rows", "#identities"):
        expect(page.locator(part)).to_have_text(reloaded.text_content(part), **PATIENT)
    assert page.locator("#scores b").all_inner_texts() == reloaded.locator("#scores b").all_inner_texts()
    points = "document.querySelector('#curve-chart').contents"
    assert page.evaluate(points) == reloaded.evaluate(points)
    assert asked and not any(reply.json().get("scores") for reply in list(asked))
    project.write("checkpoints/FINISHED", "")
    assert driver.wait() == 0


@pytest.mark.parametrize("width", [1280, 390])
def test_a_folder_of_runs_is_listed_compared_and_opened(checkpoints, troubled, view, visit, tmp_path, width):
    for name, made in (("old", checkpoints), ("new", checkpoints), ("deep/other", troubled)):
        shutil.copytree(made.root, tmp_path / name, symlinks=True)
    page = visit(view(tmp_path).address, width)
    page.select_option("select[name=old]", "old")
    page.select_option("select[name=new]", "new")
    tab_to(page, "Compare")
    page.keyboard.press("Enter")
    expect(page.locator("h2")).to_have_text("1,100 scores: 1,100 no change.", **PATIENT)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.get_by_role("link", name="All runs").click()
    page.get_by_role("link", name="deep/other").click()
    page.get_by_role("link", name="49 videos and 1 image").click()
    page.locator("#rows").get_by_role("link", name="robot").click()
    page.wait_for_function("() => document.querySelector('#row-media img')?.naturalWidth == 1")


def test_a_real_video_plays_in_the_viewer_and_in_the_report(project, browser, view, visit):
    recorder = browser.new_page()
    clip = recorder.evaluate("""async () => {
        const canvas = document.createElement("canvas"), brush = canvas.getContext("2d");
        const recording = new MediaRecorder(canvas.captureStream(), {mimeType: "video/webm"});
        setInterval(() => brush.fillRect(Math.random() * 300, 0, 9, 9), 20);
        recording.start();
        setTimeout(() => recording.stop(), 1500);
        const {data} = await new Promise((resolve) => (recording.ondataavailable = resolve));
        return [...new Uint8Array(await data.arrayBuffer())];
    }""")
    recorder.close()
    project.write("clip.webm", "").write_bytes(bytes(clip))
    project.manifest({"id": "robot", "command": "cp clip.webm '{row_dir}/episode #1.webm'"})
    project.run()
    for place in (view(project.root).address, project.root / "report.html"):
        page = visit(place)
        page.locator("#rows").get_by_role("link", name="robot").click()
        page.wait_for_function("() => document.querySelector('video')?.videoWidth == 300")
