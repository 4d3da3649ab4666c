#!/usr/bin/env bash
# FEDORAPlus without each ingredient for tables, on those that it was developed on. Run levels.sh first.
source "$(dirname "$0")/common.sh"

for dataset in Adult ACSIncomeSample CensusKDD; do
  launch "levels/$dataset" "$dataset" --single_test_envs \
    --algorithms "$(dirname "$0")"/ablations.py:{InSampleScores,PooledLevel,OneMember,OtherPenalty}
done
