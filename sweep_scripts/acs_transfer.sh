#!/usr/bin/env bash
# FCR's census experiment: from Illinois to all other states, with their unlabeled rows. See docs/papers.md.
source "$(dirname "$0")/common.sh"

launch acs_transfer ACSIncome --task domain_adaptation --source_envs IL --n_hparams 1 --checkpoint_freq 250 \
  --algorithms ERM LAFTR LAFTR_DANN LAFTR_FixMatch FCR
