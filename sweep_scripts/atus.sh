#!/usr/bin/env bash
# Every algorithm on the American Time Use Survey, at its defaults. The 13 industries are held out in five folds.
source "$(dirname "$0")/common.sh"

launch_on_atus atus --domain industry --n_hparams 1 --single_test_envs --checkpoint_freq 250
