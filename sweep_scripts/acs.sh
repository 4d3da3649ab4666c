#!/usr/bin/env bash
# Every algorithm on ACSExcerpts at its defaults, and fairlearn beside them.
source "$(dirname "$0")/common.sh"

launch acs ACSExcerpts --n_hparams 1 --single_test_envs
launch acs ACSExcerpts --n_hparams 1 --single_test_envs --algorithms sweep_scripts.fairlearn_baseline:Fairlearn
