# Read by each script here. Flags given to a script, such as --data_dir, go to each of its launches.
set -euo pipefail
flags=("$@")

# launch FOLDER DATASET FLAGS…
launch() {
  python -m domainbed_fair.scripts.sweep launch --output_dir "results/$1" --datasets "$2" "${@:3}" \
    --skip_confirmation ${flags[@]+"${flags[@]}"}
}
