"""Where everything is in a run folder."""

from pathlib import Path


class Layout:
    def __init__(self, root: Path, code: int = 0) -> None:
        """`code` is the revision whose snapshot and listing are meant."""
        self.root = root
        self.merged = root / "eval_harness.json"
        self.markdown = root / "eval_harness.md"
        self.html = root / "report.html"
        self.scores = root / "scores.csv"
        self.rows = root / "rows"
        self.ops = root / "ops"
        self.plan = self.ops / "plan.json"
        self.ledger = self.ops / "task-receipts.jsonl"
        self.collection = self.ops / "collection.json"
        self.site = self.ops / "site.json"
        self.lock = self.ops / "driver.lock"
        self.driver_log = self.ops / "driver.log"
        self.displaced = self.ops / "displaced"
        self.state_dirs = self.ops / "state"
        self.attempts = self.ops / "attempts"
        self.inputs = self.ops / "inputs"
        self.revisions = self.ops / "revisions"
        self.source = self.revisions / str(code) if code else self.ops / "source"
        self.frozen_rows = self.source / "rows.json"
        self.scoped_manifest = self.source / "scoped-manifest.json"
        self.snapshot = self.source / "code"
        self.code_listing = self.source / "code.json"
        # Exists while the snapshot may share files with other runs.
        self.resting = self.source / "resting"
        # Joining paths is slow, and these are asked for again and again.
        self._attempt_folders: dict[tuple[str, int], Path] = {}
        self._rows_folders: dict[tuple[str, int], Path] = {}

    @property
    def is_begun(self) -> bool:
        """Whether a run has started here. Attempts without a plan count, so that a damaged run is not overwritten."""
        return self.plan.exists() or self.attempts.exists()

    def of_code(self, revision: int) -> "Layout":
        return Layout(self.root, revision)

    def revision(self, number: int) -> Path:
        return self.revisions / f"{number}.json"

    def manifest(self, name: str) -> Path:
        return self.ops / "source" / "manifest" / name

    def latest_manifest(self, name: str) -> Path:
        """A copy of the manifest with all edits so far. It is no evidence, since the revisions hold those."""
        return self.revisions / "manifest" / name

    def spec(self, shard: str, attempt: int) -> Path:
        return self.ops / "manifests" / f"{shard}.{attempt}.json"

    def rendered(self, shard: str, attempt: int, suffix: str) -> Path:
        return self.ops / "yaml" / f"{shard}.{attempt}{suffix}"

    def attempt(self, shard: str, attempt: int) -> Path:
        if (shard, attempt) not in self._attempt_folders:
            self._attempt_folders[shard, attempt] = self.attempts / f"{shard}.{attempt}"
        return self._attempt_folders[shard, attempt]

    def job_log(self, shard: str, attempt: int) -> Path:
        return self.attempt(shard, attempt) / "task.log"

    def driver_marker(self, shard: str, attempt: int) -> Path:
        return self.attempt(shard, attempt) / "driver-marker.json"

    def attempt_rows(self, shard: str, attempt: int) -> Path:
        if (shard, attempt) not in self._rows_folders:
            self._rows_folders[shard, attempt] = self.attempt(shard, attempt) / "rows"
        return self._rows_folders[shard, attempt]

    def views(self, attempt_name: str) -> Path:
        """Where a shard reads the producers whose own folders hold more than they recorded."""
        return self.ops / "views" / attempt_name / self.rows.name

    def kept_scores(self, shard: str, attempt: int) -> Path:
        return self.ops / "scores" / f"{shard}.{attempt}.msgpack"

    def marker(self, shard: str) -> Path:
        return self.ops / "markers" / f"{shard}.json"

    def collected(self, shard: str) -> Path:
        return self.ops / "collected" / shard

    def results(self, shard: str) -> Path:
        return self.collected(shard) / "results.jsonl"

    def rule_log(self, shard: str) -> Path:
        return self.ops / "logs" / f"{shard}.log"

    def shard_lock(self, shard: str) -> Path:
        return self.ops / "logs" / f"{shard}.lock"

    def relative(self, path: Path | str) -> str:
        # Comparing text is many times quicker than `relative_to`, and this is called several times for each row.
        if isinstance(path, Path) and str(path).startswith(prefix := f"{self.root}/"):
            return str(path).removeprefix(prefix)
        return str(Path(path).relative_to(self.root))
