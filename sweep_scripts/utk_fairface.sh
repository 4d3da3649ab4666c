#!/usr/bin/env bash
# FCR's table: from UTKFace to FairFace, with unlabeled target rows. docs/benchmark.md says how to print it.
source "$(dirname "$0")/common.sh"

launch utk_fairface UTKFairFace --task domain_adaptation --test_envs FairFace --single_test_envs --n_hparams 1 \
  --steps 1501 --checkpoint_freq 150 \
  --algorithms ERM {LAFTR,CFair}{,_DANN,_FixMatch} FCR FCR_CFair FEDORAPlus
