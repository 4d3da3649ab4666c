#!/usr/bin/env bash
# Every algorithm on ccMNIST, at its defaults.
source "$(dirname "$0")/common.sh"

on_digits() { launch ccmnist ccMNIST --n_hparams 1 --single_test_envs "$@"; }

on_digits

# What turning the hue is worth: FEDORA without it, and ERM with all of it.
on_digits --test_envs B --algorithms FEDORA --hparams '{"hue_turn": 0}'
on_digits --test_envs B --algorithms ColorJitter --hparams '{"jitter": 0.5}'
