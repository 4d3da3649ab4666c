#!/usr/bin/env bash
# Every algorithm on ACSExcerpts, at its defaults.
source "$(dirname "$0")/common.sh"

launch acs ACSExcerpts --n_hparams 1 --single_test_envs --checkpoint_freq 250
