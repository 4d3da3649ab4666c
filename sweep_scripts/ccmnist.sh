#!/usr/bin/env bash
# Every algorithm on ccMNIST at its defaults, with three trials on B for some.
source "$(dirname "$0")/common.sh"

on_b() { launch ccmnist ccMNIST --n_hparams 1 --single_test_envs --test_envs B "$@"; }

on_b --algorithms ERM MBDG_FC FEDORA FEDORA_NoEa FEDORA_NoT FEDORA_NoFair FEDORAPlus
launch ccmnist ccMNIST --n_hparams 1 --single_test_envs --n_trials 1

# What turning the hue is worth: FEDORA without it, and ERM with all of it.
on_b --algorithms FEDORA --hparams '{"hue_turn": 0}'
on_b --algorithms ColorJitter --hparams '{"jitter": 0.5}'
