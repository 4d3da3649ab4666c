#!/usr/bin/env bash
# FCR's table: from UTKFace to FairFace, with unlabeled target rows. See docs/papers.md.
source "$(dirname "$0")/common.sh"

launch utk_fairface UTKFairFace --task domain_adaptation --test_envs FairFace --n_hparams 1 \
  --algorithms FCR ERM LAFTR_FixMatch ERM_WeakView
