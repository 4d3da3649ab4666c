#!/usr/bin/env bash
# FEDORAPlus on ccMNIST with B held out, without each of its ingredients for images in turn.
source "$(dirname "$0")/common.sh"

for change in '' '"synthetic_hue": 0' '"synthetic_independence": false' '"parity_start": 0'; do
  launch ccmnist_ablation ccMNIST --algorithms FEDORAPlus --n_hparams 1 --single_test_envs --test_envs B \
    --hparams "{$change}"
done
