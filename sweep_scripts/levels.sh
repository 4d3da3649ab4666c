#!/usr/bin/env bash
# FEDORAPlus against Fairlearn on seven tables, under parity and under equalized odds.
source "$(dirname "$0")/common.sh"

on_each_table() {
  for dataset in Adult ACSIncomeSample CensusKDD NYSF2014 ACSExcerpts; do
    launch "levels/$dataset" "$dataset" --n_hparams 1 --single_test_envs "$@"
  done
  for domain in industry state; do
    launch_on_atus "levels/ATUS_$domain" --domain "$domain" --n_hparams 1 --single_test_envs "$@"
  done
}

on_each_table --algorithms GradientBoosting
on_each_table --algorithms FEDORAPlus
on_each_table --algorithms FEDORAPlus --hparams '{"fair_notion": "equalized_odds"}'
launch levels/ACSIncome ACSIncome --algorithms FEDORAPlus --single_test_envs
for bound in 0.015 0.005; do
  on_each_table --algorithms Fairlearn --hparams "{\"parity_bound\": $bound}"
done
on_each_table --algorithms Fairlearn --hparams '{"parity_bound": 0.01, "fair_notion": "equalized_odds"}'
