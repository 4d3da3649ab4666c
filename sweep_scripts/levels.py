"""Print the tables of docs/levels.md, from the sweeps of levels.sh and its two companions."""

import numpy as np

from domainbed_fair.model_selection import Criterion
from domainbed_fair.reporting import levels
from domainbed_fair.reporting.results import AVERAGE, collect

TABLES = ["Adult", "ACSIncomeSample", "CensusKDD", "NYSF2014", "ACSExcerpts", "ATUS_industry", "ATUS_state"]
MANY_DOMAINS = ["ACSIncome", "ACSIncomeSample", "CensusKDD", "ATUS_industry", "ATUS_state"]
ABLATIONS = ["InSampleScores", "PooledLevel", "OneMember", "OtherPenalty"]
PARITY, ODDS = "demographic_parity", "equalized_odds"


class Sweep:
    def __init__(self, name, task="domain_generalization"):
        ((_, all_results),) = collect(f"results/levels/{name}", Criterion())
        self.results = next(results for results in all_results if results.experiment.task == task)

    def rows(self, algorithm, notion=PARITY):
        found = ((label, runs[0]) for label, runs in self.results.experiment.rows.items())
        return [
            label
            for label, run in found
            if run.algorithm == algorithm and run.header["hparams"].get("fair_notion", PARITY) == notion
        ]

    def mean(self, label, metric):
        return self.results.estimate(label, AVERAGE, metric).mean

    def curve(self, label, metric):
        return levels.curve(self.results, label, metric)

    def accuracy_at(self, label, metric, ratio):
        """On the curve of all levels, where it first reaches the ratio. NaN if it never does."""
        ratios, accuracies = np.maximum.accumulate(self.curve(label, metric)), self.curve(label, "acc")
        first = np.unique(ratios, return_index=True)[1]
        return np.interp(ratio, ratios[first], accuracies[first], right=np.nan)

    def at_level(self, label, level, metric):
        """Accuracy, ratio, and the shares of domains: within reach, not clearly below, and one or said."""
        choices = self.results.selected(label)
        acc, ratio, high = (
            np.array([levels.at_levels(choice, name, [level])[0] for choice in choices])
            for name in ("acc", metric, "ratio_high")
        )
        reach = np.array([max(choice.run.header["frontier"]["held"]) >= level for choice in choices])
        shares = reach, high >= level, (high >= level) | ~reach
        return [
            f"{100 * acc.mean():.1f}",
            f"{np.nanmean(ratio):.2f}",
            *(f"{share.mean():.0%}" for share in shares),
        ]

    def covered(self, label, metric, name):
        for choice in self.results.selected(label):
            low, _, high = choice.run.header["outlook"][name]
            if not np.isnan(value := choice.value(metric)):
                yield low <= value <= high


def table(header, rows):
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |")
    print()


def against_fairlearn(sweeps, notion, metric):
    rows, lost = [], []
    for name in TABLES:
        sweep = sweeps[name]
        (ours,), plain = sweep.rows("FEDORAPlus", notion), sweep.mean("GradientBoosting", "acc")
        for label in sorted(sweep.rows("Fairlearn", notion), reverse=True):
            ratio, accuracy = sweep.mean(label, metric), sweep.mean(label, "acc")
            own, highest = sweep.accuracy_at(ours, metric, ratio), sweep.curve(ours, metric).max()
            bound = sweep.results.experiment.rows[label][0].header["hparams"]["parity_bound"]
            shown = f"ends at {highest:.3f}" if np.isnan(own) else f"{100 * own:.2f}"
            rows.append(
                [name, f"{100 * plain:.2f}", f"{bound:g}", f"{ratio:.3f}", f"{100 * accuracy:.2f}", shown]
            )
            lost.append([plain - own, plain - accuracy])
    table(["Table", "GradientBoosting", "Bound", "Ratio", "Fairlearn", "FEDORAPlus at that ratio"], rows)
    own, theirs = np.array([pair for pair in lost if not np.isnan(pair[0])]).T
    print(f"Points given up, on average: {100 * own.mean():.2f} against {100 * theirs.mean():.2f}\n")


def the_level(sweeps, notion, metric):
    rows = [
        [name, f"{level:g}", *sweeps[name].at_level(label, level, metric)]
        for name in MANY_DOMAINS
        for label in sweeps[name].rows("FEDORAPlus", notion)
        for level in (0.8, 0.9)
    ]
    table(
        ["Table", "Level", "Accuracy", "Ratio", "Within reach", "Not clearly below", "That, or it said so"],
        rows,
    )


def on_images():
    rows = []
    for task, title in ("domain_generalization", ""), ("domain_adaptation", ", with unlabeled target rows"):
        results = Sweep("ccMNIST", task).results
        for label, cells in results.cells.items():
            means = (
                (results.estimate(label, env, name).mean for name in ("acc", "dp")) for env in results.envs
            )
            texts = (f"{100 * accuracy:.1f} / {ratio:.2f}" for accuracy, ratio in means)
            rows.append(
                [
                    label + title,
                    *(text if cells[env] else "" for env, text in zip(results.envs, texts, strict=True)),
                ]
            )
    table(["ccMNIST", "R", "G", "B"], rows)
    faces = Sweep("FairFace")
    table(
        ["Level", "Accuracy", "DP", "Within reach"],
        [[f"{level:g}", *faces.at_level("FEDORAPlus", level, "dp")[:3]] for level in (0, 0.5, 0.6, 0.8)],
    )


def main():
    sweeps = {name: Sweep(name) for name in {*TABLES, *MANY_DOMAINS}}
    (plus,) = sweeps["Adult"].rows("FEDORAPlus")
    for notion, metric in (PARITY, "dp"), (ODDS, "eo_ratio"):
        against_fairlearn(sweeps, notion, metric)
        the_level(sweeps, notion, metric)

    dial = [
        [f"{level:g}", *sweeps["Adult"].at_level(plus, level, "dp")[:3]]
        for level in (0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
    ]
    table(["Level", "Accuracy", "DP", "Within reach"], dial)

    covered = {
        name: [
            [*sweeps[name].covered(sweeps[name].rows("FEDORAPlus")[0], *what)]
            for what in [("acc", "accuracy"), ("dp", "ratio")]
        ]
        for name in MANY_DOMAINS
    }
    covered["All"] = [np.concatenate(parts) for parts in zip(*covered.values(), strict=True)]
    table(
        ["Table", "Accuracy", "DP"],
        [[name, *(f"{np.mean(hits):.0%}" for hits in own)] for name, own in covered.items()],
    )

    rows = [
        [
            name,
            algorithm,
            *sweep.at_level(label, 0.8, "dp"),
            f"{100 * sweep.accuracy_at(label, 'dp', ratio):.2f}",
        ]
        for name, ratio in {"Adult": 0.8, "ACSIncomeSample": 0.85, "CensusKDD": 0.5}.items()
        for algorithm in ["FEDORAPlus", *ABLATIONS]
        for sweep in [sweeps[name]]
        for label in sweep.rows(algorithm)
    ]
    table(
        [
            "Table",
            "Variant",
            "Accuracy",
            "DP",
            "Within reach",
            "Not clearly below",
            "That, or it said so",
            "Accuracy at a fixed DP",
        ],
        rows,
    )
    on_images()


if __name__ == "__main__":
    main()
