#!/usr/bin/env bash
# FEDORA where its assumptions hold, with the true T and with learned ones. See docs/papers.md.
source "$(dirname "$0")/common.sh"

for covariate in 0 1.2; do
  for dependence in 0 0.5 1; do
    dials="\"covariate_shift\": $covariate, \"dependence_shift\": $dependence"
    on_the_table() {
      launch factor_table FactorTable --test_envs target --single_test_envs --n_hparams 1 --checkpoint_freq 250 "$@"
    }
    on_the_table --hparams "{$dials}" --algorithms ERM GroupDRO CORAL FEDORA_NoT FEDORA_NoFair FEDORA FEDORAPlus \
      "$(dirname "$0")"/true_transformation.py:{TrueT_NoFair,TrueT}
    on_the_table --hparams "{$dials, \"t_anchor\": 0}" --algorithms FEDORA_NoFair FEDORA
    on_the_table --hparams "{$dials, \"style_reach\": 5}" --algorithms FEDORA_NoFair
  done
done
