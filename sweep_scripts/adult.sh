#!/usr/bin/env bash
# Every algorithm on Adult. Pairs of domains serve leave-one-domain-out selection.
source "$(dirname "$0")/common.sh"

launch adult Adult --n_hparams 3 --single_test_envs
launch adult Adult --n_hparams 3 --algorithms ERM FEDORA
