#!/usr/bin/env bash
# The part of tpu-vm.sh that runs on each TPU VM. gcloud retries a command when ssh disconnects, and runs it on
# 64 hosts at a time, so every step is idempotent and jaxmem runs as a detached process.
set -euo pipefail
mkdir -p ~/jaxmem-job
chmod 700 ~/jaxmem-job
cd ~/jaxmem-job

# The job holds this lock. Unlike a process id, it does not outlive a reboot.
is_running() { ! flock --nonblock --shared lock true; }
wait_for_exit() { flock --wait 600 --shared lock true; }
# A job that wrote no status file was killed.
get_exit_status() { cat status 2>/dev/null || echo 137; }

# The boot disk has 100 GiB and cannot be resized, so downloads and exports are stored in memory.
# /dev/shm is limited to half of the memory, and systemd-logind clears it when the last ssh session ends.
mount_cache() {
  mkdir -p cache
  mountpoint -q cache || sudo -n mount -t tmpfs -o "size=75%,mode=700,uid=$UID" tmpfs cache ||
    echo "warning: cannot mount a tmpfs; the cache is on the boot disk" >&2
}

# A new VM may still be running its automatic upgrades, which hold the dpkg lock.
install_compiler() {
  sudo -n apt-get -qq update || true
  sudo -n apt-get -qq -o DPkg::Lock::Timeout=600 install build-essential
}

# install_job EXTRAS PYTHON
install_job() {
  if is_running; then echo "jaxmem is already running on this host; skipping the installation" >&2 && return; fi
  rm -rf source files.tgz
  mkdir -p source files
  tar -xf ../jaxmem-job.tar
  tar -xzf source.tgz -C source
  [[ ! -f files.tgz ]] || tar -xzf files.tgz -C files
  mount_cache
  bash source/launch/install.sh --check "$1" 2>/dev/null || install_compiler
  bash source/launch/install.sh . "$1" "$2"
}

start_job() {
  exec 9>lock
  flock --nonblock 9 || return 0
  rm -f status pid
  # shellcheck disable=SC2016 # The inner shell expands these.
  setsid bash -c '(cd files && exec bash ../job.sh) 9>&- & echo $! >pid; wait $!; echo $? >status' \
    </dev/null >>log 2>&1 &
}

# Prints new log output to stderr, and "running" or the exit status to stdout.
poll_job() {
  local has_exited='' log_offset log_size
  is_running || has_exited=yes
  log_offset=$(cat log_offset 2>/dev/null || echo 0) log_size=$(wc -c <log)
  head -c "$log_size" log | tail -c "+$((log_offset + 1))" >&2
  echo "$log_size" >log_offset
  if [[ $has_exited ]]; then get_exit_status; else echo running; fi
}

stop_job() { if is_running; then kill -TERM "$(cat pid)" && wait_for_exit; fi; }

# The log is deleted with the host, so after a failure this prints its last lines.
finish_job() {
  wait_for_exit || kill -KILL "$(cat pid)"
  [[ $(get_exit_status) == 0 ]] || tail -n 20 log | sed "s/^/$HOSTNAME: /" >&2
  get_exit_status
}

"$@"
