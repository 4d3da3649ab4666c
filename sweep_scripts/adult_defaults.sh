#!/usr/bin/env bash
# Every algorithm on Adult at its defaults, one trial. Further flags go to the launch.
set -euo pipefail
python -m domainbed_fair.scripts.sweep launch --datasets Adult --output_dir results/adult_defaults \
  --n_hparams 1 --n_trials 1 --single_test_envs --skip_confirmation "$@"
