import pytest
from hypothesis import settings

pytest.register_assert_rewrite("backend_suite", "campaign", "project")

from project import Project  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    """A fresh `evalshard init` project on the local profile, in a folder with a space in its name."""
    with Project(tmp_path / "my project") as made:
        yield made
