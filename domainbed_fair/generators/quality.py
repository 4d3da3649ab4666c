"""Does a transformation model do what it promises? A probe that it never met decides."""

from typing import Any

import torch
from torch import Tensor

from domainbed_fair import losses
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.generators.reader import Reader, Reading, balanced_cells, weight_decay
from domainbed_fair.optim.optimization import adam, descend, set_rate

CHECKS = {
    "group_read": "z' is read from x'",
    "label_read": "y is read from x'",
    "label_kept": "the probe's label is kept",
    "style_changes_domain": "a new s changes the domain",
    "style_keeps_group": "z is read after a new s",
    "rarest_group_share": "the rarest z' has",
}
ROWS_MEASURED = 2000
PROBE_RATE, MOST_PROBE_STEPS = 2e-3, 3000
SLACK = 0.05  # how much worse the probe may read a sample than a real input
LABELS_KEPT = 0.9
SHARE_OF_IDEAL = 0.8  # of the domains changed, and of an even share for the rarest group


def assess(model: Any, train: Rows, data: DataInfo, draws_groups: bool) -> dict[str, Any]:
    """Train the probe on four fifths of the real rows, and measure on samples made from the others."""
    order = torch.randperm(len(train), device=train.device)
    measured = order[: min(len(train) // 5 + 1, ROWS_MEASURED)]
    probe = _train_probe(
        train.subset(order[len(measured) :]), data, model.width, model.hparams["pretrain_steps"]
    )
    with torch.no_grad():
        parts = [_compare(model, probe, train, part) for part in measured.split(4 * model.batch_size)]
    means = {name: torch.cat([part[name] for part in parts]).float().mean(0) for name in parts[0]}
    figures: dict[str, Any] = {name: value.tolist() for name, value in means.items()}
    present = torch.as_tensor(data.cell_counts.sum((0, 1)) > 0)
    figures["rarest_group_share"] = float(means["group_shares"].cpu()[present].min())
    # No sample can be read better than a real input, so most bars follow the probe's own accuracy.
    chance = 1 / data.num_domains
    bars = {
        "group_read": figures["probe_group_accuracy"] - SLACK,
        "label_read": figures["probe_label_accuracy"] - SLACK,
        "label_kept": LABELS_KEPT,
        "style_changes_domain": SHARE_OF_IDEAL * max(figures["probe_domain_accuracy"] - chance, 0),
        "style_keeps_group": figures["probe_group_accuracy"] - SLACK,
        "rarest_group_share": SHARE_OF_IDEAL / int(present.sum()) if draws_groups else 0,
    }
    failed = [name for name, bar in bars.items() if figures[name] < bar]
    details = "; ".join(f"{text} {figures[name]:.1%}" for name, text in CHECKS.items())
    shortfalls = "; ".join(f"{CHECKS[name]} under {bars[name]:.0%}" for name in failed)
    verdict = f"T FAILS its quality checks ({shortfalls})" if failed else "T passes its quality checks"
    return figures | {"failed": failed, "summary": f"{verdict}: {details}."}


def _train_probe(train: Rows, data: DataInfo, width: int, steps: int) -> Reader:
    cells = balanced_cells(train, data)
    probe = Reader(data, 2 * width).to(train.device)
    optimizer = adam([probe], lr=PROBE_RATE, weight_decay=weight_decay(data))
    steps = min(steps // 2 if data.is_table else steps, MOST_PROBE_STEPS)
    for step in range(steps):
        set_rate([optimizer], PROBE_RATE * (1 - step / steps))
        batch = train.take(cells.draw_evenly(128 if data.is_table else 64))
        descend(optimizer, probe(batch.x).loss(batch))
    return probe.eval()


def _compare(model: Any, probe: Reader, train: Rows, positions: Tensor) -> dict[str, Tensor]:
    real = train.take(positions)
    samples, new_z = model(real.x, real.z)
    restyled = model.compose(real.x, real.x, model.style.draw(real.x))
    seen, sample, style = (
        Reading(*(logits.argmax(1) for logits in probe(x))) for x in (real.x, samples, restyled)
    )
    return {
        "group_read": sample.z == new_z,
        "label_read": sample.y == real.y,
        "label_kept": sample.y == seen.y,
        "style_changes_domain": style.domain != seen.domain,
        "style_keeps_group": style.z == real.z,
        "group_shares": losses.indicator(new_z, probe.sizes[2]),
        "probe_domain_accuracy": seen.domain == real.domain,
        "probe_label_accuracy": seen.y == real.y,
        "probe_group_accuracy": seen.z == real.z,
    }
