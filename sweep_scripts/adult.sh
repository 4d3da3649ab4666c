#!/usr/bin/env bash
# Every algorithm on Adult, and fairlearn beside them. Pairs of domains serve leave-one-domain-out selection.
source "$(dirname "$0")/common.sh"

launch adult Adult --n_hparams 3 --single_test_envs
launch adult Adult --n_hparams 3 --algorithms ERM FEDORA FEDORAPlus
launch adult Adult --n_hparams 1 --single_test_envs --algorithms sweep_scripts.fairlearn_baseline:Fairlearn
