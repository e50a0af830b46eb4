#!/usr/bin/env bash
# Create TPU VMs as a queued resource, run jaxmem on every host, resume after preemption, then delete them.
# It stays in the foreground until the run ends: start it in tmux, on a machine that stays on.
#
# usage: tpu-vm.sh --name NAME --project ID --zone ZONE --tpu-type TYPE [OPTION ...] -- JAXMEM_ARGUMENT ...
#
#   --tpu-type TYPE     such as v5p-128, v6e-64 or v5e-256
#   --slices N          slices of that type (1)
#   --spot              use spot capacity
#   --runtime VERSION   TPU software version (chosen by type)
#   --python VERSION    the Python to install on the hosts (the version in .python-version)
#   --copy PATH         a file or directory under the working directory, copied to every host. Repeatable
#   --mounted           the hosts mount your files and --out: skip the checks on paths
#   --keep              on exit, neither stop jaxmem nor delete the TPUs, which continue to be billed
#   --attach            use an existing queued resource of this name, and delete it at the end unless --keep
#   --internal-ip       connect to the hosts by their internal IP addresses
#   --poll SECONDS      interval between status checks (60)
#   --extra FLAG        passed to `queued-resources create`, such as --reserved. Repeatable

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

project='' zone='' tpu_type='' slices=1 spot='' runtime='' python='' copy=()
mounted='' keep='' attach='' internal_ip='' poll=60
parse_options "project zone tpu-type slices runtime python copy poll" "spot mounted keep attach internal-ip" "$@"
require_options project zone tpu_type
validate_minimum 1 slices
validate_minimum 0 poll
require_program gcloud

python_version=$(<"$checkout/.python-version")
: "${python:=$python_version}"
# uv also accepts names and paths of interpreters, which only the host can resolve.
[[ $python != [0-9]* || $python. == "$python_version".* ]] ||
  exit_with_error "--python $python: jaxmem requires Python $python_version"

normalize_tpu_type
case $tpu_type in
  v4-*) : "${runtime:=tpu-ubuntu2204-base}" ;;
  v5litepod-*) : "${runtime:=v2-alpha-tpuv5-lite}" ;;
  v5p-*) : "${runtime:=v2-alpha-tpuv5}" ;;
  v6e-*) : "${runtime:=v2-alpha-tpuv6e}" ;;
  *) [[ $runtime ]] || exit_with_error "no runtime is known for $tpu_type: check the type, or pass --runtime" ;;
esac

for path in "${copy[@]}"; do
  [[ -e $path && $path != /* && /$path/ != */../* ]] ||
    exit_with_error "--copy $path: expected an existing relative path under the working directory"
done
# The hosts run this checkout, so its code validates the command whichever jaxmem is installed here.
PYTHONPATH=$checkout resolve_extras ${mounted:+--mounted}
if [[ ! $mounted ]]; then
  require_bucket
  while IFS= read -r file; do
    for path in "${copy[@]}"; do
      path=${path%/} path=${path#./}
      [[ $file == /* || ($path != . && ${file#./}/ != "$path"/*) ]] || continue 2
    done
    exit_with_error "$file is a local file: pass it to --copy, as a relative path under the working directory"
  done < <(list_local_files)
fi

# gcloud would report a missing key only after the wait in the queue, and would copy no files.
ssh_key=~/.ssh/google_compute_engine
if [[ ! $dry_run ]] && agent_keys=$(ssh-add -l 2>/dev/null); then
  fingerprint=$(ssh-keygen -lf "$ssh_key" 2>/dev/null | awk '{ print $2 }') ||
    exit_with_error "gcloud needs its key in your ssh agent: ssh-keygen -t rsa -f $ssh_key && ssh-add $ssh_key"
  [[ $agent_keys == *"$fingerprint"* ]] || exit_with_error "gcloud needs its key in your ssh agent: ssh-add $ssh_key"
fi

call_gcloud() { run_or_print gcloud compute tpus queued-resources "$@" "--project=$project" "--zone=$zone" --quiet; }
call_gcloud_remote() { call_gcloud "$@" ${internal_ip:+--internal-ip}; }
run_on_all_hosts() { call_gcloud_remote ssh "$name" --node=all --worker=all "--command=bash jaxmem-host.sh $*"; }
run_on_first_host() { call_gcloud_remote ssh "$name" --node=0 --worker=0 "--command=bash jaxmem-host.sh $*"; }

# Prints nothing if the resource does not exist. `describe` fails both in that case and on a network error.
get_state() {
  call_gcloud list '--format=value(name.basename(),state.state)' | awk -v name="$name" '$1 == name { print $2 }'
}

prepare_job_files() {
  local job_script
  job_script="export JAXMEM_HOSTS=auto PYTHONUNBUFFERED=1 XDG_CACHE_HOME=\${XDG_CACHE_HOME:-\$HOME/jaxmem-job/cache}
exec ../venv/bin/jaxmem $(quote_arguments "${jaxmem_args[@]}")"
  if [[ $dry_run ]]; then
    printf "cat > %s/job.sh <<'END'\n# Values not shown: %s\n%s\nEND\n" \
      "$staging_directory" "${env_names[*]:-none}" "$job_script"
  else
    for i in "${!env_names[@]}"; do
      quote_arguments export "${env_names[i]}=${env_values[i]}"
    done >"$staging_directory/job.sh"
    printf '%s\n' "$job_script" >>"$staging_directory/job.sh"
  fi
  run_or_print tar -czf "$staging_directory/source.tgz" --exclude=__pycache__ -C "$checkout" \
    pyproject.toml README.md jaxmem launch/install.sh
  if ((${#copy[@]})); then run_or_print tar -czhf "$staging_directory/files.tgz" -- "${copy[@]}"; fi
  run_or_print tar -cf "$staging_directory/jaxmem-job.tar" -C "$staging_directory" job.sh source.tgz ${copy:+files.tgz}
  run_or_print chmod 600 "$staging_directory/jaxmem-job.tar"
  run_or_print cp "$checkout/launch/host.sh" "$staging_directory/jaxmem-host.sh"
}

create_resource() {
  local nodes=("--node-id=$name")
  ((slices == 1)) || nodes=("--node-count=$slices" "--node-prefix=$name")
  call_gcloud create "$name" "--accelerator-type=$tpu_type" "--runtime-version=$runtime" "${nodes[@]}" \
    ${spot:+--spot} "${extra[@]}"
}

delete_resource() { call_gcloud delete "$name" --force; }

# Retries, since deletion may be rejected temporarily. It also fails if the resource does not exist.
delete_with_retries() {
  local attempt state
  for ((attempt = 1; attempt <= 10; attempt++)); do
    if delete_resource || { state=$(get_state) && [[ ! $state ]]; }; then return 0; fi
    sleep "$poll"
  done
  return 1
}

# Waits until the resource is ACTIVE, and recreates it if it was preempted.
wait_until_active() {
  local state previous_state=''
  while true; do
    state=$(get_state) || state=UNKNOWN
    [[ $state == "$previous_state" ]] || log_message "$name is ${state:-absent}"
    previous_state=$state
    case $state in
      ACTIVE) return ;;
      '') create_resource ;;
      SUSPENDED) delete_resource ;;
      FAILED) call_gcloud describe "$name" '--format=yaml(state)' >&2 && exit 1 ;;
      *) sleep "$poll" ;;
    esac
  done
}

# Starting is a separate step, since all hosts must connect to JAX's coordinator within five minutes.
deploy_job() {
  call_gcloud_remote scp "$staging_directory/jaxmem-host.sh" "$staging_directory/jaxmem-job.tar" \
    "$name:" --node=all --worker=all &&
    run_on_all_hosts install_job "$(quote_arguments "tpu${package_extras:+,$package_extras}" "$python")" &&
    run_on_all_hosts start_job
}

is_preempted() {
  local state
  state=$(get_state) && [[ $state != ACTIVE ]]
}

# Streams the log until jaxmem exits, and sets $status. Polling one host suffices: JAX stops all if any fails.
stream_log() {
  local first_host_status=running missed_polls=0 all_statuses
  until [[ $first_host_status =~ ^[0-9]+$ ]]; do
    sleep "$poll"
    # gcloud skips a preempted node and still exits with 0, so only nonempty output counts as a response.
    if first_host_status=$(run_on_first_host poll_job) && [[ $first_host_status ]]; then
      missed_polls=0
    elif is_preempted || ((++missed_polls == 30)); then
      status=143 && return
    fi
  done
  all_statuses=$(run_on_all_hosts finish_job) || true
  # Report the root cause, not the status of hosts that failed because another host exited.
  status=$(printf '%s\n' "$first_host_status" "$all_statuses" |
    awk '$1 == 2 { user = 2 } $1 == 143 { term = 143 } $1 == 1 { error = 1 } $1 > max { max = $1 }
         END { print user ? user : term ? term : error ? error : max + 0 }')
}

report_failed_deletion() {
  log_message "COULD NOT DELETE $name, which may still be billed: $(dry_run=yes delete_resource 3>&1)"
  exit 1
}

clean_up() {
  local exit_status=$?
  set +e
  trap '' HUP PIPE # The terminal may be closed, and the TPUs must still be deleted.
  trap : INT TERM  # A second Ctrl-C skips the wait for the checkpoint, but not the deletion.
  rm -rf "$staging_directory"
  if [[ $owns_resource && $keep ]]; then
    log_message "the TPUs were kept, and are billed until you run: $(dry_run=yes delete_resource 3>&1)"
  elif [[ $owns_resource ]]; then
    [[ ! $is_running ]] || run_on_all_hosts stop_job
    trap report_failed_deletion INT
    delete_with_retries || report_failed_deletion
  fi
  exit "$exit_status"
}

create_staging_directory
if [[ $dry_run ]]; then
  prepare_job_files && get_state && create_resource && get_state && deploy_job &&
    run_on_first_host poll_job && run_on_all_hosts finish_job
  [[ $keep ]] || delete_resource
  exit
fi

owns_resource='' is_running=''
trap clean_up EXIT
trap 'exit 130' INT TERM HUP
prepare_job_files
initial_state=$(get_state)
[[ ! $initial_state || $attach ]] ||
  exit_with_error "$name already exists ($initial_state): choose another --name, or pass --attach"
owns_resource=yes

for ((attempt = 0; ; attempt++)); do
  wait_until_active
  status=1 is_running=yes
  if deploy_job; then stream_log; fi
  is_running=''
  ((status != 0 && status != 2)) || exit "$status"
  # A status above 128 is a signal: a preemption notice, or JAX aborting because it lost a host.
  ((status > 128)) || is_preempted || exit "$status"
  ((attempt < restarts)) || { log_message "stopped after $restarts restarts" && exit "$status"; }
  log_message "interrupted with status $status; restart $((attempt + 1)) of $restarts"
done
