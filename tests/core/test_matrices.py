import datetime
import io
import json
import os
import subprocess
import time
from pathlib import Path

import openpyxl
import pytest

from evalshard.manifest import graph
from evalshard.manifest.forms import Resources
from evalshard.manifest.globs import Glob, ready_matches
from evalshard.manifest.outside import Outside
from evalshard.manifest_kinds import read_manifest
from evalshard.support.errors import UserError
from evalshard.worker import slots


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, name="m.yaml", outside=None):
    return read_manifest(Path(name), text if isinstance(text, bytes) else text.encode(), {}, outside)


def rows(*arguments, **keys):
    return {row.id: row for row in read(*arguments, **keys).rows}


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


MODELS = """
x-models: &models
  - {name: small, path: /models/1b, gpus: 0, minutes: 60, mem: 100}
  - {name: large, path: /models/70 b, gpus: 4, minutes: 600, mem: 900}
defaults: {timeout_s: "{model.minutes}"}
services:
  llm:
    command: serve {model.path} --port {port}
    health_url: "tcp://127.0.0.1:{port}"
    resources: {gpus: "{model.gpus}", mem_mb: 10}
rows:
  - id: "{model}-{task}"
    matrix: {model: *models, task: {file: tasks.txt}}
    exclude: [{model: large, task: [ruler, gone]}]
    uses: [llm]
    env: {WEIGHTS: "{model.path}"}
    command: eval {model.name} {task}
    resources: {gpus: "{model.gpus}", mem_mb: ["{model.mem}", 1000], cpus: 2}
"""


def test_the_fields_of_a_value_fill_commands_variables_numbers_and_services():
    Path("tasks.txt").write_bytes(b"\xef\xbb\xbfarc \r\n\r\nruler\r")
    found = rows(MODELS)
    assert list(found) == ["small-arc", "small-ruler", "large-arc"]
    small, large = found["small-arc"], found["large-arc"]
    assert (large.command, large.env) == (["eval", "large", "arc"], {"WEIGHTS": "/models/70 b"})
    assert (large.axes, large.timeout_s, small.timeout_s) == ({"model": "large", "task": "arc"}, 600, 60)
    assert (large.size, large.more_mem_mb) == (Resources(cpus=2, gpus=4, mem_mb=900), (1000,))
    assert (large.needs, small.needs) == (("gpu",), ())
    assert (large.services[0].argv[1], large.services[0].resources.gpus) == ("/models/70 b", 4)


def workbook(*lines, formats=None):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for line in lines:
        book.active.append(line)
    for cell, number_format in (formats or {}).items():
        book.active[cell].number_format = number_format
    book.create_sheet("Notes").append(["read me"])
    book.save(data)
    return data.getvalue()


def test_each_line_of_a_sheet_is_a_mapping():
    Path("m.csv").write_text("Models\nName;Top P;seed\na;0.9;007\nb;3.10;1\n")
    lines = [["Models"], [], ["Name", "Top P", "seed"], ["a", 0.9, 7], ["b", 3.1, 1]]
    Path("m.xlsx").write_bytes(workbook(*lines, formats={"C4": "000", "B5": "0.00", "B4": "0"}))
    for name in ("m.csv", "m.xlsx"):
        found = rows(
            "rows: [{id: '{m}', command: 'x {m.top_p} {m.seed}', matrix: {m: {file: NAME}}}]".replace("NAME", name)
        )
        assert [row.command for row in found.values()] == [["x", "0.9", "007"], ["x", "3.10", "1"]]


def test_a_workbook_is_a_manifest_like_its_csv():
    data = workbook(["ID", "command", "gpus", "optional", "LR"], ["a", "x {lr}", 1.0, True, 0.001], ["b", "y"])
    assert rows(data, "m.xlsx") == rows("id,command,gpus,optional,lr\na,x {lr},1,true,0.001\nb,y,,,\n", "m.csv")


@pytest.mark.parametrize(
    ("cell", "message"), [(datetime.date(2024, 3, 4), "the date"), ("=1+1", "no value"), ("#REF!", "the error #REF!")]
)
def test_a_cell_that_may_not_be_what_was_typed_is_refused(cell, message):
    with pytest.raises(UserError, match=f"m.xlsx: line 2: .*{message}"):
        read(workbook(["id", "command", "v"], ["a", "x", cell]), "m.xlsx")


CHECKPOINTS = """rows:
  - id: "c-{c.step}"
    matrix: {c: {glob: "out/step-*", ready: [DONE, "*.pt"], every: 100}}
    command: x {c.path} {c}
"""


def test_a_glob_gives_its_ready_matches_by_step_and_is_what_scores_are_drawn_against(tmp_path):
    touch(*(f"out/step-{step}/{name}" for step in ("1000", "0200", "250", "last") for name in ("DONE", "w.pt")))
    touch("out/step-300/w.pt", "out/step-400/DONE")
    manifest = read(CHECKPOINTS)
    assert [row.id for row in manifest.rows] == ["c-200", "c-1000"]
    assert manifest.rows[0].command == ["x", f"{tmp_path}/out/step-0200", "step-0200"]
    assert manifest.document["table"] == {"x": "c"}
    assert "x" not in read(CHECKPOINTS + "table: {repeats: [c]}").document["table"]


def test_a_match_is_named_by_its_wildcards_and_no_folder_below_is_listed(tmp_path, monkeypatch):
    touch("r/a/s-5/w.h5", "r/b/s-5/w.h5", "r/b/s-5/deep/DONE", "m-20.h5")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert [each.name for each in ready_matches(Glob(pattern="r/*/s-*/w.h5"), tmp_path)] == ["a/s-5", "b/s-5"]
    assert len(listed) == 3
    assert [each.step for each in ready_matches(Glob(pattern="m-*"), tmp_path)] == [20]
    for name in ("k/[1]/w", "k/2/w", "k/.3/w", "k/4/other"):
        (tmp_path / name).mkdir(parents=True)
    for pattern in ("k/*/w", f"{tmp_path}/k/*/w", "./k/*/w/"):
        assert [each.name for each in ready_matches(Glob(pattern=pattern), tmp_path, {"2"})] == ["[1]"]


def test_a_manifest_is_expanded_again_without_the_disk():
    touch("out/step-100/DONE", "out/step-100/w.pt")
    Path("t.txt").write_text("a\n")
    text, outside = CHECKPOINTS + "  - {id: '{t}', command: x, matrix: {t: {file: t.txt}}}", Outside()
    first = rows(text, outside=outside)
    assert rows(text, outside=Outside(Path("/nowhere"), outside.files, outside.matches)) == first
    assert rows(CHECKPOINTS, outside=Outside(Path("/nowhere"), may_be_empty=True)) == {}


def one_row(value, **keys):
    Path("v.csv").write_text('name,v\nn,"' + value.replace('"', '""') + '"\n')
    return rows(json.dumps({"rows": [{"id": "a", "matrix": {"m": {"file": "v.csv"}}, **keys}]}), "m.json")["a"]


@pytest.mark.parametrize("value", ["$(echo no); `echo no` 'a' \"b\"", "{row_dir} ${a:b.txt} * ~/x", "a\necho no"])
def test_a_value_from_a_file_stays_text(value):
    for keys in (
        {"command": "printf %s {m.v}"},
        {"shell": 'printf %s "{m.v}"'},
        {"command": ["sh", "-ec", "printf %s {m.v}"]},
        {"command": "bash -c 'printf %s \"{m.v}\"'"},
    ):
        argv = [slots.fill(word, {}) for word in one_row(value, **keys).argv]
        assert subprocess.check_output(argv, text=True) == value


@pytest.mark.parametrize(
    "script",
    [
        "echo $(( {m.v} ))",
        "echo `echo {m.v}`",
        "true # {m.v}",
        "cat <<'END'\n{m.v}\nEND",
        "eval x {m.v}",
        ": ${A:-{m.v}}",
    ],
)
def test_a_value_is_refused_where_quoting_would_not_keep_it_text(script):
    assert "12" in one_row("12", shell=script).argv[-1]
    with pytest.raises(UserError, match="as code"):
        one_row("a[$(echo no)]\nEND\necho no", shell=script)


def test_older_manifests_keep_their_meaning():
    words = "{m.path} {s.port} {port:d} {state.dir} ${*:2} ${@:start} ${a[*]:1}"
    found = rows(
        f"""rows:
      - {{id: a, matrix: {{m: [x]}}, command: "x {words}"}}
      - {{id: b, matrix: {{port: [80], code: ["a; b"]}}, command: [sh, -c, "{{code}} {{port}}"]}}"""
    )
    assert (found["a"].argv, found["b"].argv) == (("x", *words.split()), ("sh", "-c", "a; b 80"))
    row = rows("id,command,after,exclude\na,x {after},5,y\n", "m.csv")["a"]
    assert (row.command, row.axes) == (["x", "5"], {"after": "5", "exclude": "y"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("matrix: {m: [{path: a}]}", "needs a `name`"),
        ("matrix: {m: {name: a}}", "put it in"),
        ("matrix: {m: [{name: a}, {name: a}]}", "two values have the name"),
        ("matrix: {m: [{name: a}]}, scene: '{m.weights}'", "unknown placeholder"),
        ("matrix: {m: [{name: a, p: 1}, b]}, scene: '{m.p}'", "the value `b` has no `p`"),
        ("matrix: {m: [{name: a, p: 1}], m.p: 2}", "both an axis and a field"),
        ("matrix: {m: [a]}, resources: {gpus: '{m}'}", "`resources.gpus`: expected a number"),
        ("matrix: {m: [{name: a, t: ''}]}, timeout_s: '{m.t}'", "is empty for row"),
        ("matrix: {m: [1]}, resources: {gpus: '{m}'}, env: {CUDA_VISIBLE_DEVICES: 0}", "cannot set"),
        ("matrix: {m: [1]}, timeout_s: {m}", "put it in quotes"),
        ("matrix: {m: [large, b]}, exclude: [{m: larg}]", "did you mean `large`"),
        ("matrix: {m: [a]}, exclude: [{n: a}]", "is no axis"),
        ("matrix: {m: [a]}, exclude: [{m: a}]", "leaves no combination"),
        ("matrix: {m: {file: no.txt}}", "no such file"),
        ("matrix: {m: {file: bad.xlsx}}", "not a readable workbook"),
        ("matrix: {m: {file: bad.csv}}", "column `name`"),
        ("matrix: {m: {glob: 'no-*', ready: DONE}}", "nothing matches `no-.` and holds DONE"),
        ("matrix: {m: {glob: '**/x'}}", "for a level"),
        ("matrix: {m: {glob: a, file: b}}", "exactly one of"),
    ],
)
def test_a_mistake_in_a_matrix_is_named(keys, message):
    touch("bad.xlsx", "bad.csv")
    with pytest.raises(UserError, match=f"^m.yaml: line 1: .*{message}.*$"):
        read(f"rows: [{{id: 'r-{{m}}', command: x, {keys}}}]")


def test_all_mistakes_are_reported_at_once_each_with_its_line():
    text = """tabel: {}
defaults:
  timeout_s: 10m
rows:
  - id: a
    command: x {sed}
    resources:
      gpu: 1
      cpus: many
    scene: "{nope}"
  - id: b
    command: x
    depends_on: [a, c]
  - {id: b, command: x}
  - {id: d, command: x | y}
"""
    with pytest.raises(UserError) as error:
        read(text.replace("{id: b,", "{id: B,"))
    found = str(error.value).splitlines()
    expected = {
        1: "tabel",
        3: "10m",
        6: "{sed}",
        8: "gpus",
        9: "many",
        10: "{nope}",
        13: "`c`",
        14: "dupl",
        15: "shell",
    }
    assert len(found) == len(expected), found
    for message, (line, word) in zip(found, expected.items(), strict=True):
        assert message.startswith(f"m.yaml: line {line}: ")
        assert word in message
    with pytest.raises(UserError, match=r"m.json: line 2: row 1.*\nm.json: line 3: row 2"):
        read('{"rows": [\n\t{"id": "a"},\n\t{"id": "b", "command": "x", "cpu": 1}]}', "m.json")
    with pytest.raises(UserError, match=r"line 2 \(a\).*\nm.csv: line 3 \(b\)"):
        read("id,command,gpus\na,x,many\nb,x {y},\n", "m.csv")


def test_a_pattern_of_its_own_for_each_of_100_000_rows_is_quick():
    row_ids = [f"{stage}-{number}-x" for stage in ("fit", "use") for number in range(50_000)]
    index, began = graph.Index(row_ids), time.process_time()
    for number in range(50_000):
        assert index.matching(f"*-{number}-*") == [f"fit-{number}-x", f"use-{number}-x"]
    assert time.process_time() - began < 20
