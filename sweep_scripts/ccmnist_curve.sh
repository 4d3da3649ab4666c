#!/usr/bin/env bash
# FEDORA's trade-off on ccMNIST with B held out: λ₂ is held at each value of the paper's Figure 6.
source "$(dirname "$0")/common.sh"

for lambda in 0.01 0.05 0.1 1 10; do
  launch ccmnist_curve ccMNIST --algorithms FEDORA --n_hparams 1 --n_trials 1 --single_test_envs --test_envs B \
    --hparams "{\"fair_lambda\": $lambda, \"fair_dual_lr\": 0}"
done
