"""Show what FEDORA's transformation model does: the paper's Figures 3 and 4, or rows before and after."""

import sys
from pathlib import Path

from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("save_images", __doc__)
    flags.add_job_flags(parser, "FEDORA")
    parser.add_argument("--output_dir", default="samples", help="default: samples")
    args = JobArgs.of(vars(parser.parse_args(argv)))

    import torch

    from domainbed_fair.generators import pictures
    from domainbed_fair.lib import devices, outputs
    from domainbed_fair.records.finding import named_files
    from domainbed_fair.training import jobs
    from domainbed_fair.training.loop import Training

    devices.keep_freed_memory()
    training, folder = Training(jobs.plan_job(args)), Path(args.output_dir)
    model = pictures.transformation_of(training.algorithm)
    if model is None:
        raise UserError(f"{training.job.algorithm_name} has no transformation model; try FEDORA")
    inputs = named_files(vars(training.job.args), training.job.hparams)
    pictures.check_samples(folder, training.data.is_table, inputs)
    if not training.data.is_table:
        outputs.check(folder / pictures.FACTORS, outputs.SAMPLE_PICTURES, inputs)
    with devices.cpu_threads(1 if training.data.is_table else torch.get_num_threads()):
        model.fit(training.train)
    written = pictures.save_samples(training.algorithm, training.train, training.rows.group_names, folder)
    print(f"Wrote {written}")
    if not training.data.is_table:
        print(f"Wrote {pictures.save_factor_swaps(model, training.train, folder)}")


if __name__ == "__main__":
    sys.exit(main())
