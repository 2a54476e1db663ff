import json
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from evalshard.manifest import graph, template
from evalshard.manifest_kinds import kind_named, read_manifest
from evalshard.support.errors import UserError
from evalshard.worker import slots


def rows(text, name="evals.yaml"):
    data = text if isinstance(text, bytes) else text.encode()
    return {row.id: row for row in read_manifest(Path(name), data, {}).rows}


DESIGN = """
defaults: {timeout_s: 600}
providers:
  acme: {targets: [local], env: [ACME_API_KEY], max_active: 2}
rows:
  - id: fit
    command: [python, fit.py, --out, "{row_dir}/gains.json"]
  - id: "eval-{scene}-{seed}"
    matrix: {scene: [cartpole, acrobot], seed: {range: [1, 4]}}
    command: python eval.py --scene {scene} --seed {seed} --gains ${fit:gains.json} --out {row_dir}
    depends_on: [fit]
    needs: ["simulator:mujoco"]
    scene: "{scene}"
    scores: "*.json"
    resources: {cpus: 1, gpus: 1, mem_mb: 2000, nodes: 1}
    expected_s: 40
  - {id: ask, provider: acme, shell: "python ask.py | tee {row_dir}/answers.txt", optional: yes}
"""


def test_a_matrix_expands_with_defaults_producers_and_needs():
    found = rows(DESIGN)
    assert len(found) == 8
    row = found["eval-acrobot-3"]
    assert " ".join(row.command) == "python eval.py --scene acrobot --seed 3 --gains ${fit:gains.json} --out {row_dir}"
    assert (row.scene, row.timeout_s, row.needs) == ("acrobot", 600, ("simulator:mujoco", "gpu"))
    assert (row.axes, row.inputs) == ({"scene": "acrobot", "seed": "3"}, [("fit", "gains.json")])
    assert found["ask"].command[:5] == ["bash", "-e", "-o", "pipefail", "-c"]
    assert (found["ask"].optional, found["ask"].env_names) == (True, ("ACME_API_KEY",))


@pytest.mark.parametrize(
    ("name", "text", "typed"),
    [
        (
            "m.yaml",
            "rows: [{id: 'r{v}', command: 'x {v}', matrix: {v: [007, 1e-4, no, 3.10, null]}}]",
            "007 1e-4 no 3.10 null",
        ),
        (
            "m.json",
            '{"rows": [{"id": "r{v}", "command": "x {v}", "matrix": {"v": [3.10, 1e-4, true]}}]}',
            "3.10 1e-4 true",
        ),
        ("m.csv", "id,command,v\nr{v},x {v},007\nr{v},x {v},3.10\n", "007 3.10"),
    ],
)
def test_axis_values_stay_as_typed(name, text, typed):
    assert [row.command[1] for row in rows(text, name).values()] == typed.split()


def test_only_named_braces_are_placeholders():
    words = ['{"seed":{v}}', "{{v}}", "${HOME}", "${v}", "${X:-y}", "${oc.env:HOME}", "{1..3}", "{}", "{{row_dir}}"]
    row = rows(json.dumps({"rows": [{"id": "a", "matrix": {"v": ["{row_dir}"]}, "command": words}]}), "m.json")["a"]
    assert [slots.fill(word, {}) for word in row.argv] == ['{"seed":{row_dir}}', "{v}", *words[2:-1], "{row_dir}"]


def test_a_value_with_spaces_stays_one_argument_and_an_id_becomes_a_folder_name():
    found = rows("""rows:
      - {id: "fit-{m}", matrix: {m: [org/a b]}, command: "train {m}"}
      - {id: "use-{m}", matrix: {m: [org/a b]}, command: "test '${fit-{m}:out.pt}' '|'"}""")
    assert found["fit-org_a_b"].command == ["train", "org/a b"]
    assert found["use-org_a_b"].command == ["test", "${fit-org_a_b:out.pt}", "|"]
    assert found["use-org_a_b"].depends_on == ("fit-org_a_b",)


def test_an_axis_may_have_a_dotted_name_and_a_row_may_depend_on_a_whole_matrix():
    found = rows("""rows:
      - {id: "e-{model.name}", matrix: {model.name: [a, b]}, command: "x {model.name} {print.it}"}
      - {id: e-sum, command: x, depends_on: ["e-*"]}""")
    assert (found["e-b"].command, found["e-sum"].depends_on) == (["x", "b", "{print.it}"], ("e-a", "e-b"))


def test_yaml_anchors_and_merges_work():
    found = rows("rows:\n- &base {id: a, command: x, timeout_s: 1_000}\n- {<<: *base, id: b, scene: ~}")
    assert (found["b"].timeout_s, found["b"].scene) == (1000, "")


SCRIPTS = [
    "printf %s X",
    'printf %s "X"',
    "printf %s 'X'",
    "# it's a comment\nprintf %s X",
    'printf %s "$(printf %s. X)" | head -c -1',
    "head -c -2 <<END\nX.\nEND",
]


@settings(max_examples=500)
@example("""a'b c'"d 'e'"f '' '\\' "'" """)
@given(st.text(st.sampled_from("aé \t'\""), max_size=12))
def test_a_command_is_split_as_shlex_does(command):
    try:
        words = shlex.split(command)
    except ValueError:
        with pytest.raises(template.BadTemplate, match="close the quote"):
            template.split(command)
    else:
        assert template.split(command) == words


@settings(max_examples=25)
@given(st.text(st.sampled_from("a '\"$`\\(){};|&*!#é\t"), max_size=8))
@example("$(echo no)")
@example("'\"; exit 1 #")
def test_a_value_stays_text_wherever_it_stands_in_a_shell_row(value):
    for script in SCRIPTS:
        for placeholder in ("{v}", "{row_dir}"):
            entry = {"id": "a", "matrix": {"v": [value]}, "shell": script.replace("X", placeholder)}
            row = rows(json.dumps({"rows": [entry]}), "m.json")["a"]
            argv = [slots.fill(word, {slots.ROW_DIR: value}) for word in row.argv]
            assert subprocess.check_output(argv, text=True) == value, argv


CLEAN_SHEET = (
    'id,command,depends_on,gpus,optional,model\nfit,train é,,1,,a\nuse,"test {model}, {row_dir}",fit,,true,b\n'
)
SAVED_AS = {
    "bom and crlf": "\ufeff" + CLEAN_SHEET.replace("\n", "\r\n"),
    "old mac": CLEAN_SHEET.replace("\n", "\r"),
    "semicolons": CLEAN_SHEET.replace(",", ";").replace("; ", ", ").replace('"', "").replace("true", "TRUE"),
    "header case": CLEAN_SHEET.replace(
        "id,command,depends_on,gpus,optional,model", "ID, Command ,Depends On,GPUs,Optional,MODEL"
    ),
    "title and empty rows": "My evals,,,,,\n\n" + CLEAN_SHEET.replace("\nuse", "\n,,,,,\n\nuse") + ",,,,,\n",
    "padding and a spare column": CLEAN_SHEET.replace("fit,train é,,1", " fit , train é , , 1.0 ").replace("\n", ",\n"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_sheet_as_people_save_it_gives_the_same_rows(way):
    clean = rows(CLEAN_SHEET, "m.csv")
    assert (clean["use"].command, clean["use"].optional, clean["fit"].size.gpus) == (
        ["test", "b,", "{row_dir}"],
        True,
        1,
    )
    assert rows(SAVED_AS[way], "m.csv") == clean


def test_tabs_separate_a_tsv():
    assert rows("id\tcommand\tseed\na\techo 'x, y' {seed}\t1\n", "m.tsv")["a"].command == ["echo", "x, y", "1"]


def test_a_cell_may_hold_argv_as_a_list():
    assert rows('id\tcommand\na\t["echo", "x | y"]\n', "m.tsv")["a"].command == ["echo", "x | y"]


def test_an_id_is_the_same_however_its_accents_are_encoded():
    assert list(rows("rows: [{id: cafe\u0301, command: x}]")) == ["caf\u00e9"]


def test_yaml_with_a_bom_and_crlf_gives_the_same_rows():
    assert rows("\ufeff" + DESIGN.replace("\n", "\r\n")) == rows(DESIGN)


BAD = [
    ("rows: [{id: a, command: x}, {id: a, command: y}]", r"row 2 \(a\): duplicate ID `a`.*row 1.*its own `id`"),
    ("rows: [{id: a, command: x}, {id: A, command: y}]", "row A: duplicate ID"),
    ("rows: [{id: a, command: x, matrix: {seed: [1, 2]}}]", r"duplicate ID.*add \{seed\} to the `id`"),
    ("rows: [{id: '{m}', command: x, matrix: {m: [a/b, a_b]}}]", "duplicate ID `a_b`.*a/b"),
    ("rows:\n- id: a\n  command: x\n  command: y", "line 2: row a: the key `command` is given twice"),
    ("rows: [{id: a, command: x, timout_s: 3}]", r"row 1 \(a\): unknown key `timout_s`; did you mean `timeout_s`"),
    ("rows: [{id: a, command: x, resources: {gpu: 1}}]", "`resources.gpu`; did you mean `gpus`"),
    ("default: {}\nrows: [{id: a, command: x}]", "did you mean `defaults`"),
    ("row: [{id: a, command: x}]", "`row` is not a known key"),
    (
        "rows: [{id: a, command: 'x {sed}', matrix: {seed: [1]}}]",
        r"\(a\): unknown placeholder \{sed\}; did you mean `seed`",
    ),
    ("rows: [{id: fit, command: x}, {id: b, command: 'y ${fti:out.json}'}]", "names no row; did you mean `fit`"),
    ("rows: [{id: fit, command: x}, {id: b, command: 'y ${fit:../../x}'}]", "inside the folder"),
    ("rows: [{id: a, command: x, depends_on: [b]}]", r"\(a\): depends on `b`, which is missing"),
    ("rows: [{id: a, command: x, depends_on: b}, {id: b, command: x, depends_on: a}]", "cycle a -> b -> a"),
    ("rows: []", "no row is selected"),
    ("", "expected a mapping with a `rows` list"),
    ("rows: [{id: a, command: 'x | y'}]", "use `shell`"),
    ("rows: [{id: a, command: 'x >out'}]", "use `shell`"),
    ("rows: [{id: a, command: 'x && y'}]", "use `shell`"),
    ('rows: [{id: a, command: "x \'y"}]', "close the quote"),
    ("rows: [{id: a, command: [x, {row_dir}]}]", "put it in quotes"),
    ("rows: [{id: a, command: 'x\u00a0y'}]", "no-break space"),
    ("rows: [{id: a, command: 'x “y z”'}]", "double quotation mark"),
    ("rows: [{id: a, command: 'X=1 y'}]", "put `env` before"),
    ("rows: [{id: a, command: 'x {lr:.2f}', matrix: {lr: [1]}}]", "cannot be formatted"),
    ("rows: [{id: a, command: 'x {2d}', matrix: {2d: [1]}}]", "cannot be an axis"),
    ("rows: [{id: a, command: x, depends_on: ['e-*']}]", r"depends on `e-\*`, which is missing"),
    ("rows: [{id: a, command: x, shell: y}]", "exactly one of"),
    ("rows: [{id: a, command: x, timeout_s: 10m}]", "`timeout_s`: expected a number"),
    ("rows: [{id: a, command: x, matrix: {v: []}}]", "has no values"),
    ("rows: [{id: a, command: x, provider: acme}]", "provider `acme` is not defined"),
    ("providers: {acme: {}}\nrows: [{id: a, command: x}]", "needs the key `targets`"),
    ("rows: [{id: '..', command: x}]", "an ID names a folder"),
    ("rows:\n- id: a\n\tcommand: x", "line 3"),
    ("rows: [{id: 'r{a}', command: x, matrix: {a: {range: [0, 1000001]}}}]", "more than 1,000,000 rows"),
    ("rows: " + "[" * 200 + "]" * 200, "nested too deeply"),
    ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases expand"),
]
BAD_SHEETS = [
    ("name,cmd\na,x", "no header with the columns `id` and `command`"),
    ("id,command,timeout\na,x,3", "did you mean `timeout_s`"),
    ("id,command\na,x --tasks a,b", "line 2 has more cells than the header"),
    ("id,command\n\na,x\na,y", r"line 4 \(a\): duplicate ID"),
    ("id,command\n,x", "line 2: needs an `id`"),
    ('id,command\na,"x\nb,y', "must end with one"),
    ("id,command\na,é".encode("cp1252"), "save it as CSV UTF-8"),
]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("m.yaml", *case) for case in BAD] + [("m.csv", *case) for case in BAD_SHEETS],
    ids=lambda v: str(v)[:30],
)
def test_bad_input_names_the_file_the_row_and_the_fix(name, text, message):
    with pytest.raises(UserError, match=f"^{name}.*{message}"):
        rows(text, name)


def test_a_scope_takes_in_producers_and_is_a_manifest_of_its_own():
    manifest = read_manifest(Path("m.yaml"), DESIGN.encode(), {})
    scoped = graph.scope(manifest.rows, ["eval-*-1"], manifest.path)
    assert [row.id for row in scoped if row.selection == "selected"] == ["fit", "eval-cartpole-1", "eval-acrobot-1"]
    document = kind_named(manifest.kind).scoped_document(manifest, scoped, "runs/a")
    assert {key for key in document if document[key] != manifest.document.get(key)} == {"selected"}
    assert list(rows(json.dumps(document), "m.json").values()) == scoped
    with pytest.raises(UserError, match="`only=evl` selects no row"):
        graph.scope(manifest.rows, ["evl"], manifest.path)


def test_a_command_may_go_over_several_lines():
    block = "rows:\n- id: a\n  command: |\n    echo 'a\\b' \\\n      \"c\\\n    d\" e\\ f\n"
    assert rows(block)["a"].argv == ("echo", "a\\b", "cd", "e f")
    for key in ("command", "shell"):
        with pytest.raises(UserError, match="lines have been joined"):
            rows(f"rows:\n- id: a\n  {key}: python eval.py \\\n    --seed 1\n")
    assert rows(r"""rows: [{id: a, shell: cut -d \  -f1 'x \ y'}]""")


def test_scores_that_spell_out_the_rows_folder_are_told_that_it_is_implied():
    with pytest.raises(UserError, match="under the row's folder already"):
        rows("rows: [{id: a, command: x, scores: '{row_dir}/s.json'}]")


@given(
    st.lists(st.text("ab-", min_size=1, max_size=4), unique=True),
    st.text("ab-*", max_size=3),
    st.text("ab*", max_size=2),
)
def test_the_index_finds_what_a_plain_search_finds(row_ids, start, end):
    assert graph.Index(row_ids).matching(f"{start}*{end}") == graph.matching(row_ids, f"{start}*{end}")
