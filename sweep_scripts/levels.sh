#!/usr/bin/env bash
# FEDORAPlus against Fairlearn on seven tables, under parity and under equalized odds.
# ATUS names the table of the American Time Use Survey; see docs/levels.md.
source "$(dirname "$0")/common.sh"

atus=("${ATUS:?set ATUS to the path of atus_pay.csv.xz}" --label 'weekly_earn>800' --sensitive sex --drop weight)

on_each_table() {
  for dataset in Adult ACSIncomeSample CensusKDD NYSF2014 ACSExcerpts; do
    launch "levels/$dataset" "$dataset" --n_hparams 1 --single_test_envs "$@"
  done
  for domain in industry state; do
    launch "levels/ATUS_$domain" "${atus[@]}" --domain "$domain" --n_hparams 1 --single_test_envs "$@"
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
