import pytest

from campaign import SLOTS, on_a_lab


@pytest.mark.kubernetes
@pytest.mark.timeout(1200)
def test_random_kills_lose_repeat_and_leak_nothing(site, tmp_path):
    def make(number):
        project = site.project(tmp_path / str(number))
        project.configure(max_active=SLOTS)
        return project

    on_a_lab(make)
