"""What a transformation model does, for people to look at: picture grids, or a before-and-after table."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from domainbed_fair.data.batches import Batch, Rows
from domainbed_fair.generators.reader import balanced_cells
from domainbed_fair.generators.transformation import StyleTransformation
from domainbed_fair.lib import outputs
from domainbed_fair.lib.escaping import write_csv
from domainbed_fair.lib.files import replacing
from domainbed_fair.lib.outputs import GRID_GAP, GRID_GROUND, GRID_HEADING, GRID_STEP
from domainbed_fair.records.job_folders import SAMPLE_PICTURES, SAMPLE_ROWS

CELL = GRID_STEP - GRID_GAP  # pixels
FACTORS = "factors.png"


def transformation_of(algorithm: nn.Module) -> StyleTransformation | None:
    return next((module for module in algorithm.children() if isinstance(module, StyleTransformation)), None)


def check_samples(folder: Path, is_table: bool, inputs: Sequence[Path]) -> None:
    if is_table:
        outputs.check(folder / SAMPLE_ROWS, outputs.SAMPLE_ROWS, inputs)
    else:
        outputs.check(folder / SAMPLE_PICTURES, outputs.SAMPLE_PICTURES, inputs)


@torch.no_grad()
def save_samples(
    algorithm: nn.Module, train: Rows, groups: Sequence[str], folder: Path, count: int = 8
) -> Path | None:
    """The paper's Figure 3, or its counterpart for a table. Nothing, if the algorithm has no T."""
    model = transformation_of(algorithm)
    if model is None:
        return None
    real = _examples(model, train, count)
    rebuilt = model.compose(real.x, real.x, model.encode_style(real.x))
    if model.data.is_table:
        new_x, new_z = model(real.x, real.z)
        versions = {"original": (real.x, real.z), "rebuilt": (rebuilt, real.z), "transformed": (new_x, new_z)}
        values = {name: model.data.encoding.decode(x.cpu().numpy()) for name, (x, _) in versions.items()}
        columns = list(values["original"])[:30]
        rows = [
            [row + 1, name, groups[int(z[row])], *(values[name][column][row] for column in columns)]
            for row in range(count)
            for name, (_, z) in versions.items()
        ]
        write_csv(folder / SAMPLE_ROWS, ["row", "version", "group", *columns], rows)
        return folder / SAMPLE_ROWS
    drawn = [("random s, a", model(real.x, real.z)[0]) for _ in range(5)]
    return _save_grid([("original", real.x), ("reconstruction", rebuilt), *drawn], folder / SAMPLE_PICTURES)


@torch.no_grad()
def save_factor_swaps(model: StyleTransformation, train: Rows, folder: Path, count: int = 8) -> Path:
    """The paper's Figure 4: each output has the c, a and s of three different inputs."""
    semantic, sensitive, style = _examples(model, train, 3 * count).x.chunk(3)
    output = model.compose(semantic, sensitive, model.encode_style(style))
    columns = [("semantic c", semantic), ("sensitive a", sensitive), ("style s", style), ("output", output)]
    return _save_grid(columns, folder / FACTORS)


def _examples(model: StyleTransformation, train: Rows, count: int) -> Batch:
    return train.take(balanced_cells(train, model.data).draw_evenly(count))


def _save_grid(columns: Sequence[tuple[str, Tensor]], path: Path) -> Path:
    step, heading = GRID_STEP, GRID_HEADING
    page = Image.new(
        "RGB", (len(columns) * step + GRID_GAP, len(columns[0][1]) * step + heading), GRID_GROUND
    )
    for column, (title, images) in enumerate(columns):
        left = column * step + GRID_GAP
        ImageDraw.Draw(page).text((left + CELL // 2, heading // 2), title, "black", anchor="mm")
        for row, pixels in enumerate((images.permute(0, 2, 3, 1) * 255).round().byte().cpu().numpy()):
            resampling = Image.Resampling.NEAREST if len(pixels) < CELL / 2 else Image.Resampling.BILINEAR
            page.paste(Image.fromarray(pixels).resize((CELL, CELL), resampling), (left, heading + row * step))
    with replacing(path) as scratch:
        page.save(scratch, "PNG")
    return path
