"""The tables of docs/papers.md."""

from functools import partial

import numpy as np

from domainbed_fair.reporting.comparison import Comparison
from domainbed_fair.reporting.results import Results, estimate_of
from sweep_scripts.tables.packs import Table, Tables, dp_and_accuracy, experiment, mean

SHIFTS = ["Sshift1", "Sshift2", "Dshift", "Hshift"]
DIALS = [(0.0, 0.0), (0.0, 0.5), (0.0, 1.0), (1.2, 0.0), (1.2, 0.5), (1.2, 1.0)]
FCRS_TABLE = {"ERM": "74.5 / 5.8 / 9.9", "LAFTR_FixMatch": "83.9 / 8.2 / 9.3", "FCR": "85.5 / 2.8 / 5.7"}
FEDORAS_TABLE_4 = {  # DP / accuracy
    "ERM": "0.51 / 93.08", "IRM": "0.43 / 92.48", "GroupDRO": "0.55 / 92.55", "Mixup": "0.51 / 93.19",
    "MLDG": "0.51 / 93.39", "CORAL": "0.54 / 93.21", "MMD": "0.50 / 92.34", "DANN": "0.47 / 90.10",
    "CDANN": "0.43 / 91.48", "MBDG": "0.50 / 92.71", "DDG": "0.49 / 92.74", "FEDORA": "0.70 / 93.42",
    "MBDG_FC": "0.53 / 92.48", "DDG_FC": "0.52 / 93.23", "EIIL": "0.64 / 87.78", "FarconVAE": "0.66 / 88.46",
    "FTCS": "0.57 / 80.91", "FATDM": "0.67 / 92.54", "FCR": "0.54 / 83.68",
}  # fmt: skip


def on_fcrs_scale(results: Results, label: str, side: str = "") -> np.ndarray:
    """Accuracy, V_acc and Δodds × trials, averaged over the target domains."""
    acc, variance, gap = (
        np.array([list(results.values(label, env, side + metric).values()) for env in results.envs])
        for metric in ("acc", "v_acc", "eo_diff")
    )
    return np.array([100 * acc, 100 * np.sqrt(variance), 200 * gap]).mean(1)


def means(figures: np.ndarray) -> str:
    return " / ".join(f"{np.mean(trials):.1f}" for trials in figures)


def with_errors(figures: np.ndarray) -> str:
    return " / ".join("{:.1f} ± {:.1f}".format(*estimate_of(trials)) for trials in figures)


def gain(results: Results, label: str, baseline: str, metric: str) -> str:
    middle, low, high, _ = Comparison(results, baseline).difference(label, metric)
    scale, digits = (100, 1) if metric == "acc" else (1, 2)
    return f"{scale * middle:+.{digits}f} ({scale * low:.{digits}f}, {scale * high:.{digits}f})"


def transfer(folder: str, published: dict[str, str]) -> Table:
    results = experiment(folder, "eo_diff")
    yield ["", "Source", "Target", *(["Target in the paper"] if published else [])]
    for label in results.cells:
        source, target = on_fcrs_scale(results, label, "source_"), on_fcrs_scale(results, label)
        yield [label, means(source), with_errors(target), *([published.get(label, "")] if published else [])]


def shapes() -> Table:
    shifted = [experiment("shapes3d", "eo_diff", shift=shift) for shift in SHIFTS]
    yield ["", *SHIFTS, "Mean"]
    for label in shifted[0].cells:
        by_shift = [on_fcrs_scale(results, label) for results in shifted]
        yield [label, *map(means, by_shift), with_errors(np.mean(by_shift, 0))]


def digits() -> Table:
    results = experiment("ccmnist_paper_method")
    yield ["", "DP / accuracy", "T adds to DP", "T adds to accuracy"]
    for without, label in ("ERM", "FEDORA_NoFair"), ("FEDORA_NoT", "FEDORA"):
        yield [without, dp_and_accuracy(results, without), "", ""]
        gains = (gain(results, label, without, metric) for metric in ("dp", "acc"))
        yield [label, dp_and_accuracy(results, label), *gains]


def dialled(dials: list[tuple[float, float]]) -> dict[str, Results]:
    return {
        f"{turn:g}, {drop:g}": experiment("factor_table", covariate_shift=turn, dependence_shift=drop)
        for turn, drop in dials
    }


def factors() -> Table:
    columns = dialled(DIALS)
    yield ["Covariate, dependence shift", *columns]
    for label in columns["0, 0"].cells:
        yield [label, *(dp_and_accuracy(results, label) for results in columns.values())]


def factor_gains() -> Table:
    columns = dialled([(turn, drop) for turn, drop in DIALS if drop != 0.5])
    yield ["Accuracy that T adds", *columns]
    for label in columns["0, 0"].cells:
        if label.split()[0] in ("TrueT", "TrueT_NoFair", "FEDORA", "FEDORA_NoFair"):
            without = "ERM" if "NoFair" in label else "FEDORA_NoT"
            yield [
                f"{label} over {without}",
                *(gain(each, label, without, "acc") for each in columns.values()),
            ]


def frozen_faces() -> Table:
    results = experiment("fairface_frozen")
    yield ["", "DP / accuracy", "EO gap", "AUC_fair", "Balanced accuracy", "In the paper"]
    for label in results.cells:
        yield [
            label,
            dp_and_accuracy(results, label),
            *(f"{mean(results, label, metric):.2f}" for metric in ("eo_diff", "auc_fair")),
            f"{100 * mean(results, label, 'balanced_acc'):.1f}",
            FEDORAS_TABLE_4.get(label, ""),
        ]


TABLES: Tables = {
    "faces": partial(transfer, "utk_fairface", FCRS_TABLE),
    "shapes": shapes,
    "census transfer": partial(transfer, "acs_transfer", {}),
    "factors": factors,
    "what T adds": factor_gains,
    "the paper's method on digits": digits,
    "frozen faces": frozen_faces,
}
