#!/usr/bin/env bash
# Submit jaxmem to the TPUs of a GKE cluster made with XPK. The cluster restarts it after a preemption.
#
# usage: xpk.sh --name NAME --project ID --zone ZONE --cluster NAME --tpu-type TYPE --image IMAGE
#               [OPTION ...] -- JAXMEM_ARGUMENT ...
#
#   --tpu-type TYPE     such as v5p-128, v6e-64 or v5e-256
#   --image IMAGE       built from launch/Dockerfile and pushed where the cluster can pull it
#   --slices N          slices of that type (1)
#   --spot              request spot capacity from an autoprovisioning cluster, and also restart on exit status 1
#   --grace SECONDS     time to save between SIGTERM and SIGKILL (300)
#   --mounted           --out is on storage that the pods mount, not in a bucket
#   --extra FLAG        passed to `xpk workload create`, such as --priority=high. Repeatable

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

project='' zone='' cluster='' tpu_type='' image='' slices=1 spot='' grace=300 mounted=''
parse_options "project zone cluster tpu-type image slices grace" "spot mounted" "$@"
require_options project zone cluster tpu_type image
validate_minimum 1 slices grace
normalize_tpu_type
require_program xpk
# The recipe may be in the image, with or without --mounted.
resolve_extras --mounted
[[ $mounted ]] || require_bucket
list_local_files | while IFS= read -r file; do
  log_message "warning: $file is not copied; it must be in the image, or on storage that the pods mount"
done

[[ ! $package_extras ]] || log_message "$image must include the extras $package_extras; see EXTRAS in launch/Dockerfile"

# Kubernetes expands $(NAME) in commands and values, and reads $$ as $.
escape_dollars() { printf '%s\n' "${1//\$/\$\$}"; }

# XPK mounts a memory-backed volume at /dev/shm. A node's boot disk is too small for a large model and its export.
# A later line of the file replaces an earlier one, so --env overrides these.
default_env=(JAXMEM_HOSTS=auto XDG_CACHE_HOME=/dev/shm/cache)

# XPK inserts each value between double quotes in YAML, without escaping it.
print_env_file() {
  local i value backslash=\\
  printf '%s\n' "${default_env[@]}"
  for i in "${!env_names[@]}"; do
    value=${env_values[i]//"$backslash"/"$backslash$backslash"}
    value=${value//\"/"$backslash"\"}
    value=${value//$'\n'/"$backslash"n} value=${value//$'\r'/"$backslash"r}
    escape_dollars "${env_names[i]}=$value"
  done
}

create_staging_directory
if [[ $dry_run ]]; then
  echo "# $staging_directory/env contains ${default_env[*]}. Values not shown: ${env_names[*]:-none}"
else
  trap 'rm -rf "$staging_directory"' EXIT
  print_env_file >"$staging_directory/env"
fi

# XPK restarts on exit statuses of 127 and above, so on 143 but not on 2. A host that loses a peer may exit with 1.
# Its wrapper signals only the process that it started, hence exec.
run_or_print xpk workload create "--workload=$name" "--cluster=$cluster" "--project=$project" "--zone=$zone" \
  "--tpu-type=$tpu_type" "--num-slices=$slices" "--docker-image=$image" \
  "--max-restarts=$restarts" "--termination-grace-period-seconds=$grace" "--env-file=$staging_directory/env" \
  ${spot:+--spot --restart-on-exit-codes=1} "${extra[@]}" \
  "--command=$(escape_dollars "exec jaxmem $(quote_arguments "${jaxmem_args[@]}")")"
