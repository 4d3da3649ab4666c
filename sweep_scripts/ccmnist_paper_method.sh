#!/usr/bin/env bash
# FEDORA as its paper has it, at a size that a CPU can run: no anchors, no hue turn, and a pretrained backbone.
source "$(dirname "$0")/common.sh"

launch ccmnist_paper_method ccMNIST --test_envs B --single_test_envs --n_hparams 1 --steps 401 --checkpoint_freq 200 \
  --algorithms ERM FEDORA_NoT FEDORA_NoFair FEDORA --hparams '{"backbone": "resnet18", "t_anchor": 0, "lr": 0.0002,
    "pretrain_steps": 4500, "pretrain_batch_size": 32, "pretrain_lr": 0.002, "generator_width": 16}'
