# Read by each script here. Flags given to a script, such as --data_dir, go to each of its launches.
set -euo pipefail
flags=("$@")

# launch FOLDER DATASET FLAGS…
launch() {
  python -m domainbed_fair.scripts.sweep launch --output_dir "results/$1" --datasets "$2" "${@:3}" \
    --skip_confirmation ${flags[@]+"${flags[@]}"}
}

# launch_on_atus FOLDER FLAGS…: $ATUS is the table of the American Time Use Survey; see docs/benchmark.md.
launch_on_atus() {
  launch "$1" "${ATUS:?set ATUS to the path of atus_pay.csv.xz}" --label 'weekly_earn>800' --sensitive sex \
    --drop weight "${@:2}"
}

# FEDORA's paper: its 19 baselines, its method and ablations, and ours. Read the leave-one-domain-out tables.
# Each script adds t_anchor 0, which gives the paper's T.
paper=(--steps 8001 --algorithms ColorJitter ERM IRM GroupDRO Mixup MLDG CORAL MMD DANN CDANN DDG MBDG DDG_FC
  MBDG_FC EIIL FarconVAE FCR FTCS FATDM FEDORA FEDORA_NoEa FEDORA_NoT FEDORA_NoFair FEDORAPlus)
