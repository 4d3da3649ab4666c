"""A sweep's finished jobs in one small file, made to be shared: it tells of no row and no folder."""

import json
import lzma
import zlib
from pathlib import Path
from typing import Any

import orjson

from domainbed_fair.lib.files import names_only, without_folders, write_atomically
from domainbed_fair.lib.hashing import digest
from domainbed_fair.records.runs import FORMAT_VERSION, Record, Run, check_format
from domainbed_fair.records.sweep_plan import Plan, damaged_pack, pack_parts

PATH_ARGS = "dataset", "algorithm", "metric"


def read_pack(path: Path) -> tuple[Plan, list[Run]]:
    heading, lines, compressed = pack_parts(path)
    try:
        check_format(heading["format"], path)
        lines = lzma.decompress(compressed) if compressed else lines
        return Plan(**heading["plan"]), [Run.unpacked(orjson.loads(line)) for line in lines.splitlines()]
    except (lzma.LZMAError, orjson.JSONDecodeError, KeyError) as error:
        raise damaged_pack(path) from error


def write_pack(path: Path, plan: Plan, runs: list[Run], samples: bool = False) -> None:
    """Two xz streams, which readers see as one. The first can vouch for the second without unpacking it."""
    compressor, parts, ids = lzma.LZMACompressor(), [], []
    for run in runs:
        stored = run.packed(samples)
        stored["header"] = _shareable(stored["header"])
        ids.append(stored["header"]["job"])
        parts.append(compressor.compress(orjson.dumps(stored, option=orjson.OPT_APPEND_NEWLINE)))
    body = b"".join(parts) + compressor.flush()
    portable = plan.portable({run.id for run in runs})
    portable["skipped"] = [skip | {"reason": without_folders(skip["reason"])} for skip in plan.skipped]
    heading = {"format": FORMAT_VERSION, "plan": portable, "jobs": ids, "crc32": zlib.crc32(body)}
    write_atomically(path, lzma.compress(orjson.dumps(heading, option=orjson.OPT_APPEND_NEWLINE)) + body)


def shared_id(job: str) -> str:
    """DomainBed's records have no id but their folder and arguments."""
    return job if job.isalnum() else digest(job)[:16]


def _shareable(header: Record) -> Record:
    args: dict[str, Any] = {
        name: names_only(value) if name in PATH_ARGS else value for name, value in header["args"].items()
    }
    cleaned = {"args": args, "job": shared_id(header["job"]), "hparams": names_only(header["hparams"])}
    overrides = json.loads(args.get("hparams") or "{}")
    if names_only(overrides) != overrides:  # two files of one name must stay two rows
        cleaned["overrides_digest"] = digest(args["hparams"])
        args["hparams"] = json.dumps(names_only(overrides), sort_keys=True)
    if "caveats" in header:
        cleaned["caveats"] = [without_folders(caveat) for caveat in header["caveats"]]
    return header | cleaned
