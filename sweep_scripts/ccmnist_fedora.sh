#!/usr/bin/env bash
# ERM and FEDORA on ccMNIST at their defaults. Further flags, such as --data_dir, go to each launch.
set -euo pipefail
launch=(python -m domainbed_fair.scripts.sweep launch --datasets ccMNIST --output_dir results/ccmnist_fedora
  --n_hparams 1 --single_test_envs --skip_confirmation "$@")

"${launch[@]}" --algorithms FEDORA ERM --n_trials 1
"${launch[@]}" --algorithms FEDORA ERM --n_trials 3 --test_envs B
"${launch[@]}" --algorithms FEDORA --hparams '{"hue_turn": 0}' --n_trials 3 --test_envs B
