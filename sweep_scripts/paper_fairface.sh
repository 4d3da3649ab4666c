#!/usr/bin/env bash
# The full protocol on FairFace. 40,320 jobs, about 11,000 GPU-hours.
source "$(dirname "$0")/common.sh"

launch paper_fairface FairFace "${paper[@]}" --checkpoint_freq 300 --hparams '{"batch_size": 22, "t_anchor": 0}'
