#!/usr/bin/env bash
# Every algorithm on NYSF2014, at its defaults.
source "$(dirname "$0")/common.sh"

launch nysf2014 NYSF2014 --n_hparams 1 --single_test_envs --checkpoint_freq 250
