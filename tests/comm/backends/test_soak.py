import pytest

from tests.soak import soak

pytestmark = pytest.mark.slow


@pytest.mark.kernel
@pytest.mark.distributed(world_size=[2, 3, 5], config={"device": "cpu"})
def test_shared_memory(manager):
    checked, wrong = soak(manager, 3000, seed=1)
    assert checked > 2000
    assert wrong == []


@pytest.mark.distributed(world_size=5, config={"device": "cpu", "shared_memory": False})
def test_torch_transport_over_several_rounds(manager):
    checked, wrong = soak(manager, 300, seed=2)
    assert checked > 200
    assert wrong == []
