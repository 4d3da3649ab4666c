#!/usr/bin/env bash
# The full protocol on YFCC100M-FDG. 7,380 jobs, about 1,900 GPU-hours.
source "$(dirname "$0")/common.sh"

launch paper_yfcc YFCC100M_FDG "${paper[@]}" --checkpoint_freq 300 --hparams '{"batch_size": 64, "t_anchor": 0}'
