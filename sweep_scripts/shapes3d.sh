#!/usr/bin/env bash
# FCR's synthetic experiment, under each of its four shifts. See docs/papers.md.
source "$(dirname "$0")/common.sh"

for shift in Sshift1 Sshift2 Dshift Hshift; do
  launch shapes3d Shapes3D --task domain_adaptation --test_envs target --n_hparams 1 \
    --algorithms ERM ERM_WeakView LAFTR LAFTR_FixMatch FCR --hparams "{\"shift\": \"$shift\"}"
done
