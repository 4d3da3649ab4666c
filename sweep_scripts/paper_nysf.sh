#!/usr/bin/env bash
# The full protocol on NYSF. 20,700 jobs, about 800 core-hours.
source "$(dirname "$0")/common.sh"

launch paper_nysf NYSF "${paper[@]}" --checkpoint_freq 500 --hparams '{"batch_size": 1024, "t_anchor": 0}'
