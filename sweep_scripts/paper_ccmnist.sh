#!/usr/bin/env bash
# The full protocol on ccMNIST. 7,380 jobs, about 1,600 GPU-hours.
source "$(dirname "$0")/common.sh"

launch paper_ccmnist ccMNIST "${paper[@]}" --checkpoint_freq 500 \
  --hparams '{"backbone": "resnet50", "image_size": 224, "batch_size": 64, "t_anchor": 0}'
