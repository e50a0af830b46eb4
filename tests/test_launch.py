"""Test the launchers against stubs. PATH contains only the stubs and basic tools, never a real scheduler."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import yaml

from jaxmem.config.extras import RECIPE_EXTRAS

ROOT = Path(__file__).parents[1]
TOOLS = """awk bash cat chmod cp dirname env flock head ln mkdir mktemp printenv rm sed setsid sleep tail
tar true wc"""
CLOUD_OPTIONS = "--name job --project p --zone z --tpu-type v5e-256"
OPTIONS = {
    "tpu-vm": f"{CLOUD_OPTIONS} --poll 0",
    "xpk": f"{CLOUD_OPTIONS} --cluster c --image i",
    "slurm": "--name job --minutes 60",
}
RUN_COMMAND = "run quickstart --out gs://bucket/run"
SPECIAL_ARGUMENTS = [
    "",
    "a  b",
    'it\'s "so"',
    "$(mkdir x) `mkdir y` $HOME $$",
    "a\\n&\\",
    "*",
    "é\r\nEND\n",
    "{0} #; ~",
]
SECRET = "s3cret " + " ".join(SPECIAL_ARGUMENTS)

# $OUTCOMES has one word per job start: host 0's exit status, "preempt" or "hang".
# $HOST_1_OUTCOME overrides it on host 1.
STUBS = {
    "gcloud": """
        verb=$4 state=$(cat "$STUB_ROOT/state") outcomes=($OUTCOMES) starts=$(wc -l <"$STUB_ROOT/starts")
        case $verb in
          list) echo 'job-2 ACTIVE'; [[ ! $state ]] || echo "job $state"
                [[ $state != PROVISIONING ]] || echo "${PROVISIONED_STATE:-ACTIVE}" >"$STUB_ROOT/state" ;;
          create) [[ ! $state && ! $NO_QUOTA ]] && echo PROVISIONING >"$STUB_ROOT/state" ;;
          delete) echo >>"$STUB_ROOT/deletes"
                  [[ $state ]] && (($(wc -l <"$STUB_ROOT/deletes") > DELETE_FAILURES)) && : >"$STUB_ROOT/state" ;;
          scp) for host in 0 1; do mkdir -p "$STUB_ROOT/$host"; cp "$5" "$6" "$STUB_ROOT/$host"; done ;;
          ssh) [[ $8 != *start_job ]] || echo >>"$STUB_ROOT/starts"
               [[ $8 != *poll_job || ${outcomes[starts - 1]} != preempt ]] || echo SUSPENDED >"$STUB_ROOT/state"
               [[ $(cat "$STUB_ROOT/state") == ACTIVE ]] || exit 0 # as gcloud does when it skips a node
               host_outcomes=("${outcomes[starts]}" "${HOST_1_OUTCOME:-${outcomes[starts]}}")
               for host in 0 1; do
                 cd "$STUB_ROOT/$host" && env -i "HOME=$PWD" "PATH=$PATH" "STUB_ROOT=$STUB_ROOT" \\
                   "OUTCOMES=${host_outcomes[host]}" "NO_PIP=$NO_PIP" "NO_SUDO=$NO_SUDO" \\
                   bash -c "${8#--command=}" || exit
                 [[ $7 == --worker=all ]] || break
               done ;;
        esac""",
    "python3": '[[ ! $NO_PIP ]] && mkdir -p "$6/bin" && ln -s "$STUB_ROOT/uv" "$6/bin"',
    "uv": """
        target=${!#}
        echo "$UV_MANAGED_PYTHON $UV_PYTHON_INSTALL_DIR" >"$STUB_ROOT/uv_environment"
        if [[ $1 == pip ]]; then [[ -f ${target%[*}/pyproject.toml && -f ${target%[*}/jaxmem/__init__.py ]]
        else mkdir -p "$target/bin" && ln -sf "$STUB_ROOT/bin/jaxmem" "$target/bin"; fi""",
    "mountpoint": "false",
    "gzip": "exec cat",  # Compressing the source would be most of the CPU time of a test.
    "sudo": """
        [[ ! $NO_SUDO ]] || exit 1
        [[ ${!#} != build-essential ]] || for tool in make cc c++; do ln -s true "$STUB_ROOT/bin/$tool"; done""",
    "ssh-add": '[[ $AGENT_KEY ]] && echo "256 $AGENT_KEY someone"',
    "ssh-keygen": "echo 3072 SHA256:gcloud someone",
    "xpk": 'for word; do [[ $word != --env-file=* ]] || cp "${word#*=}" "$STUB_ROOT/env"; done',
    "sbatch": "SLURM_JOB_ID=7 bash || true",
    "srun": 'while [[ $1 == --* ]]; do shift; done; "$@"',
    "scontrol": "",
    "jaxmem": """
        printf '%s\\0' "$TOKEN" "$JAXMEM_HOSTS" "$JAX_LOCAL_DEVICE_IDS" "$(cat data/rows 2>&-)" \\
          >"$HOME/environment"
        echo "$XDG_CACHE_HOME" >"$HOME/cache_directory"
        echo "a line of the log"
        trap 'mkdir "$HOME/saved"; exit 143' TERM
        if [[ $OUTCOMES == hang ]]; then mkdir "$HOME/ready"; for _ in {1..400}; do sleep 0.05; done; fi
        exit "${OUTCOMES/preempt/0}" """,
}
# Replaces `jaxmem extras`, which would start Python in every test. It prints $EXTRAS, by default only gcs.
EXTRAS_STUB = """if [[ $1 == extras ]]; then
  printf '%s\\0' "$@" >"$STUB_ROOT/extras_arguments"
  [[ $* != *gs://* ]] || echo "${EXTRAS:-gcs}"
  exit
fi
"""
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
REAL_JAXMEM = f"--jaxmem {shlex.quote(str(Path(sys.executable).with_name('jaxmem')))}"


class StubMachine:
    def __init__(self, directory):
        self.directory = directory
        for name in ("bin", "tmp", "work/data"):
            (directory / name).mkdir(parents=True)
        for name, text in {"state": "", "starts": "", "work/data/rows": "some rows"}.items():
            (directory / name).write_text(text)
        for tool in TOOLS.split():
            (directory / "bin" / tool).symlink_to(shutil.which(tool) or pytest.skip(f"needs {tool}"))
        for name, body in STUBS.items():
            record = f'printf "%s\\0" "$@" >"$STUB_ROOT/call.$$"; echo "{name} $$" >>"$STUB_ROOT/calls"'
            stub = EXTRAS_STUB if name == "jaxmem" else ""
            (directory / "bin" / name).write_text(f"#!{directory}/bin/bash\n{stub}{record}\n{body}\n")
            (directory / "bin" / name).chmod(0o755)
        (directory / "bin/uv").rename(directory / "uv")  # not on PATH until pip installs it
        self.env = {"PATH": f"{directory}/bin", "TMPDIR": directory / "tmp", "HOME": directory, "STUB_ROOT": directory}

    def start_launcher(self, launcher, options="", command=RUN_COMMAND, **env):
        arguments = shlex.split(f"{OPTIONS[launcher]} {options} -- {command}")
        return subprocess.Popen(
            [ROOT / "launch" / f"{launcher}.sh", *arguments],
            env=self.env | {"OUTCOMES": "0"} | env,
            cwd=self.directory / "work",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def wait_for_exit(self, process):
        try:
            self.output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
        assert not list((self.directory / "tmp").iterdir())
        return process.returncode

    def run_launcher(self, *args, **env):
        return self.wait_for_exit(self.start_launcher(*args, **env))

    def read_fields(self, name):
        return (self.directory / name).read_bytes().decode().split("\0")[:-1]

    def get_calls(self, *programs):
        log = self.directory / "calls"
        lines = map(str.split, log.read_text().splitlines() if log.exists() else [])
        return [self.read_fields(f"call.{pid}") for name, pid in lines if name in programs]

    def get_resource_operations(self):
        return " ".join(call[3] for call in self.get_calls("gcloud") if call[3] in ("create", "delete"))

    def run_pod(self):
        """Run the command with the environment file, expanding both as XPK and Kubernetes do."""

        def expand_variables(text):
            return re.sub(r"\$(\$|\(\w+\))", lambda match: "$" if match[1] == "$" else "expanded", text)

        pairs = (line.split("=", 1) for line in (self.directory / "env").read_text().splitlines())
        env = {name: expand_variables(yaml.safe_load(f'"{value}"')) for name, value in pairs}
        command = self.get_calls("xpk")[0][-1].removeprefix("--command=")
        assert command.isprintable()  # XPK inserts it into one line of YAML.
        subprocess.run(
            ["bash", "-c", expand_variables(command)], env=self.env | env | {"OUTCOMES": "0"}, cwd=self.directory
        )


@pytest.fixture
def machine(tmp_path):
    return StubMachine(tmp_path)


@pytest.mark.parametrize("launcher", OPTIONS)
def test_arguments_are_preserved_and_secrets_are_not_printed(machine, launcher):
    command = f"{RUN_COMMAND} {shlex.join(SPECIAL_ARGUMENTS)}"
    assert machine.run_launcher(launcher, shlex.quote(f"--env=TOKEN={SECRET}"), command) == 0
    if launcher == "xpk":
        machine.run_pod()
    assert machine.get_calls("jaxmem") == [shlex.split(command)] * (2 if launcher == "tpu-vm" else 1)
    environment = machine.read_fields("1/environment" if launcher == "tpu-vm" else "environment")
    assert environment[:2] == [SECRET, "" if launcher == "slurm" else "auto"]
    assert "s3cret" not in machine.output + str(machine.get_calls(*STUBS))


@pytest.mark.parametrize(
    ("launcher", "options", "expected_output"),
    [
        (
            "tpu-vm",
            "--spot",
            "create job --accelerator-type=v5litepod-256 --runtime-version=v2-alpha-tpuv5-lite "
            "--node-id=job --spot --project=p --zone=z",
        ),
        (
            "tpu-vm",
            "--tpu-type v6e-64 --slices 2 --extra --reserved",
            "--runtime-version=v2-alpha-tpuv6e --node-count=2 --node-prefix=job --reserved",
        ),
        ("xpk", "--slices 2", "--tpu-type=v5litepod-256 --num-slices=2 --docker-image=i --max-restarts=10"),
        ("slurm", "--gpus 4", "--gpus-per-node=4 --cpus-per-task=32 --mem=256G --time=60 --signal=TERM@300"),
    ],
)
def test_dry_run_prints_commands_without_running_them(machine, launcher, options, expected_output):
    assert machine.run_launcher(launcher, f"{options} --env TOKEN --dry-run", TOKEN=SECRET) == 0
    assert expected_output in machine.output and RUN_COMMAND in machine.output
    assert "TOKEN" in machine.output and "s3cret" not in machine.output
    assert not machine.get_calls(*STUBS)


@pytest.mark.parametrize("launcher", OPTIONS)
def test_help_lists_every_option(machine, launcher):
    assert machine.run_launcher(launcher, "--help") == 0
    match = re.search(r'^parse_options "(.*)" "(.*)" "\$@"', (ROOT / "launch" / f"{launcher}.sh").read_text(), re.M)
    assert all(f"--{option} " in machine.output for option in f"{match[1]} {match[2]} env extra".split())


@pytest.mark.parametrize(
    ("launcher", "options", "command", "message"),
    [
        ("slurm", "--token=s3cret", RUN_COMMAND, "unknown option --token;"),
        ("slurm", "--nodes", RUN_COMMAND, "--nodes needs a value"),
        ("slurm", "--nodes 1+1", RUN_COMMAND, "integer of at least 1"),
        ("slurm", "--name Job", RUN_COMMAND, "lower-case"),
        ("slurm", "--minutes 6", RUN_COMMAND, "leaves no time"),
        ("slurm", "--jaxmem absent", RUN_COMMAND, "absent is not on PATH"),
        ("slurm", "--env s3cret-1", RUN_COMMAND, "NAME or NAME=VALUE"),
        ("slurm", "--env s3cret", RUN_COMMAND, "not the name of an exported variable"),
        ("slurm", "", "", "expected jaxmem's arguments"),
        ("slurm", "", f"jaxmem {RUN_COMMAND}", "omit the program name"),
        ("slurm", "--memory lots", RUN_COMMAND, "--memory takes a size"),
        ("slurm", "--minutes 9999 --grace 65536", RUN_COMMAND, "at most 65535"),
        ("xpk", "--tpu-type v5p", RUN_COMMAND, "a TPU version and a size"),
        ("tpu-vm", "--python 3.11", RUN_COMMAND, f"requires Python {PYTHON_VERSION}"),
        ("xpk", "--image=", RUN_COMMAND, "--image is required"),
        ("xpk", "", "run quickstart --out=runs/a", "--out gs://"),
        ("tpu-vm", "", "run quickstart --out runs/a", "--out gs://"),
        ("tpu-vm", "--tpu-type v9-8", RUN_COMMAND, "pass --runtime"),
        ("tpu-vm", "--copy ../work/data", RUN_COMMAND, "expected an existing relative path"),
        ("tpu-vm", "", f"{RUN_COMMAND} --set data.train=data/rows", "pass it to --copy"),
        ("tpu-vm", "", f"{RUN_COMMAND} --set 'model.source=\"./data\"'", "pass it to --copy"),
        ("tpu-vm", "--copy .", f"{RUN_COMMAND} --set data.train=~/work/data/rows", "pass it to --copy"),
    ],
)
def test_invalid_arguments_exit_with_2_before_any_scheduler_call(machine, launcher, options, command, message):
    assert machine.run_launcher(launcher, options, command) == 2
    assert message in machine.output and "s3cret" not in machine.output
    assert not machine.get_calls(*STUBS)


@pytest.mark.parametrize(
    ("launcher", "command", "message"),
    [
        ("tpu-vm", "run quickstrat --out gs://bucket/run", "quickstrat is neither a file nor"),
        ("xpk", f"{RUN_COMMAND} --set align.epoch=2", "unknown key align.epoch"),
        ("slurm", "run quickstart", "give --out"),
    ],
)
def test_dry_run_rejects_invalid_command_with_one_error(machine, launcher, command, message):
    assert machine.run_launcher(launcher, f"{REAL_JAXMEM} --dry-run", command) == 2
    assert message in machine.output and machine.output.count("\n") == 1


def test_dry_run_shows_extras_and_python_of_30b_recipe(machine):
    command = "run memex-qwen3-30b-a3b --hardware v5p-128 --out gs://bucket/run --set teacher.url=URL"
    assert machine.run_launcher("tpu-vm", f"{REAL_JAXMEM} --dry-run", command) == 0
    assert f"install_job tpu,alfworld,gcs,remote {PYTHON_VERSION}'" in machine.output


@pytest.mark.parametrize(
    ("launcher", "options", "expected_options"),
    [
        ("tpu-vm", "", []),
        ("tpu-vm", "--mounted", ["--mounted"]),
        ("xpk", "", ["--mounted"]),
        ("slurm", "", ["--installed", "--cuda"]),
        ("slurm", "--extra -d --extra afterok:7", ["--installed", "--cuda", "--mounted"]),
        ("slurm", "--install shared --extra -dafterok:7", ["--mounted"]),
        ("slurm", "--install shared --extra --deadline=now+1hour", []),
        ("slurm", "--install shared --extra --dependency=afterok:7", ["--mounted"]),
    ],
)
def test_validation_options_match_launcher(machine, launcher, options, expected_options):
    assert machine.run_launcher(launcher, f"{options} --dry-run") == 0
    assert machine.read_fields("extras_arguments") == ["extras", *expected_options, "--", *RUN_COMMAND.split()]
    assert not (machine.directory / "work/shared").exists()


@pytest.mark.parametrize(
    ("options", "extras", "python", "compiler_install_count"),
    [
        ("", "gcs,remote", PYTHON_VERSION, 0),
        (f"--python {PYTHON_VERSION}.1", "alfworld,gcs", f"{PYTHON_VERSION}.1", 1),
    ],
)
def test_hosts_install_python_and_extras(machine, options, extras, python, compiler_install_count):
    assert machine.run_launcher("tpu-vm", options, EXTRAS=extras) == 0
    venv_calls, pip_calls = machine.get_calls("uv")[::2], machine.get_calls("uv")[1::2]
    assert [call[-2] for call in venv_calls] == [python] * 2
    assert [call[-1].rpartition("/")[2] for call in pip_calls] == [f"source[tpu,{extras}]"] * 2
    assert sum("build-essential" in call for call in machine.get_calls("sudo")) == compiler_install_count


def test_slurm_runs_environment_that_it_installs(machine):
    assert machine.run_launcher("slurm", "--install shared", EXTRAS="gcs,remote") == 0
    venv_call, pip_call = machine.get_calls("uv")
    assert (venv_call[-2], pip_call[-1]) == (PYTHON_VERSION, f"{ROOT}[cuda,gcs,remote]")
    assert f"{machine.directory}/work/shared/venv/bin/jaxmem" in machine.get_calls("srun")[0]
    assert (machine.directory / "uv_environment").read_text() == f"1 {machine.directory}/work/shared/python\n"


@pytest.mark.parametrize(("exit_status", "pip_call_count"), [(0, 0), (127, 1)])
def test_install_uses_uv_on_path_only_if_it_runs(machine, exit_status, pip_call_count):
    shim = machine.directory / "bin/uv"
    shim.write_text(f"#!{machine.directory}/bin/bash\nexit {exit_status}\n")
    shim.chmod(0o755)
    assert machine.run_launcher("slurm", "--install shared") == 0
    assert len(machine.get_calls("python3")) == pip_call_count


@pytest.mark.parametrize(("extras", "message"), [("gcs,dependencies", "no extra"), ("alfworld", "needs make")])
def test_install_rejects_extras_before_creating_directory(machine, extras, message):
    assert machine.run_launcher("slurm", "--install shared", EXTRAS=extras) == 2
    assert message in machine.output
    assert not (machine.directory / "work/shared").exists() and not machine.get_calls(*STUBS)


def test_tpu_vm_cache_is_on_tmpfs(machine):
    assert machine.run_launcher("tpu-vm") == 0
    assert [call[1:4] + call[-1:] for call in machine.get_calls("sudo")] == [["mount", "-t", "tmpfs", "cache"]] * 2
    assert (machine.directory / "1/cache_directory").read_text() == f"{machine.directory}/1/jaxmem-job/cache\n"


def test_tpu_vm_without_sudo_warns_and_uses_given_cache(machine):
    assert machine.run_launcher("tpu-vm", "--env XDG_CACHE_HOME=/disk", NO_SUDO="yes") == 0
    assert "cannot mount a tmpfs" in machine.output
    assert (machine.directory / "1/cache_directory").read_text() == "/disk\n"


@pytest.mark.parametrize(("options", "expected"), [("", "/dev/shm/cache"), ("--env XDG_CACHE_HOME=/disk", "/disk")])
def test_xpk_cache_is_in_memory_by_default(machine, options, expected):
    assert machine.run_launcher("xpk", options) == 0
    machine.run_pod()
    assert (machine.directory / "cache_directory").read_text() == f"{expected}\n"


@pytest.mark.parametrize("path", ["data", "./"])
def test_files_are_copied_to_all_hosts_and_log_is_streamed(machine, path):
    command = f"{RUN_COMMAND} --set data.train=data/rows"
    assert machine.run_launcher("tpu-vm", f"--copy {path}", command, AGENT_KEY="SHA256:gcloud") == 0
    assert machine.read_fields("0/environment")[3] == machine.read_fields("1/environment")[3] == "some rows"
    assert machine.output.count("a line of the log") == 1


@pytest.mark.parametrize(
    ("env", "status", "start_count", "expected_operations"),
    [
        ({"OUTCOMES": "preempt 0"}, 0, 2, "create delete create delete"),
        ({"OUTCOMES": "143 0"}, 0, 2, "create delete"),
        ({"OUTCOMES": "143 143 0"}, 143, 2, "create delete"),
        ({"OUTCOMES": "1"}, 1, 1, "create delete"),
        ({"OUTCOMES": "134", "HOST_1_OUTCOME": "2"}, 2, 1, "create delete"),
        ({"NO_PIP": "yes"}, 1, 0, "create delete"),
        ({"PROVISIONED_STATE": "FAILED"}, 1, 0, "create delete"),
        ({"NO_QUOTA": "yes"}, 1, 0, "create delete"),
        ({"DELETE_FAILURES": "2"}, 0, 1, "create delete delete delete"),
        ({"AGENT_KEY": "SHA256:another"}, 2, 0, ""),
    ],
    ids=str,
)
def test_only_interruptions_restart_and_tpus_are_always_deleted(machine, env, status, start_count, expected_operations):
    assert machine.run_launcher("tpu-vm", "--restarts 1", **env) == status
    assert (len(machine.get_calls("jaxmem")), machine.get_resource_operations()) == (
        2 * start_count,
        expected_operations,
    )
    assert not (machine.directory / "state").read_text() and "billed" not in machine.output


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_saves_run_before_deleting_tpus(machine, signal_number):
    if signal.getsignal(signal_number) == signal.SIG_IGN:
        pytest.skip("bash cannot trap a signal that it inherits as ignored")
    process = machine.start_launcher("tpu-vm", OUTCOMES="hang")
    while process.poll() is None and not all((machine.directory / f"{host}/ready").exists() for host in "01"):
        time.sleep(0.02)
    process.send_signal(signal_number)
    assert machine.wait_for_exit(process) == 130
    assert all((machine.directory / f"{host}/saved").exists() for host in "01")
    assert machine.get_resource_operations() == "create delete"


@pytest.mark.parametrize(("options", "env", "status"), [("--keep", {}, 0), ("", {"DELETE_FAILURES": "99"}, 1)])
def test_undeleted_tpus_print_delete_command(machine, options, env, status):
    assert machine.run_launcher("tpu-vm", options, **env) == status
    assert re.search("billed.*gcloud compute tpus queued-resources delete job --force", machine.output)


@pytest.mark.parametrize(("options", "status", "expected_operations"), [("", 2, ""), ("--attach", 0, "delete")])
def test_existing_tpus_require_attach(machine, options, status, expected_operations):
    (machine.directory / "state").write_text("ACTIVE")
    assert (machine.run_launcher("tpu-vm", options), machine.get_resource_operations()) == (status, expected_operations)


@pytest.mark.parametrize(
    ("status", "restart_count", "is_requeued"), [(143, 9, True), (143, 10, False), (0, 0, False), (2, 0, False)]
)
def test_slurm_requeues_after_sigterm_until_restart_limit(machine, status, restart_count, is_requeued):
    machine.run_launcher("slurm", "--nodes 2 --gpus 4", OUTCOMES=str(status), SLURM_RESTART_COUNT=str(restart_count))
    assert machine.get_calls("scontrol") == [["requeue", "7"]] * is_requeued
    assert machine.read_fields("environment")[1:3] == ["auto", "0,1,2,3"]


def test_dockerfile_matches_dockerignore_and_declared_extras():
    dockerfile = (ROOT / "launch/Dockerfile").read_text()
    copied_paths = {
        name for names in re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.M) for name in names.split()
    }
    assert copied_paths == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied_paths)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    default_extras = set(re.search(r"^ARG EXTRAS=(.*)", dockerfile, re.M)[1].split(","))
    assert default_extras == {"gcs", *RECIPE_EXTRAS}
    assert {"tpu", "cuda", *default_extras} <= set(extras)


def test_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("shellcheck is not on PATH")
    scripts = [*ROOT.glob("launch/*.sh"), *ROOT.glob("benchmarks/*.sh"), ROOT / ".ci/run"]
    result = subprocess.run(["shellcheck", "-x", *scripts], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
