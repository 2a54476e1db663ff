import pytest

pytest.register_assert_rewrite("gates.staged")

from gates.staged import Staged  # noqa: E402


@pytest.fixture
def fresh(tmp_path):
    """Committed, and through no gate."""
    return Staged.new(tmp_path / "my project")


@pytest.fixture(scope="session")
def piloted_once(tmp_path_factory):
    project = Staged.new(tmp_path_factory.mktemp("piloted") / "my project")
    project.call("preflight")
    project.said = {stage: project.run(stage=stage) for stage in ("smoke", "pilot")}
    return project


@pytest.fixture(scope="session")
def finished_once(tmp_path_factory, piloted_once):
    project = piloted_once.copy(tmp_path_factory.mktemp("finished") / "my project")
    project.call("approve", "--yes", "--by", "the owner")
    project.run(stage="formal")
    return project


@pytest.fixture
def piloted(tmp_path, piloted_once):
    """Through preflight, smoke and pilot."""
    return piloted_once.copy(tmp_path / "my project")


@pytest.fixture
def finished(tmp_path, finished_once):
    """With an approved formal run that passed."""
    return finished_once.copy(tmp_path / "my project")
