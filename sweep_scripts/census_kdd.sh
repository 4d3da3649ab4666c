#!/usr/bin/env bash
# Every algorithm on CensusKDD, at its defaults. The 17 industries are held out in five folds.
source "$(dirname "$0")/common.sh"

launch census_kdd CensusKDD --n_hparams 1 --single_test_envs --checkpoint_freq 250
