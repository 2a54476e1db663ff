import csv
import json

import pytest


@pytest.fixture
def sheet(slurm):
    return slurm.work / "tracker.csv"


def finish(slurm, value, stderr=0.02, metric="acc", state="COMPLETED"):
    """A job that leaves a result where lm-eval does, in a model's folder."""
    job_id = slurm.add("score", state)
    results = {"arc": {"alias": "arc", f"{metric},none": value, f"{metric}_stderr,none": stderr}}
    (slurm.work / job_id / "model").mkdir(parents=True)
    document = {"results": results, "configs": {"arc": {}}, "versions": {"arc": 1}, "n-shot": {"arc": 0}}
    (slurm.work / job_id / "model/results_2026.json").write_text(json.dumps(document))
    return job_id


def lines(sheet):
    return list(csv.DictReader(sheet.read_text().splitlines()))


def test_scores_changes_and_drops_and_a_second_run_changes_nothing(slurm, sweep, sheet):
    jobs = [finish(slurm, 0.45), finish(slurm, 0.48), finish(slurm, 0.6), finish(slurm, 0.4, "N/A")]
    jobs += [finish(slurm, 0.6, metric="perplexity"), finish(slurm, 0.1, state="RUNNING")]
    sheet.write_text("job_id,result_path,earlier_score\n" + "".join(f"{job}.0,{job},0.5\n" for job in jobs))
    found = sweep("--harvest", sheet)
    assert [(line["score"], line["change"], line["flag"]) for line in lines(sheet)] == [
        ("0.45", "-0.05", "drop beyond one standard error"),
        ("0.48", "-0.02", ""),
        ("0.6", "0.1", ""),
        ("0.4", "-0.1", "drop, with no standard error known"),
        ("0.6", "0.1", "drop beyond one standard error"),
        ("", "", ""),
    ]
    assert (found.code, len(found.finding("score_drop")["lines"])) == (1, 3)
    before = sheet.read_bytes(), sheet.stat().st_mtime_ns
    assert sweep("--harvest", sheet).code == 0
    assert (sheet.read_bytes(), sheet.stat().st_mtime_ns) == before


def test_the_rest_of_the_sheet_stays_as_it_was(slurm, sweep, sheet):
    job = finish(slurm, 0.45)
    text = "\ufeffOur evals\r\n\r\nJob ID;Result path;Status;Score;Note\r\n"
    text += f'{job};{job};pending;0.5;"a;\nb"\r\n1;x;done;0.9;=A1\r\n'
    sheet.write_bytes(text.encode())
    sweep("--harvest", sheet, "--harvest-to", sheet.with_name("new.csv"))
    assert sheet.read_bytes().decode() == text
    assert sheet.with_name("new.csv").read_bytes().decode().split("\r\n") == [
        "\ufeffOur evals",
        "",
        "Job ID;Result path;Status;Score;Note;stderr;n;change;flag;earlier_score;earlier_stderr",
        f'{job};{job};harvested;0.45;"a;\nb";0.02;;-0.05;drop beyond one standard error;0.5;',
        "1;x;done;0.9;=A1;;;;;;",
        "",
    ]


def test_what_cannot_be_harvested_is_said_and_never_a_zero(slurm, sweep, sheet):
    failed, nan, good = finish(slurm, 0.5, state="FAILED"), finish(slurm, float("nan")), finish(slurm, 0.5)
    (slurm.work / "two.json").write_text('{"a": 1, "b": 2}')
    rows = [(failed, failed, ""), (nan, nan, ""), (good, "none", ""), ("9", "x", "")]
    rows += [(good, "two.json", ""), (good, "two.json", "b")]
    sheet.write_text("job_id,result_path,metric\n" + "".join(",".join(row) + "\n" for row in rows))
    assert len(sweep("--harvest", sheet).finding("not_harvested")["lines"]) == 5
    assert [line["score"] for line in lines(sheet)] == ["", "", "", "", "", "2"]
    causes = ["did not complete", "no numeric score", "No such file", "no cluster knows", "2 scores fit", ""]
    assert all(cause in line["flag"] for cause, line in zip(causes, lines(sheet), strict=True))
    before = sheet.read_bytes()
    sweep("--harvest", sheet)
    assert sheet.read_bytes() == before


def test_an_unknown_cluster_and_an_edit_meanwhile_leave_the_sheet_alone(slurm, sweep, sheet):
    job = finish(slurm, 0.5)
    sheet.write_text(text := f"job_id,result_path\n{job},{job}\n")
    slurm.fault("squeue", "exit 1")
    assert (sweep("--harvest", sheet).code, sheet.read_text()) == (3, text)
    slurm.fault("squeue", f"echo 5,mine >> {sheet}")
    assert "changed during the sweep" in sweep.run("--harvest", sheet)[1]
    assert sheet.read_text() == text + "5,mine\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("id,path\n1,x\n", "found no header"),
        ("job_id,result_path,earlier_score\n1,x,52%\n", "line 2: `earlier_score` is `52%`"),
        ("job_id,result_path,cluster\n1,x,mian\n", "did you mean `main`"),
        ("job_id,result_path\n1,\n", "has no `result_path`"),
    ],
)
def test_a_bad_sheet_is_refused(sweep, sheet, text, complaint):
    sheet.write_text(text)
    code, said = sweep.run("--harvest", sheet)
    assert code == 2 and complaint in said
