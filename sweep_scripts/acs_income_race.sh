#!/usr/bin/env bash
# Every algorithm on ACSIncome with groups by race, at its defaults. The states are held out in five folds.
source "$(dirname "$0")/common.sh"

launch acs_income_race ACSIncome --sensitive race --n_hparams 1 --single_test_envs --checkpoint_freq 500
