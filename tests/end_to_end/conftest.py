import os

import pytest

from tests.end_to_end.hosts import obstacle, two_hosts


def require(*programs):
    if reason := obstacle(*programs):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def needs():
    """`needs(*programs)` skips the test without them or without namespaces. In CI it fails it."""
    return require


@pytest.fixture
def hosts(quick_start):
    require()
    with two_hosts() as pair:
        yield pair


@pytest.fixture
def host(quick_start):
    """One host with a network interface, whose name resolves to loopback."""
    require()
    with two_hosts() as (first, _):
        first.resolve({first.name: "127.0.0.1"})
        first.variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        first.variables["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
        yield first


@pytest.fixture
def slurm(host):
    """The same host, running a Slurm of two nodes with four slots each."""
    require("slurmctld", "slurmd", "munged", "srun")
    script = os.path.join(os.path.dirname(__file__), "local_slurm.sh")
    with host.start('bash "$SCRIPT" up slurm; read -r', SCRIPT=script) as cluster:
        assert cluster.stdout.readline().startswith("export"), cluster.stderr.read()
        host.variables["SLURM_CONF"] = str(host.directory / "slurm" / "slurm.conf")
        yield host
