#!/usr/bin/env bash
# Every algorithm on frozen ResNet-18 features of FairFace, at its defaults.
source "$(dirname "$0")/common.sh"

launch fairface_frozen FairFace --n_hparams 1 --single_test_envs --folds 3 \
  --hparams '{"backbone": "resnet18", "freeze_backbone": true}'
