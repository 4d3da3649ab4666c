"""Print the tables of docs/papers.md, from the packs in results/."""

import numpy as np
from levels import table

from domainbed_fair.model_selection import Criterion
from domainbed_fair.reporting.comparison import Comparison
from domainbed_fair.reporting.results import AVERAGE, collect, estimate_of

BY_ODDS = Criterion(fairness_metric="eo_diff")
SHIFTS = ["Sshift1", "Sshift2", "Dshift", "Hshift"]
DIALS = [(0, 0), (0, 0.5), (0, 1), (1.2, 0), (1.2, 0.5), (1.2, 1)]
FCRS_TABLE = {"ERM": "74.5 / 5.8 / 9.9", "LAFTR_FixMatch": "83.9 / 8.2 / 9.3", "FCR": "85.5 / 2.8 / 5.7"}
FEDORAS_TABLE_4 = {  # DP / accuracy
    "ERM": "0.51 / 93.08", "IRM": "0.43 / 92.48", "GroupDRO": "0.55 / 92.55", "Mixup": "0.51 / 93.19",
    "MLDG": "0.51 / 93.39", "CORAL": "0.54 / 93.21", "MMD": "0.50 / 92.34", "DANN": "0.47 / 90.10",
    "CDANN": "0.43 / 91.48", "MBDG": "0.50 / 92.71", "DDG": "0.49 / 92.74", "FEDORA": "0.70 / 93.42",
    "MBDG_FC": "0.53 / 92.48", "DDG_FC": "0.52 / 93.23", "EIIL": "0.64 / 87.78", "FarconVAE": "0.66 / 88.46",
    "FTCS": "0.57 / 80.91", "FATDM": "0.67 / 92.54", "FCR": "0.54 / 83.68",
}  # fmt: skip


def experiments(name, criterion=None):
    ((_, found),) = collect(f"results/{name}", criterion or Criterion())
    return [results for results in found if results.rule == "training_domain"]


def with_setting(found, **settings):
    return next(
        each for each in found if settings.items() <= each.experiment.example.header["hparams"].items()
    )


def on_fcrs_scale(results, label, side=""):
    """Accuracy, V_acc and Δodds × trials, averaged over the target domains."""
    acc, variance, gap = (
        np.array([list(results.values(label, env, side + metric).values()) for env in results.envs])
        for metric in ("acc", "v_acc", "eo_diff")
    )
    return np.array([100 * acc, 100 * np.sqrt(variance), 200 * gap]).mean(1)


def means(figures):
    return " / ".join(f"{np.mean(trials):.1f}" for trials in figures)


def with_errors(figures):
    return " / ".join("{:.1f} ± {:.1f}".format(*estimate_of(trials)) for trials in figures)


def dp_and_accuracy(results, label):
    dp, acc = (results.estimate(label, AVERAGE, metric).mean for metric in ("dp", "acc"))
    return f"{dp:.2f} / {100 * acc:.1f}"


def gain(results, label, baseline, metric):
    mean, low, high, _ = Comparison(results, baseline).difference(label, metric)
    scale, digits = (100, 1) if metric == "acc" else (1, 2)
    return f"{scale * mean:+.{digits}f} ({scale * low:.{digits}f}, {scale * high:.{digits}f})"


def transfer(name, published):
    (results,) = experiments(name, BY_ODDS)
    rows = [
        [label, means(on_fcrs_scale(results, label, "source_")), with_errors(on_fcrs_scale(results, label))]
        + ([published.get(label, "")] if published else [])
        for label in results.cells
    ]
    table(["", "Source", "Target", *(["Target in the paper"] if published else [])], rows)


def shapes():
    found, rows = experiments("shapes3d", BY_ODDS), []
    for label in found[0].cells:
        by_shift = [on_fcrs_scale(with_setting(found, shift=shift), label) for shift in SHIFTS]
        rows.append([label, *map(means, by_shift), with_errors(np.mean(by_shift, 0))])
    table(["", *SHIFTS, "Mean"], rows)


def digits():
    (results,) = experiments("ccmnist_paper_method")
    pairs, rows = {"FEDORA_NoFair": "ERM", "FEDORA": "FEDORA_NoT"}, []
    for label in "ERM", "FEDORA_NoFair", "FEDORA_NoT", "FEDORA":
        gains = [
            gain(results, label, pairs[label], metric) if label in pairs else "" for metric in ("dp", "acc")
        ]
        rows.append([label, dp_and_accuracy(results, label), *gains])
    table(["", "DP / accuracy", "T adds to DP", "T adds to accuracy"], rows)


def factors():
    found = experiments("factor_table")
    dialled = [with_setting(found, covariate_shift=turn, dependence_shift=drop) for turn, drop in DIALS]
    titles = [f"{turn}, {drop}" for turn, drop in DIALS]
    rows = [[label, *(dp_and_accuracy(each, label) for each in dialled)] for label in dialled[0].cells]
    table(["Covariate, dependence shift", *titles], rows)
    corners = [0, 2, 3, 5]
    rows = [
        [f"{label} over {baseline}", *(gain(dialled[corner], label, baseline, "acc") for corner in corners)]
        for label in dialled[0].cells
        if label.startswith(("TrueT", "FEDORA_NoFair", "FEDORA ")) or label == "FEDORA"
        for baseline in ["ERM" if "NoFair" in label else "FEDORA_NoT"]
    ]
    table(["Accuracy that T adds", *(titles[corner] for corner in corners)], rows)


def frozen_faces():
    (results,) = experiments("fairface_frozen")
    rows = [
        [
            label,
            dp_and_accuracy(results, label),
            *(f"{results.estimate(label, AVERAGE, metric).mean:.2f}" for metric in ("eo_diff", "auc_fair")),
            f"{100 * results.estimate(label, AVERAGE, 'balanced_acc').mean:.1f}",
            FEDORAS_TABLE_4.get(label, ""),
        ]
        for label in results.cells
    ]
    table(["", "DP / accuracy", "EO gap", "AUC_fair", "Balanced accuracy", "In the paper"], rows)


def main():
    transfer("utk_fairface", FCRS_TABLE)
    shapes()
    transfer("acs_transfer", {})
    factors()
    digits()
    frozen_faces()


if __name__ == "__main__":
    main()
