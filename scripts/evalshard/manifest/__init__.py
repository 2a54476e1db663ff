"""One reader for each manifest form; all of them give the same `Row`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalshard import documents
from evalshard.errors import Refusal
from evalshard.manifest import graph, native, roboclaws, sheet
from evalshard.manifest.forms import Provider
from evalshard.manifest.model import Manifest, Row

RESULTS_SCHEMA = "evalshard_results_v1"


def read_manifest(path: Path, data: bytes, providers: Mapping[str, Provider]) -> Manifest:
    suffix = path.suffix.lower()
    if suffix not in (".yaml", ".yml", ".json", ".csv", ".tsv"):
        raise Refusal(f"{path}: a manifest is a .yaml, .yml, .json, .csv or .tsv file; save it as one of these")
    document, places = sheet.read_sheet(data, path) if suffix in (".csv", ".tsv") else (documents.parse(data, path), [])
    schema = document.get("schema") if isinstance(document, dict) else None
    if schema == RESULTS_SCHEMA:
        raise Refusal(f"{path} holds the results of another run; give its source, which is kept under ops/source/")
    if schema == roboclaws.SCHEMA and suffix == ".json":
        document = json.loads(data)
        manifest = Manifest(path, data, "roboclaws", document, roboclaws.read_rows(document, path, providers))
    else:
        manifest = Manifest(path, data, "native", document, native.read_rows(document, path, providers, places))
    graph.validate(manifest.rows, path)
    return manifest


def scoped_document(manifest: Manifest, rows: list[Row], output_dir: str) -> dict[str, Any]:
    """A manifest of its own that differs from the source only in output paths, selection and counts."""
    if manifest.kind == "roboclaws":
        return roboclaws.scoped(manifest.document, rows, output_dir)
    return manifest.document | {"selected": [row.id for row in rows if row.selection == "selected"]}
