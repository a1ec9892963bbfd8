import gc
import inspect
import socket
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from runtime_manager.compat import recorder, torch_autograd, torch_ddp, torch_groups
from runtime_manager.compat.torch_modules import convert_tensors
from runtime_manager.compat.torch_precision import (
    get_fp32_precision,
    keep_compiler_determinism,
    set_fp32_precision,
)
from runtime_manager.compat.torch_tensors import is_dtensor, swap_contents


def test_the_onednn_parent_can_be_set_without_the_root():
    root, parent = torch.backends.fp32_precision, get_fp32_precision("mkldnn", "all")
    try:
        set_fp32_precision("mkldnn", "all", "bf16")
        assert torch.backends.mkldnn.fp32_precision == "bf16"
        assert torch.backends.fp32_precision == root
    finally:
        set_fp32_precision("mkldnn", "all", parent)


def test_the_compilers_determinism_is_kept():
    import torch._inductor.config as config

    before = getattr(config, "deterministic", None)
    with keep_compiler_determinism():
        if before is not None:
            config.deterministic = not before
    assert getattr(config, "deterministic", None) == before


def test_swap_keeps_the_object_despite_views_and_weak_references():
    class Tagged(nn.Parameter):
        pass

    parameter = Tagged(torch.empty(2, device="meta"))
    parameter.tag = "no decay"
    calls = []
    parameter.register_hook(lambda grad: calls.append("grad"))
    parameter.register_post_accumulate_grad_hook(lambda tensor: calls.append(tensor is parameter))
    view, reference = parameter[:1], weakref.ref(parameter)

    swap_contents(parameter, torch.ones(2, requires_grad=True))
    gc.collect()
    (parameter * 3).sum().backward()

    assert reference() is parameter and type(parameter) is Tagged and parameter.tag == "no decay"
    assert parameter.tolist() == [1, 1] and parameter.grad.tolist() == [3, 3]
    assert calls == ["grad", True]
    assert view.is_meta and view._base is not parameter


def test_convert_may_leave_tensors_alone():
    module = nn.BatchNorm1d(2)
    weight, mean = module.weight, module.running_mean
    convert_tensors(module, lambda tensor: tensor + 1 if tensor is weight else tensor)
    assert module.weight is weight and weight.tolist() == [2, 2]
    assert module.running_mean is mean


def test_a_plain_tensor_is_no_dtensor():
    assert not is_dtensor(torch.ones(1))


def test_views_on_meta_share_one_storage_object():
    tensor = torch.empty(4, device="meta")
    storages = {t.untyped_storage() for t in (tensor, tensor[1:], tensor.data, tensor.clone())}
    assert len(storages) == 2


def test_eager_only_keeps_the_compiler_out_of_a_function_and_its_callees():
    def callee(x):
        return x + torch.compiler.is_compiling()

    @torch_autograd.eager_only
    def outside(x):
        return callee(x) + torch.compiler.is_compiling()

    assert torch.compile(lambda x: outside(x * 2) * 2, backend="eager")(torch.ones(())) == 4


def test_in_backward():
    seen, x = [torch_autograd.in_backward()], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(torch_autograd.in_backward()))
    (x * 2).backward()
    assert seen == [False, True]


def test_a_store_answers_the_ping():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    with socket.create_connection(("127.0.0.1", store.port), 10) as connection:
        connection.sendall(torch_groups.STORE_PING)
        assert connection.recv(16) == torch_groups.STORE_PONG


@pytest.mark.distributed(world_size=2, config={"device": "cpu", "watchdog": False})
def test_a_blocked_collective_is_seen_and_can_be_freed(manager):
    began, group = time.time_ns(), dist.new_group([0, 1])
    assert group in torch_groups.registered_groups()
    assert not torch_groups.can_abort(group)
    dist.barrier(group)
    time.sleep(0.2)
    assert recorder.unfinished(began) == {(group.group_name, "gloo"): None}
    if manager.is_main:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        assert torch_groups.collectives_issued(group) == {"gloo": 2}
        time.sleep(0.2)
        assert [2, -1, 1] in recorder.counters()[0]
        assert recorder.unfinished(began) == {(group.group_name, "gloo"): ("gloo:all_reduce", 0)}
        threading.Timer(0.1, torch_groups.abort_gloo, [torch_groups.gloo_of(group)]).start()
        with pytest.raises(RuntimeError) as caught:
            work.wait(timedelta(seconds=20))
        assert torch_groups.is_communication_error(caught.value)
    manager.barrier()


def test_the_parts_of_a_finished_nccl_batch_are_no_wait(monkeypatch):
    def entry(operation, number, state, retired=False):
        fields = {"process_group": ["0", ""], "pg_id": 7, "is_p2p": False, "time_created_ns": 1}
        fields |= {"profiling_name": operation, "collective_seq_id": number}
        return fields | {"state": state, "retired": retired}

    entries = [
        entry("nccl:all_gather", 1, "scheduled"),
        entry("nccl:coalesced", 1, "completed", retired=True),
        entry("nccl:broadcast", 2, "completed"),
        entry("nccl:all_reduce", 3, "started"),
        entry("nccl:all_reduce", 4, "scheduled"),
        entry("gloo:barrier", 1, "scheduled"),
        entry("gloo:all_reduce", 2, "scheduled", retired=True),
    ]
    recorded = entries[:3]
    monkeypatch.setattr(recorder, "_read", lambda name, _: {"entries": recorded * ("nccl" in name)})
    assert recorder.unfinished(0) == {("0", "nccl"): None}
    recorded = entries
    assert recorder.unfinished(0) == {
        ("0", "nccl"): ("nccl:all_reduce", 1),
        ("0", "gloo"): ("gloo:barrier", 1),
    }


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_groups_whose_members_name_them_differently_work(manager):
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    originals = [group.group_name for group in groups]
    for index, group in enumerate(groups):  # As a split of NCCL does.
        group._set_group_name(f"hash{index}{manager.rank}")
    known = {}
    names = [torch_groups.common_name(group, known) for group in groups]
    assert manager.all_gather_object(names) == [names] * 2 and names[0] != names[1]
    assert [manager.group(group).all_reduce(1) for group in groups] == [2, 2]
    for group, name in zip(groups, originals, strict=True):
        group._set_group_name(name)


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_a_groups_timeout_can_be_changed(manager):
    group = dist.new_group([0, 1])
    torch_groups.set_timeout(group, timedelta(seconds=0.2))
    if manager.is_main:
        with pytest.raises(RuntimeError) as caught:
            dist.all_reduce(torch.ones(1), group=group)
        assert torch_groups.is_timeout(caught.value)
    manager.barrier()


@pytest.mark.distributed(world_size=1, config={"device": "cpu"})
def test_what_ddp_keeps_to_itself(manager):
    module = nn.Linear(2, 2)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        module, ["bias"]
    )
    assert torch_ddp.ignored_by_ddp(module) == {"bias"}
    ddp = manager.wrap_ddp(module)
    assert ddp._use_python_reducer is torch_ddp.ddp_reduces_in_python(ddp) is False
    assert not torch_ddp.ddp_averages_active_ranks(ddp)
    with ddp.join(divide_by_initial_world_size=False):
        assert torch_ddp.ddp_averages_active_ranks(ddp)


def name_after_a_failed_init():
    store = dist.HashStore()
    with pytest.raises(RuntimeError), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "absent")
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    torch_groups.forget_failed_init()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    before = store.num_keys()
    torch_groups.default_store().set("key", "value")
    return dist.group.WORLD.group_name, store.num_keys() - before


def test_a_retried_init_starts_from_the_first_group_name(ranks):
    (outcome,) = ranks.run(name_after_a_failed_init, nproc=1, quick_exit=True)
    assert outcome.value == ("0", 1)


def test_all_groups_can_be_unregistered_without_a_shutdown(monkeypatch):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.new_group()
    monkeypatch.setattr(dist.ProcessGroup, "shutdown", lambda group: pytest.fail("shut down"))
    torch_groups.unregister_all_groups()
    assert not dist.is_initialized() and torch_groups.registered_groups() == []


def test_groups_are_listed_while_another_thread_makes_more(monkeypatch):
    """That thread may run after any bytecode, and in the finalizers of any garbage collection."""

    class Group:
        _device_types = ("cpu",)

    listed = {Group(): None for _ in range(100)}
    before, thresholds, tracer = [*listed], gc.get_threshold(), sys.gettrace()
    monkeypatch.setattr(dist.distributed_c10d, "_pg_map", listed)

    def make(*_):
        if len(listed) < 1000:
            listed[Group()] = None

    def at_each_bytecode(frame, *_):
        frame.f_trace_opcodes = True
        make()
        return at_each_bytecode

    gc.callbacks.append(make)
    gc.set_threshold(10)
    sys.settrace(at_each_bytecode)
    try:
        found = torch_groups.registered_groups()
    finally:
        sys.settrace(tracer)
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(make)
    assert found[:100] == before and len(found) < len(listed)


def test_a_barrier_can_be_given_a_default_device(monkeypatch):
    seen = []
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with torch_groups.barriers_on(5):
            dist.barrier()
            monkeypatch.setattr(
                dist.ProcessGroup, "barrier", lambda group, opts: seen.append(opts.device_ids)
            )
            dist.barrier(dist.new_group())
            dist.barrier(device_ids=[0])
        dist.barrier()
    finally:
        dist.destroy_process_group()
    assert seen == [[5], [0], []]


def test_nccls_version_is_known_where_there_is_nccl():
    version = torch_groups.nccl_version()
    assert version >= (2, 0) if dist.is_nccl_available() and torch.version.cuda else version is None


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_gloo_counts_messages_too(manager):
    numbered, group = torch_groups.groups_numbered(), dist.new_group()
    assert (group.group_name, torch_groups.groups_numbered()) == (str(numbered), numbered + 1)
    (dist.send if manager.rank else dist.recv)(torch.ones(1), 1 - manager.rank, group)
    dist.barrier(group)
    assert torch_groups.gloo_count(group) == 2
    dist.monitored_barrier(group)  # One message to rank 0, and one back.
    assert torch_groups.gloo_count(group) == 4


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_a_receive_knows_its_source(manager):
    if manager.rank:
        return dist.send(torch.ones(1), 0)
    (work := dist.irecv(torch.ones(1))).wait()
    assert torch_groups.source_of(work) == 1


def test_the_factory_of_groups_takes_what_its_patch_reads():
    names = list(inspect.signature(getattr(*torch_groups.GROUP_FACTORY)).parameters)
    assert names[:4] == ["group_size", "group_rank", "global_ranks_in_group", "backend"]
    assert names[5] == "group_name"


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_a_timeout_that_was_given_is_told_from_the_default(manager):
    assert not torch_groups.has_own_timeout(dist.new_group())
    assert torch_groups.has_own_timeout(dist.new_group(timeout=timedelta(hours=1)))


@pytest.mark.gpu
def test_the_capture_of_a_cuda_graph_is_noticed():
    x = torch.ones(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        assert torch_autograd.is_capturing()
    assert not torch_autograd.is_capturing()
