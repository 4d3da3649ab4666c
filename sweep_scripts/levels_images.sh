#!/usr/bin/env bash
# FEDORAPlus on images: with no target rows, with unlabeled ones, and without each ingredient for images.
source "$(dirname "$0")/common.sh"

launch levels/FairFace FairFace --algorithms FEDORAPlus --single_test_envs \
  --hparams '{"backbone": "resnet18", "freeze_backbone": true}'
for task in domain_generalization domain_adaptation; do
  launch levels/ccMNIST ccMNIST --algorithms FEDORAPlus --single_test_envs --task "$task"
done
for change in '"unfamiliar_share": 1' '"synthetic_hue": 0' '"synthetic_independence": false'; do
  launch levels/ccMNIST ccMNIST --algorithms FEDORAPlus --single_test_envs --test_envs B --hparams "{$change}"
done
