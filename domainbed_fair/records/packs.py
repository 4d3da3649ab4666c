"""A sweep's finished jobs in one small file, made to be shared."""

import lzma
from pathlib import Path

import orjson

from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import replacing
from domainbed_fair.records.runs import FORMAT_VERSION, Run, check_format
from domainbed_fair.records.sweep_plan import Plan


def read_pack(path: Path) -> tuple[Plan, list[Run]]:
    try:
        with lzma.open(path) as file:
            heading = orjson.loads(file.readline())
            check_format(heading["format"], path)
            return Plan(**heading["plan"]), [Run.unpacked(orjson.loads(line)) for line in file]
    except (lzma.LZMAError, EOFError, orjson.JSONDecodeError, KeyError) as error:
        raise UserError(f"{path} is not a whole pack: {error}") from error


def write_pack(path: Path, plan: Plan, runs: list[Run]) -> None:
    finished = [run.id for run in runs]
    heading = {"format": FORMAT_VERSION, "plan": plan.portable(set(finished)), "jobs": finished}
    with replacing(path) as scratch, lzma.open(scratch, "wb") as file:
        file.write(orjson.dumps(heading, option=orjson.OPT_APPEND_NEWLINE))
        for run in runs:
            file.write(orjson.dumps(run.packed(), option=orjson.OPT_APPEND_NEWLINE))
