# shellcheck shell=bash disable=SC2034 # The launchers read the variables that are set here.
# Shared by the launchers. Omits `set -u`, which treats empty arrays as unset in the bash that macOS ships.
set -eo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
name='' restarts=10 dry_run='' jaxmem='' extra=() env_names=() env_values=() jaxmem_args=()
exec 3>&1 # Dry runs print to descriptor 3, so that $(...) does not capture their output.

log_message() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
exit_with_error() { log_message "$@" && exit 2; }

# Prints the launcher's header comment, followed by the shared options.
print_usage() {
  sed -n '2,/^$/s/^# \{0,1\}//p' "$0"
  cat <<'END'
  --env NAME[=VALUE]  set on every host; NAME alone copies your shell's value. Never printed. Repeatable
  --restarts N        maximum number of restarts after preemptions (10)
  --jaxmem PATH       the program that validates the command (the one on your PATH, or in the checkout's .venv)
  --dry-run           validate all arguments, print the commands and run none
  --help              print this help
END
}

# Prints the arguments, quoted for bash, on one line of ASCII.
quote_arguments() {
  local LC_ALL=C word line='' apostrophe="'\\''"
  for word; do
    case $word in
      *[![:print:]]*) printf -v word %q "$word" ;;
      '' | *[![:alnum:]_@%+=:,./-]*) word="'${word//\'/$apostrophe}'" ;;
    esac
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

run_or_print() { if [[ $dry_run ]]; then quote_arguments "$@" >&3; else "$@"; fi; }

add_env() {
  local key=${1%%=*}
  # Errors omit the argument: it may be a secret that was passed in place of a name.
  [[ $key =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] || exit_with_error "--env takes NAME or NAME=VALUE"
  if [[ $1 == *=* ]]; then
    env_values+=("${1#*=}")
  else
    printenv "$key" >/dev/null ||
      exit_with_error "--env number $((${#env_names[@]} + 1)) is not the name of an exported variable"
    env_values+=("$(printenv "$key")")
  fi
  env_names+=("$key")
}

# parse_options "OPTIONS WITH A VALUE" "BOOLEAN FLAGS" "$@": --some-option sets $some_option.
parse_options() {
  local value_options=" name restarts jaxmem env extra $1 " boolean_flags=" dry-run $2 " option value
  shift 2
  while (($#)) && [[ $1 != -- ]]; do
    [[ $1 == --help || $1 == -h ]] && print_usage && exit 0
    [[ $1 == --* ]] || exit_with_error "jaxmem's arguments go after --; see --help"
    option=${1%%=*} option=${option#--}
    if [[ $boolean_flags == *" ${1#--} "* ]]; then
      value=yes
    elif [[ $value_options != *" $option "* ]]; then
      exit_with_error "unknown option --$option; see --help"
    elif [[ $1 == *=* ]]; then
      value=${1#*=}
    elif (($# > 1)) && [[ $2 != -- && ($2 != --* || $option == extra) ]]; then
      shift && value=$1
    else
      exit_with_error "--$option needs a value"
    fi
    case $option in
      env) add_env "$value" ;;
      extra) extra+=("$value") ;;
      copy) copy+=("$value") ;;
      *) printf -v "${option//-/_}" %s "$value" ;;
    esac
    shift
  done
  (($# > 1)) || exit_with_error "expected jaxmem's arguments after --, such as: -- doctor"
  jaxmem_args=("${@:2}")
  [[ ${jaxmem_args[0]} != jaxmem ]] || exit_with_error "omit the program name jaxmem after --"
  require_options name
  # XPK's rule, which the other schedulers accept too.
  [[ $name =~ ^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$ ]] ||
    exit_with_error "--name must be a letter and up to 39 lower-case letters, digits or inner hyphens, not '$name'"
  validate_minimum 0 restarts
}

require_options() {
  local key
  for key; do [[ ${!key} ]] || exit_with_error "--${key//_/-} is required; see --help"; done
}

validate_minimum() {
  local key
  for key in "${@:2}"; do
    if ! [[ ${!key} =~ ^(0|[1-9][0-9]*)$ ]] || ((${!key} < $1)); then
      exit_with_error "--${key//_/-} must be an integer of at least $1, not '${!key}'"
    fi
  done
}

require_program() { [[ $dry_run ]] || command -v "$1" >/dev/null || exit_with_error "$1 is not on PATH"; }

# Validates jaxmem's arguments with `jaxmem extras`, to which it passes its own arguments as options.
# Sets $jaxmem to the program's path, and $package_extras to a comma-separated list.
resolve_extras() {
  local program=${jaxmem:-jaxmem}
  if [[ $jaxmem ]]; then
    jaxmem=$(command -v "$program") || exit_with_error "$program is not on PATH"
  else
    jaxmem=$(command -v jaxmem || command -v "$checkout/.venv/bin/jaxmem") ||
      exit_with_error "jaxmem is neither on PATH nor in $checkout/.venv: install it, or pass --jaxmem PATH"
  fi
  package_extras=$("$jaxmem" extras "$@" -- "${jaxmem_args[@]}") || exit 2
}

# Validates $tpu_type, and converts it to the name that gcloud and XPK use.
normalize_tpu_type() {
  [[ $tpu_type =~ ^[a-z][a-z0-9]*-[1-9][0-9x]*$ ]] ||
    exit_with_error "--tpu-type takes a TPU version and a size, such as v5p-128, not '$tpu_type'"
  tpu_type=${tpu_type/#v5e-/v5litepod-}
}

# A run directory on a host's local disk would be lost with the host. Call this after resolve_extras.
require_bucket() {
  [[ ${jaxmem_args[0]} != run || ,$package_extras, == *,gcs,* ]] ||
    exit_with_error "run needs --out gs://BUCKET/DIRECTORY; if every host mounts the same directory, pass --mounted"
}

# Prints the local files that jaxmem's arguments refer to as FILE, key=FILE or key=FILE.py:NAME.
# A directory is listed only if its path contains a slash: a bare word may be a recipe name.
list_local_files() {
  local word
  for word in "${jaxmem_args[@]}"; do
    word=${word##*=} word=${word#[\"\']} word=${word%[\"\']} word=${word/#\~/$HOME}
    [[ $word != *.py:* ]] || word=${word%:*}
    if [[ -f $word || (-d $word && $word == */*) ]]; then printf '%s\n' "$word"; fi
  done
}

# Sets $staging_directory to a private temporary directory. A dry run does not create it.
create_staging_directory() {
  staging_directory=STAGE
  [[ $dry_run ]] || staging_directory=$(mktemp -d)
}
