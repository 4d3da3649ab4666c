#!/usr/bin/env bash
# FEDORAPlus with unlabeled rows of the held-out domain. Each domain is held out alone, as in `calibrate`.
source "$(dirname "$0")/common.sh"

adapting=(--task domain_adaptation --algorithms FEDORAPlus --single_test_envs)

launch adaptation/adult Adult "${adapting[@]}"
launch adaptation/nysf2014 NYSF2014 "${adapting[@]}"
launch adaptation/acs ACSExcerpts "${adapting[@]}"
launch adaptation/census_kdd CensusKDD "${adapting[@]}" --folds 17
launch_on_atus adaptation/atus --domain industry "${adapting[@]}" --folds 13
for group in sex race; do
  launch "adaptation/acs_income_$group" ACSIncome --sensitive "$group" "${adapting[@]}" --folds 39 --n_trials 1
done
