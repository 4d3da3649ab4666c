#!/usr/bin/env bash
# Every algorithm on NYSF2014. Pairs of domains serve leave-one-domain-out selection.
source "$(dirname "$0")/common.sh"

launch nysf2014 NYSF2014 --n_hparams 3 --single_test_envs
launch nysf2014 NYSF2014 --n_hparams 3 --algorithms ERM FEDORA
