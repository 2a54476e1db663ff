"""What the page says of curves, failures and episodes, without a browser."""

import pytest

from evalshard.manifest.table import Table
from evalshard.report import log_text, samples
from evalshard.report.causes import _pattern
from evalshard.report.trend import Course
from evalshard.scores.table import arrange
from scores.made import cells_of, score


@pytest.mark.parametrize(
    ("values", "more", "verdict"),
    [
        ([0.2, 0.3, 0.4, 0.5, 0.6], {"n": 1000}, "Improving"),
        ([0.2, 0.4, 0.5, 0.6, 0.605], {"n": 1000}, "Improved, then no clear gain"),
        ([0.2, 0.4, 0.7, 0.6, 0.5], {"n": 1000}, "Past its peak"),
        ([0.6, 0.5, 0.4], {"n": 1000}, "Getting worse"),
        ([0.6, 0.5, 0.4], {"metric": "loss", "stderr": 0.01}, "Improving"),
        ([0.4, 0.5, 0.6], {"n": 10}, "No clear change"),
        ([0.4, 0.5, 0.6], {}, "Ends better"),
    ],
)
def test_a_trend_claims_only_what_its_test_shows(values, more, verdict):
    entries = [(f"r{step}", {"step": str(step)}, score(value, **more)) for step, value in enumerate(values)]
    (curve,) = arrange(cells_of(*entries), Table(x="step"), ["step"]).curves
    assert Course(curve.points).trend("step").verdict == verdict


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("Error code: 401 - no", "Error code: 429 - no", False),
        ("HTTPError: 502 Server Error", "HTTPError: 503 Server Error", False),
        ("OSError: [Errno 5] x", "OSError: [Errno 28] x", False),
        ("nan at step 450 of r1", "nan at step 512 of r2", True),
        ("<Model at 0x7f3a> took 1.5 s", "<Model at 0x7f9b> took 20 s", True),
    ],
)
def test_a_status_tells_errors_apart_and_other_numbers_do_not(one, other, alike):
    assert (_pattern(one, "r1") == _pattern(other, "r2")) == alike


def test_the_telling_line_is_an_error_in_either_log():
    logs = {"stderr.log": "UserWarning: cannot find apex\n", "stdout.log": "FATAL: bad checkpoint\nbye\n"}
    assert log_text.telling_line(logs) == ("stdout.log", "FATAL: bad checkpoint")


def test_episodes_are_ordered_by_the_outcome_in_their_names():
    names = ["ep=10--success=True.mp4", "ep=2--success=True.mp4", "ep=11--success=False.mp4", "failsafe.png"]
    assert [(file.name, file.outcome) for file in samples.files_of(names, ())] == [
        (names[2], "failed"),
        (names[3], ""),
        (names[1], "passed"),
        (names[0], "passed"),
    ]
