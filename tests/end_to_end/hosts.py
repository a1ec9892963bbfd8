"""Hosts made of namespaces: each has its own network, host name, /etc/hosts and /dev/shm.

The namespaces have no names, so they end with the process that made them, however that ends.
Nothing in them can reach, or be reached from, the real network.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_SET_UP = """
hostname "$1"
ip link set lo up
mount -t tmpfs -o size=64m shm /dev/shm
mount --bind "$2" /etc/hosts
echo ready
read -r || true
"""
_LAUNCHERS = ("SLURM_", "SBATCH_", "OMPI_", "PMI", "TORCHELASTIC_", "RUNTIME_MANAGER_", "GLOO_")
_PLAIN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


def obstacle(*programs: str) -> str | None:
    """Why hosts that run `programs` cannot be made here; None if they can."""
    for program in ("unshare", "nsenter", "setpriv", "ip", *programs):
        if shutil.which(program, path=_PATH) is None:
            return f"needs {program}"
    probe = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
    probe += ["ip", "link", "add", "type", "veth"]
    done = subprocess.run(probe, capture_output=True, text=True, env={"PATH": _PATH}, timeout=60)
    return f"needs root, for namespaces: {done.stderr.strip()}" if done.returncode else None


def enter(pid: int) -> None:
    """Move this process, which must have one thread, to the host whose `pid` is given."""
    libc, directory = ctypes.CDLL(None, use_errno=True), os.getcwd()
    for kind in ("net", "uts", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
    os.chdir(directory)


class Host:
    def __init__(self, name):
        self.name = name
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if name not in _PLAIN and not name.startswith(_LAUNCHERS)
        } | {"PATH": _PATH}
        with contextlib.ExitStack() as stack:
            # For Slurm's Unix sockets, the path must be short.
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="host")))
            self.variables["TMPDIR"] = str(self.directory)
            self.resolve({})
            command = ["unshare", "--net", "--uts", "--mount", "bash", "-ec", _SET_UP, "-"]
            holder = subprocess.Popen(
                [*command, name, self.directory / "hosts"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self.variables,
            )
            self.pid = stack.enter_context(holder).pid
            stack.callback(holder.kill)
            if holder.stdout.readline() != b"ready\n":
                raise OSError(f"could not set up the host {name}")
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def resolve(self, addresses):
        """Write the host's /etc/hosts."""
        entries = {"localhost": "127.0.0.1", **addresses}.items()
        (self.directory / "hosts").write_text("".join(f"{a} {name}\n" for name, a in entries))

    def configure(self, script):
        """Run commands that change the host itself, such as `mount`."""
        command = [*self._nsenter(), "bash", "-ec", script]
        subprocess.run(command, env=self.variables, check=True, timeout=60)

    @contextlib.contextmanager
    def start(self, script, directory=None, **variables):
        """Run a shell script. When it or the block ends, so does all that it has started."""
        command = ["setpriv", "--pdeathsig", "KILL", *self._nsenter()]
        command += ["unshare", "--pid", "--kill-child", "--mount-proc"]
        # The last line keeps bash, which reaps orphans, as the first process of the namespace.
        command += ["bash", "-ec", f'cd "$1"\n{script}\nexit', "-", directory or self.directory]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, env=self.variables | variables, text=True, **pipes) as shell:
            try:
                yield shell
            finally:
                shell.kill()

    def run(self, script, directory=None, **variables):
        """Return the output of a script that must succeed."""
        with self.start(script, directory, **variables) as shell:
            return output(shell)

    def _nsenter(self):
        return ["nsenter", "--target", str(self.pid), "--net", "--uts", "--mount"]


def output(shell, timeout=150):
    try:
        stdout, stderr = shell.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        shell.kill()
        stdout, stderr = shell.communicate()
    if shell.returncode:
        raise ChildProcessError(f"the script ended with {shell.returncode}:\n{stdout}\n{stderr}")
    return stdout


@contextlib.contextmanager
def two_hosts(names=("alpha", "beta"), networks=("10.0.0.1/24", "10.0.0.2/24")):
    """Two hosts, joined by a cable that each knows as eth0. Their names do not resolve."""
    with Host(names[0]) as first, Host(names[1]) as second:
        first.configure(f"ip link add eth0 type veth peer name eth0 netns {second.pid}")
        for host, network in zip((first, second), networks, strict=True):
            host.address = network.partition("/")[0]
            flags = "nodad" if ":" in network else ""
            host.configure(f"ip address add {network} dev eth0 {flags}; ip link set eth0 up")
        yield first, second


def srun_variables(rank):
    """What `srun` gives a rank of a step with one task on each of the two hosts."""
    return {
        **dict.fromkeys(("SLURM_PROCID", "SLURM_NODEID"), str(rank)),
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_LOCALID"), "0"),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"), "2"),
        **dict.fromkeys(("SLURM_NODELIST", "SLURM_STEP_NODELIST"), "alpha,beta"),
        "SLURM_NTASKS_PER_NODE": "1",
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    }
