"""The check that ranks share no GPU refuses what NCCL would, and nothing else."""

from types import SimpleNamespace

import pytest

from runtime_manager import StartupError
from runtime_manager.cluster import nccl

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
