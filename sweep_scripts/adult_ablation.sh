#!/usr/bin/env bash
# FEDORAPlus on Adult at its defaults, without each ingredient in turn, and at other levels.
source "$(dirname "$0")/common.sh"

for change in '' '"parity_per_domain": false' '"parity_pooling": 0' '"parity_margin": 0' '"weight_averaging": 0' \
  '"pooled_batches": false' '"quantile_bins": 16' '"lr": 0.001' '"fairness_level": '{0,0.5,0.7,0.95}; do
  launch adult_ablation Adult --algorithms FEDORAPlus --n_hparams 1 --single_test_envs --hparams "{$change}"
done
