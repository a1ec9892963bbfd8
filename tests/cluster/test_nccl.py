"""The check that ranks share no GPU refuses what NCCL would, and nothing else."""

from types import SimpleNamespace

import pytest

from runtime_manager import ConfigError, RuntimeConfig, StartupError, cluster
from runtime_manager.cluster import Accelerators, GroupSnapshot, nccl

OLD, NEW = (2, 27, 7), (2, 30, 3)
SHARE = {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}


def gpu(uuid, bus):
    return SimpleNamespace(uuid=uuid, pci_domain_id=0, pci_bus_id=bus, pci_device_id=0)


FIRST, SECOND, MIG_OF_FIRST = gpu("a", 1), gpu("b", 2), gpu("c", 1)


@pytest.mark.parametrize(
    ("other", "version", "mine", "theirs", "refused"),
    [
        (SECOND, OLD, {}, {}, False),
        (SECOND, NEW, {}, {}, False),
        (FIRST, OLD, {}, {}, True),
        (FIRST, NEW, {}, {}, True),
        (FIRST, None, {}, {}, True),
        (FIRST, OLD, SHARE, SHARE, True),
        (FIRST, NEW, SHARE, SHARE, False),
        (FIRST, None, SHARE, SHARE, False),
        (FIRST, NEW, {"NCCL_MULTI_RANK_GPU_ENABLE": "0"}, {}, True),
        (FIRST, OLD, {"NCCL_HOSTID": "x"}, {"NCCL_HOSTID": "y"}, False),
        (FIRST, NEW, {"NCCL_HOSTID": "x"}, {"NCCL_HOSTID": "x"}, True),
        (MIG_OF_FIRST, OLD, {}, {}, True),
        (MIG_OF_FIRST, NEW, {}, {}, False),
    ],
)
def test_two_ranks(other, version, mine, theirs, refused):
    pairs = (FIRST, mine), (gpu("z", 9), {}), (other, theirs)
    identities = [nccl.gpu_identity(device, version, environ) for device, environ in pairs]
    if not refused:
        return nccl.check_own_gpus(identities)
    with pytest.raises(StartupError, match="ranks 0, 2 are on one GPU") as caught:
        nccl.check_own_gpus(identities)
    assert caught.value.ranks == (0, 2)


PLACEHOLDERS = ["GPU-XX", "58580000-0000-0000-0000-000000000000", "", "N/A", None]
PLACEHOLDERS += ["-".join(digit * n for n in (8, 4, 4, 4, 12)) for digit in "0f6"]


@pytest.mark.parametrize("version", [OLD, NEW, None], ids=str)
@pytest.mark.parametrize("uuid", PLACEHOLDERS)
def test_a_placeholder_makes_no_two_gpus_one(uuid, version):
    def check(*gpus):
        nccl.check_own_gpus([nccl.gpu_identity(each, version, {}) for each in gpus])

    check(gpu(uuid, 1), gpu(uuid, 2))
    check(gpu("a", 0), gpu("b", 0))
    check(gpu("a", -1), gpu("b", -1))
    check(gpu(uuid, 0), gpu(uuid, 0))
    check(SimpleNamespace(uuid=uuid), SimpleNamespace(uuid=uuid))
    for shared in (gpu(uuid, 1), gpu("a", 0)):
        with pytest.raises(StartupError, match="ranks 0-1 are on one GPU"):
            check(shared, shared)


def test_a_uuid_that_repeats_on_two_buses_is_a_placeholder_too():
    assert nccl.gpu_identity(gpu("1234", 1), NEW, {}) != nccl.gpu_identity(gpu("1234", 2), NEW, {})


def test_the_partitions_of_a_rocm_gpu_differ(monkeypatch):
    monkeypatch.setattr("torch.version.hip", "6.4")
    assert nccl.gpu_identity(FIRST, OLD, {}) != nccl.gpu_identity(MIG_OF_FIRST, OLD, {})


@pytest.mark.parametrize("name", ["nccl", "nccl2", "nccl-lazy", "nccl-legacy"])
@pytest.mark.parametrize("spelling", ["{}", "cpu:gloo,cuda:{}"])
def test_each_implementation_of_nccl_is_treated_as_nccl(name, spelling):
    config, gpus = RuntimeConfig(backend=spelling.format(name).upper()), Accelerators("cuda", 2)
    topology = cluster.resolve(config, {}, None, gpus)
    assert topology.backend == spelling.format(name) and topology.device.type == "cuda"
    assert cluster.is_nccl(cluster.backend_for(topology.backend, "cuda"))
    assert not cluster.is_nccl(cluster.backend_for(topology.backend, "cpu"))
    expected = "cpu" if "gloo" in spelling else "cuda"
    assert cluster.collective_device(topology.backend, topology.device).type == expected
    cluster.check_against_group(config, topology, GroupSnapshot(0, 1, "nccl2", None))
    with pytest.raises(ConfigError, match="the group has gloo"):
        cluster.check_against_group(config, topology, GroupSnapshot(0, 1, "gloo", None))


def test_hosts_with_one_name_and_one_bus_id_differ_by_their_boot(tmp_path, monkeypatch):
    here = nccl.gpu_identity(FIRST, OLD, {})
    (tmp_path / "boot_id").write_text("another")
    monkeypatch.setattr(nccl, "_BOOT_ID", str(tmp_path / "boot_id"))
    assert nccl.gpu_identity(FIRST, OLD, {}) != here


def test_a_variable_outranks_the_users_file_and_that_the_sites(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(nccl, "_SITE_FILE", str(tmp_path / "site"))
    (tmp_path / "site").write_text("A=site\nB=site\nC=site\n#D=site\n")
    (tmp_path / ".nccl.conf").write_text("A=home\nB=home\n")
    (tmp_path / "named").write_text("C=named")
    assert [nccl.setting(name, {"A": "set"}) for name in "ABCD"] == ["set", "home", "site", ""]
    named = {"NCCL_CONF_FILE": str(tmp_path / "named")}
    assert [nccl.setting(name, named) for name in "BC"] == ["site", "named"]
