"""Upgrades the JSON files of saved searches, shards and Spark ML stages.

Format 1 of each has no checksum. It gets that of its content, so that it passes the reader's check.
"""

import json
from collections.abc import Callable
from typing import Any

Record = dict[str, Any]


def upgrade_shards(manifest: Record, checksum: Callable[[Record], str]) -> Record:
    """Return the manifest of saved shards in today's layout."""
    if manifest["format_version"] != 1 or set(manifest) != {"format_version", "partitions"}:
        return manifest
    upgraded = {**manifest, "checksums": {}}
    return {**upgraded, "checksum": checksum(upgraded)}


def upgrade_stage(metadata: Record, checksum: str) -> Record:
    """Return the metadata of a saved stage in today's layout."""
    if metadata["orcaFormatVersion"] != 1:
        return metadata
    return {**metadata, "orcaSha256": checksum}


def upgrade_search(
    record: Record,
    number: int,
    stored_name: Callable[[str], str],
    checksum: Callable[[Record], str],
) -> Record:
    """Return the record of search ``number`` in today's layout.

    Format 1 has ``facts`` in place of the job's identity, and they cannot be converted.
    """
    if record["format_version"] != 1 or "checksum" in record:
        return record
    best_file = None
    if record["best"] is not None:
        best_file = f"search-{number}-trial-{record['best_file']}.ckpt"
    upgraded = {
        "seed": record["facts"]["seed"],
        "facts": record["facts"],
        "job": None,
        "rows": None,
        "has_old_split": True,
        "ended_at": 0,
        "best": record["best"],
        "best_file": best_file,
        "trials": [_upgrade_trial(row, record["rungs"], stored_name) for row in record["trials"]],
    }
    return {**upgraded, "checksum": checksum(upgraded)}


def _upgrade_trial(row: Record, rungs: Record, stored_name: Callable[[str], str]) -> Record:
    """Convert a trial of format 1, which stores a choice by its label and not by its index."""
    params = {}
    for name, value in row["params"].items():
        choices = json.loads(row["distributions"][name])["attributes"].get("choices")
        params[stored_name(name)] = value if choices is None else choices.index(value)
    kept = ("slot", "number", "state", "curve", "score", "seconds", "error")
    return {
        **{key: row[key] for key in kept},
        "computed": None,
        "structure": None,
        "params": params,
        "rungs": rungs.get(str(row["number"]), {}),
    }
