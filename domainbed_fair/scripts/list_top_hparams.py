"""List one algorithm's hyperparameter draws on one held-out domain, best first, under each selection rule."""

import sys

from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("list_top_hparams", __doc__)
    flags.add_row_flags(parser)
    parser.add_argument("--test_env", required=True, help="by name or index")
    args = parser.parse_args(argv)

    from domainbed_fair.data.samples import environment_index
    from domainbed_fair.model_selection import RULES, Criterion, ranking
    from domainbed_fair.records.runs import METRIC_INDEX
    from domainbed_fair.reporting.experiments import group_by
    from domainbed_fair.reporting.results import find_row

    experiment, label = find_row(args.input_dir, args.dataset, args.algorithm)
    env, runs = environment_index(args.test_env, tuple(experiment.environments)), experiment.rows[label]
    criterion = Criterion(args.criterion, args.fairness_metric)
    shown = list(filter(None, ["acc", criterion.metric_for(runs[0])]))
    for rule, title in RULES.items():
        print(f"\n{label} on {experiment.name}, holding out {experiment.environments[env]}, by {title}")
        listed = set()
        for trial, group in sorted(group_by(runs, lambda run: run.args["trial_seed"]).items()):
            for choice in ranking(group, env, rule, criterion):
                if choice.run.id not in listed:
                    listed.add(choice.run.id)
                    validation = ", ".join(
                        f"{name} {choice.validation[METRIC_INDEX[name]]:.4f}" for name in shown
                    )
                    test = ", ".join(f"{name} {choice.value(name):.4f}" for name in shown)
                    place = f"trial {trial}, draw {choice.run.args['hparams_seed']}, step {choice.step}"
                    print(f"  {place}: validation {validation}; test {test}".replace("nan", "n/a"))
                    print(f"    {choice.run.header['hparams']}\n    in {choice.run.folder or 'the pack'}")
        if not listed:
            print("  No finished job serves this rule.")


if __name__ == "__main__":
    sys.exit(main())
