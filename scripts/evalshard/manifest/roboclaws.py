"""Reads a Roboclaws eval_harness.json, and derives its scoped form. Keys we do not know are kept."""

import re
from pathlib import Path
from typing import Any

from msgspec import Struct

from evalshard import documents
from evalshard.errors import Refusal
from evalshard.manifest.forms import Resources
from evalshard.manifest.model import Call, Row
from evalshard.worker import slots

SCHEMA = "roboclaws_eval_harness_manifest_v1"
PROVIDER_ENV = {
    "codex-responses": ("CODEX_RESPONSES_BASE_URL", "CODEX_RESPONSES_API_KEY", "CODEX_RESPONSES_MODEL"),
    "mimo-responses": ("MIMO_RESPONSES_BASE_URL", "MIMO_RESPONSES_API_KEY", "MIMO_RESPONSES_MODEL"),
    "kimi-openai-chat": ("KIMI_OPENAI_BASE_URL", "KIMI_API_KEY"),
    "minimax-responses": ("MM_BASE_URL", "MM_API_KEY"),
}
_REFERENCE = re.compile(r"\$\{([^{}:]+):[^{}]+\}")


class HarnessRow(Struct, frozen=True, kw_only=True):
    row_id: str
    command: tuple[str, ...]
    axes: dict[str, Any] = {}
    selected: bool = True
    status: str = "not_run"
    requirement: str = "required"
    execution_requirements: tuple[str, ...] = ()
    provider_network_scope: str = ""
    allowed_execution_targets: tuple[str, ...] = ()
    depends_on: tuple[str, ...] = ()
    timeout_s: float = 0
    concurrency_group: str = ""
    scene_group: str = ""
    row_dir: str = ""


class HarnessManifest(Struct, frozen=True, kw_only=True):
    """The keys of a Roboclaws eval_harness.json that evalshard reads. All others are kept as they are."""

    schema: str
    output_dir: str
    rows: tuple[HarnessRow, ...]
    profile: str = ""
    runtime_map_prior: str = ""


def read_rows(document: dict[str, Any], path: Path) -> list[Row]:
    listed = document.get("rows")
    head = documents.convert(
        document | {"rows": ()} if isinstance(listed, list) else document, HarnessManifest, str(path)
    )
    if not head.output_dir.strip("./"):
        raise Refusal(f"{path}: `output_dir` must name a folder")
    sources = [
        documents.convert(
            raw, HarnessRow, f"{path}: row {raw.get('row_id', number) if isinstance(raw, dict) else number}"
        )
        for number, raw in enumerate(document["rows"], 1)
    ]
    row_ids = {source.row_id for source in sources}
    return [_row(source, head, row_ids) for source in sources]


def _under(folder: str) -> str:
    """Matches the folder where it is the start of a path."""
    return rf"(?<![\w./-]){re.escape(folder.rstrip('/'))}(?![\w.-])"


def _row(source: HarnessRow, head: HarnessManifest, row_ids: set[str]) -> Row:
    # Suites write beside row_dir, under output_dir, so both move into the attempt's own folder.
    outputs = re.compile(
        f"{_under(source.row_dir or f'{head.output_dir}/rows/{source.row_id}')}|{_under(head.output_dir)}"
    )
    producers = list(source.depends_on)

    def refer(match: re.Match[str]) -> str:
        if match[1] not in row_ids:
            return match[0]
        if match[1] not in producers:
            producers.append(match[1])
        return slots.slot(match[0])

    def relocate(argument: str) -> str:
        if head.runtime_map_prior and argument.startswith("runtime_map_prior=${"):
            return f"runtime_map_prior={head.runtime_map_prior}"
        return _REFERENCE.sub(refer, outputs.sub(slots.slot(slots.ROW_DIR), argument))

    argv = tuple(map(relocate, source.command))
    profile = str(source.axes.get("provider_profile") or "")
    placed = bool(source.provider_network_scope and source.allowed_execution_targets)
    call = Call(
        name=profile,
        targets=source.allowed_execution_targets,
        env=PROVIDER_ENV.get(profile, ()),
        external=source.provider_network_scope != "internal",
    )
    return Row(
        id=source.row_id,
        argv=argv,
        axes={axis: str(value) for axis, value in source.axes.items()},
        depends_on=tuple(producers),
        needs=source.execution_requirements,
        scene=source.scene_group or str(source.axes.get("world") or ""),
        resources=Resources(gpus=1) if "gpu" in source.execution_requirements else None,
        timeout_s=source.timeout_s,
        provider=call if profile else None,
        concurrency_group=source.concurrency_group,
        optional=source.requirement == "optional",
        selection=_selection(source),
        unrunnable=""
        if placed or not profile
        else f"provider {profile} lacks provider_network_scope or allowed_execution_targets; regenerate the manifest",
    )


def _selection(source: HarnessRow) -> Any:
    if source.status == "out_of_scope":
        return "out_of_scope"
    return "selected" if source.selected and source.status != "skipped_by_budget" else "unselected"


def scoped(document: dict[str, Any], rows: list[Row], output_dir: str) -> dict[str, Any]:
    """The document with only its output paths, selection and counts changed."""
    old = re.compile(_under(document["output_dir"]))

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: move(item) for key, item in value.items()}
        if isinstance(value, list):
            return [move(item) for item in value]
        return old.sub(lambda _: output_dir, value) if isinstance(value, str) else value

    derived: dict[str, Any] = move(document)
    for raw, row in zip(derived["rows"], rows, strict=True):
        if row.selection == "out_of_scope":
            raw.update(selected=False, status="out_of_scope")
    chosen = [raw for raw in derived["rows"] if raw.get("selected", True)]
    counts = {
        "selected_row_count": len(chosen),
        "required_row_count": sum(raw.get("requirement") != "optional" for raw in chosen),
        "optional_row_count": sum(raw.get("requirement") == "optional" for raw in chosen),
        "budget_skipped_count": sum(raw.get("status") == "skipped_by_budget" for raw in chosen),
        "eval_suite_row_count": sum(raw.get("row_kind") == "eval_suite" for raw in chosen),
        "live_agent_eval_row_count": sum(raw.get("row_kind") == "live_agent_eval" for raw in chosen),
    }
    summary = derived.get("summary", {})
    summary.update({key: value for key, value in counts.items() if key in summary})
    return derived
