#!/usr/bin/env bash
# Every network on frozen ResNet-18 features of FairFace, at its defaults.
source "$(dirname "$0")/common.sh"

launch fairface_frozen FairFace --n_hparams 1 --single_test_envs --folds 3 \
  --hparams '{"backbone": "resnet18", "freeze_backbone": true}' \
  --algorithms ERM IRM GroupDRO Mixup MLDG CORAL MMD DANN CDANN {MBDG,DDG}{,_FC} FEDORA{,_NoT,_NoFair,_NoEa} FEDORAPlus \
  EIIL FarconVAE FTCS FATDM {LAFTR,CFair}{,_DANN,_FixMatch} FCR FCR_CFair
