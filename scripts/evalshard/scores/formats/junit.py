"""JUnit XML. Only the test cases count, since the totals in the headers can disagree with them."""

from collections import Counter

from evalshard.scores.model import FileScores, ResultFile, Score, error_of_share, numbered

# By precedence: a case that was skipped and whose teardown broke is an error.
_ENDINGS = {"failure": "failed", "error": "errors", "skipped": "skipped"}
# GoogleTest and CTest mark a disabled case with its `status` alone.
_NOT_RUN = ("notrun", "disabled")


def read(source: ResultFile) -> FileScores | None:
    if source.first != b"<" or b"testsuite" not in source.head.replace(b"\0", b""):
        return None
    from defusedxml.ElementTree import fromstring

    root = fromstring(source.content())
    if root.tag.rpartition("}")[2] not in ("testsuites", "testsuite"):
        return None
    cases = []
    for case in root.iterfind(".//{*}testcase"):
        inside = {child.tag.rpartition("}")[2] for child in case}
        default_ending = "skipped" if case.get("status") in _NOT_RUN else "passed"
        ending = next((ending for tag, ending in _ENDINGS.items() if tag in inside), default_ending)
        cases.append((f"{case.get('classname', '')}::{case.get('name', '')}", ending))
    counts = Counter(ending for _, ending in cases)
    n = len(cases) - counts["skipped"]
    if not n:
        return FileScores(scores=[])
    rate = counts["passed"] / n
    ran = ((name, float(ending == "passed")) for name, ending in cases if ending != "skipped")
    pass_rate = Score(
        task="",
        metric="pass_rate",
        value=rate,
        stderr=error_of_share(counts["passed"], n),
        n=n,
        planned=len(cases),
        merge="weighted",
        better="higher",
        range=(0, 1),
        is_rate=True,
        samples=numbered(ran) if source.wants_samples else None,
    )
    totals = [
        Score(task="", metric=ending, value=float(counts[ending]), merge="sum", better="neither")
        for ending in ("passed", *_ENDINGS.values())
    ]
    return FileScores(scores=[pass_rate, *totals])
