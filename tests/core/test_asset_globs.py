"""Which assets a row uses."""

import random
from fnmatch import fnmatchcase
from types import SimpleNamespace
from unittest import mock

from evalshard.lifecycle.inputs import InputGuard
from evalshard.manifest.rows import Row
from evalshard.model import assets
from evalshard.model.plan import FrozenAsset
from evalshard.support import glob_index


def test_the_index_agrees_with_trying_every_glob():
    chance = random.Random(1)
    globs = {"".join(chance.choices("ab-*?[]!", k=chance.randint(0, 6))) for _ in range(300)}
    index = glob_index.GlobIndex(globs)
    for text in ("".join(chance.choices("ab-[]", k=chance.randint(1, 5))) for _ in range(200)):
        assert set(index.matching(text)) == {glob for glob in globs if fnmatchcase(text, glob)}


def test_a_row_tries_few_of_many_globs(monkeypatch):
    tried = []
    monkeypatch.setattr(glob_index, "fnmatchcase", lambda *both: tried.append(both) or fnmatchcase(*both))
    frozen = {f"a{n}": FrozenAsset(path="a", sha256=str(n), rows=(f"evaluate-*-{n}",)) for n in range(1000)}
    for n in range(1000):
        assert assets.used_by(f"evaluate-x-{n}", frozen) == {f"a{n}": str(n)}
    assert len(tried) < 5000


def test_assets_are_looked_at_after_each_job_and_not_for_each_row(tmp_path):
    (tmp_path / "data").write_text("frozen")
    frozen = assets.freeze({"data": FrozenAsset(path="data", sha256="", rows=("r*",))}, tmp_path, {})
    code = SimpleNamespace(snapshot_sha256="", workdir=str(tmp_path))
    inputs = InputGuard(SimpleNamespace(plan=SimpleNamespace(assets=frozen, code=code)))
    row = Row(id="r1", argv=("true",))
    with mock.patch.object(assets, "measure", wraps=assets.measure) as measure:
        assert not any(inputs.obstacle(row, "pool") for _ in range(2000))
    assert 1 <= measure.call_count < 200
    (tmp_path / "data").write_text("changed")
    inputs.input_changes([SimpleNamespace(row_id="r2", finished_at="")])
    assert "asset data has the digest" in inputs.obstacle(row, "pool").reason
