"""Ranks on two hosts, with nothing set but their identity and the address of rank 0."""

import contextlib
import os
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime, PeerError, StartupError
from runtime_manager.comm.backends.shm.segment import missing_kernel
from tests.cli import scenes
from tests.end_to_end.exercises import exercise
from tests.end_to_end.hosts import enter, srun_variables, two_hosts
from tests.end_to_end.report import observe

pytestmark = pytest.mark.slow

TRANSPORT = missing_kernel() or "shared memory within each host, torch.distributed between hosts"


@pytest.fixture
def spread(ranks):
    """Start `fn` with rank i on `placement[i]`. The address is that of rank 0's host."""

    def start(fn, placement, **variables):
        pids = [host.pid for host in placement]

        def rank():
            enter(pids[int(os.environ["RANK"])])
            return fn()

        unset = ("_RUNTIME_MANAGER_LAUNCH", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
        env = dict.fromkeys((*unset, "GLOO_SOCKET_IFNAME")) | {"MASTER_ADDR": placement[0].address}
        return ranks.start(rank, nproc=len(pids), env=env | variables, quick_exit=True)

    return start


def results(job):
    with job:
        if not job.wait(120):
            job.collect_stacks()
        outcomes = job.finish()
    assert all(o.returned for o in outcomes), "\n".join(o.traceback + o.stack for o in outcomes)
    return [outcome.value for outcome in outcomes]


def look_around(**config):
    with DistributedRuntime(start_timeout=30, timeout=30, **config) as manager:
        own = torch.ones(1)
        dist.all_reduce(own, group=dist.new_group())  # The user's own groups connect too.
        assert own.item() == manager.world_size
        return observe(manager)


def add_private_network(host, address):
    host.configure(
        "ip link add docker0 type veth peer name inner; ip link set docker0 up;"
        f"ip address add {address}/24 dev docker0"
    )


def check_two_and_one(found):
    assert [rank["place"] for rank in found] == [[0, 0], [0, 1], [1, 0]]
    assert [rank["sizes"] for rank in found] == [[3, 2, 2], [3, 2, 2], [3, 2, 1]]
    assert [rank["neighbours"] for rank in found] == [[0, 1], [0, 1], [2]]
    assert all(TRANSPORT in rank["description"] for rank in found)


@pytest.mark.parametrize("own_name", ["right", "127.0.1.1", "unknown", "stale", "another network"])
def test_whatever_a_hosts_name_resolves_to(hosts, spread, own_name):
    first, second = hosts
    for index, host in enumerate(hosts, 1):
        if own_name == "another network":
            add_private_network(host, f"172.17.{index}.1")
        own = {
            "right": host.address,
            "127.0.1.1": "127.0.1.1",
            "stale": f"10.0.0.10{index}",
            "another network": f"172.17.{index}.1",
        }
        if own_name != "unknown":
            host.resolve({h.name: h.address for h in hosts} | {host.name: own[own_name]})
    address = first.address if own_name in ("unknown", "stale") else first.name
    check_two_and_one(results(spread(look_around, [first, first, second], MASTER_ADDR=address)))


def test_a_network_with_only_ipv6(needs, spread):
    needs()
    with two_hosts(networks=("fd00::1/64", "fd00::2/64")) as (first, second):
        check_two_and_one(results(spread(look_around, [first, first, second])))


@pytest.mark.parametrize("own_name", ["127.0.1.1", "172.17.0.1"])
def test_meeting_in_a_file(hosts, spread, tmp_path, own_name):
    first, second = hosts
    for host in hosts:
        add_private_network(host, "172.17.0.1")
        host.resolve({host.name: own_name})
    url = f"file://{tmp_path}/meet"
    job = spread(lambda: look_around(init_method=url), [first, first, second], MASTER_ADDR=None)
    check_two_and_one(results(job))


@pytest.mark.parametrize(
    "on_first_host",
    [{}, {"MASTER_ADDR": "localhost"}, {"MASTER_ADDR": "localhost", "LOCAL_WORLD_SIZE": "2"}],
    ids=["address", "localhost", "localhost and size"],
)
def test_an_adopted_group(hosts, spread, on_first_host):
    def rank():
        if socket.gethostname() == "alpha":
            os.environ |= on_first_host
        dist.init_process_group("gloo")
        return look_around()

    first, second = hosts
    for host in hosts:
        host.resolve({host.name: host.address})
    check_two_and_one(results(spread(rank, [first, first, second], MASTER_PORT="29500")))


@pytest.mark.parametrize(
    ("address", "sign"),
    [
        ("localhost", {"LOCAL_WORLD_SIZE": "1"}),
        ("localhost", {"PET_NNODES": "2"}),
        ("127.0.1.1", {"NNODES": "2"}),
        ("0.0.0.0", {}),
    ],
    ids=str,
)
def test_the_first_host_calls_itself_by_a_local_address(hosts, spread, address, sign):
    def rank():
        if socket.gethostname() == "alpha":
            os.environ["MASTER_ADDR"] = address
        return look_around()

    assert [rank["place"] for rank in results(spread(rank, hosts, **sign))] == [[0, 0], [1, 0]]


def test_with_no_sign_of_a_second_host_localhost_keeps_it_out(hosts, spread):
    def rank():
        if socket.gethostname() == "alpha":
            os.environ["MASTER_ADDR"] = "localhost"
        with pytest.raises(StartupError) as caught:
            DistributedRuntime(start_timeout=1).start()
        return caught.value

    errors = results(spread(rank, hosts))
    assert "set LOCAL_WORLD_SIZE" in str(errors[0]) and "refused" in str(errors[1])


def test_an_address_that_forwards_only_the_stores_port(hosts, spread):
    """As a Kubernetes service does. The proxy is a thread of the second host's rank."""

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    def forward(listener):
        while True:
            near, far = listener.accept()[0], socket.socket()
            if far.connect_ex((store_host, 29500)) == 0:
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()
            else:
                near.close()

    def rank():
        if socket.gethostname() == "beta":
            listener = socket.create_server(("10.0.0.99", 29500))
            threading.Thread(target=forward, args=[listener], daemon=True).start()
        return look_around()

    store_host = hosts[0].address
    hosts[1].configure("ip address add 10.0.0.99/24 dev eth0")
    found = results(spread(rank, hosts, MASTER_ADDR="10.0.0.99"))
    assert [rank["place"] for rank in found] == [[0, 0], [1, 0]]


@pytest.mark.parametrize("case", ["srun", "MPI in Slurm", "init_method", "one host by name"])
def test_other_libraries_find_the_store_by_the_exported_variables(hosts, spread, case):
    def rank():
        index, config = os.environ.pop("RANK"), {}
        del os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"]
        if case == "srun":
            os.environ |= srun_variables(int(index))
        elif case == "MPI in Slurm":
            os.environ |= {"OMPI_COMM_WORLD_RANK": index, "OMPI_COMM_WORLD_SIZE": "2"}
            os.environ |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "alpha,beta"}
        elif case == "init_method":
            config = {"init_method": f"tcp://alpha:1234?rank={index}&world_size=2"}
        else:
            config = {"rank": int(index), "world_size": 2, "local_world_size": 2}
            os.environ["MASTER_ADDR"] = "alpha"
        before = dict(os.environ)
        with DistributedRuntime(start_timeout=30, **config):
            store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=30)))
            store.set(f"from {rank}", os.environ["NODE_RANK"])
            nodes = [int(store.get(f"from {other}")) for other in range(size)]
        assert dict(os.environ) == before
        return nodes

    for host in hosts:
        host.resolve({other.name: other.address for other in hosts})
    placement, nodes = ([hosts[0]] * 2, [0, 0]) if case == "one host by name" else (hosts, [0, 1])
    assert results(spread(rank, placement)) == [nodes] * 2


def test_round_robin_with_a_deep_tree(hosts, spread):
    found = results(spread(look_around, [*hosts] * 5 + [hosts[0]]))
    assert [rank["place"] for rank in found] == [[rank % 2, rank // 2] for rank in range(11)]


def test_collectives_and_main_first(hosts, spread):
    def rank():
        with DistributedRuntime(timeout=60) as manager:
            exercise(manager)
            with manager.main_first(local=True):
                if manager.is_local_main:
                    time.sleep(0.3)
                with open("/dev/shm/order", "a+") as order:
                    order.write(str(manager.rank))
                    order.seek(0)
                    return order.read(), manager.is_local_main

    first, second = hosts
    for placement, expected in [
        ([first, first, second], [("0", True), ("01", False), ("2", True)]),
        ([first, second, second], [("0", True), ("1", True), ("12", False)]),
    ]:
        assert results(spread(rank, placement)) == expected
        for host in hosts:
            host.configure('rm /dev/shm/order; test -z "$(ls -A /dev/shm)"')


@pytest.mark.parametrize("busy_in", ["barrier", "backward"])
def test_a_cut_cable_names_the_other_side(hosts, spread, tmp_path, busy_in):
    def rank():
        with pytest.raises(PeerError) as caught, DistributedRuntime(heartbeat_timeout=3) as manager:
            ddp = manager.wrap_ddp(torch.nn.Linear(2, 2))
            (tmp_path / str(manager.rank)).touch()
            while True:
                manager.barrier() if busy_in == "barrier" else ddp(torch.ones(2)).sum().backward()
        return caught.value, time.monotonic()

    first, second = hosts
    with spread(rank, [first, first, second]) as job:
        assert job.wait_until(lambda: len(list(tmp_path.iterdir())) == 3, 60)
        second.configure("ip link set eth0 down")
        cut = time.monotonic()
        errors, moments = zip(*results(job), strict=True)
    assert [error.ranks for error in errors] == [(2,), (2,), (0, 1)], errors
    assert "host beta" in str(errors[0]) and "host alpha" in str(errors[2])
    assert max(moments) - cut < 3 + 3


def test_a_wrong_address_is_explained_on_both_sides(hosts, spread):
    def rank():
        with pytest.raises(StartupError) as caught:
            DistributedRuntime(start_timeout=1).start()
        return caught.value

    errors = results(spread(rank, hosts, MASTER_ADDR=hosts[1].address))
    assert [error.ranks for error in errors] == [(1,), (0,)]
    assert all(f"MASTER_ADDR={hosts[1].address}" in str(error) for error in errors)


def test_a_job_known_to_be_on_one_host_listens_on_loopback_only(hosts, spread):
    def rank():
        with DistributedRuntime() as manager:
            manager.new_group([0, 1, 2]).all_reduce(torch.ones(1 << 20))
            manager.device_mesh(dp=3)
            return observe(manager)["listens"]

    host = hosts[0]
    host.resolve({host.name: host.address})  # Which is where gloo would listen.
    assert results(spread(rank, [host] * 3, LOCAL_WORLD_SIZE="3")) == [["127.0.0.1"]] * 3


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("second_name", "damage", "reason"),
    [
        ("alpha", "true", "is not that of the other ranks"),
        ("beta", "mount -o remount,size=64k /dev/shm", "No space left"),
        ("beta", "mount -t tmpfs empty /dev; mknod /dev/null c 1 3", "No such file"),
    ],
    ids=["one name, two memories", "full", "missing"],
)
def test_without_shared_memory_all_fall_back(needs, spread, second_name, damage, reason):
    def rank():
        with DistributedRuntime(timeout=60) as manager:
            exercise(manager)
            return socket.gethostname(), manager.describe()

    needs()
    with two_hosts(names=("alpha", second_name)) as (first, second):
        second.configure(damage)
        found = results(spread(rank, [first, second, second]))
    assert [name for name, _ in found] == ["alpha", second_name, second_name]
    for _, description in found:
        assert "torch.distributed (rank" in description and reason in description


def test_status_sees_the_ranks_of_other_hosts(hosts, spread, ranks, tmp_path):
    def on(host, *arguments):
        def ask(pid):
            enter(pid)
            return scenes.status(*arguments)

        return results(ranks.start(ask, host.pid, nproc=1, quick_exit=True))[0]

    with spread(lambda: scenes.play(tmp_path), [hosts[0]] * 2 + [hosts[1]] * 2) as job:
        scenes.follow(job, tmp_path, lambda *arguments: on(hosts[1], *arguments))


def test_status_takes_the_only_job_or_lists_them(hosts, spread, ranks):
    def wait():
        with DistributedRuntime(device="cpu"):
            time.sleep(120)

    def ask(pid):
        enter(pid)
        return scenes.status()

    def until(text):
        def look():
            return text in results(ranks.start(ask, pid, nproc=1, quick_exit=True))[0][1]

        assert first.wait_until(look, 30)

    pid = hosts[0].pid
    with spread(wait, hosts[:1]) as first:
        until("The job is running on 1 rank.")
        with spread(wait, hosts[:1], MASTER_PORT="29501") as second:
            until(f"pid {second.ranks[0].pid}: rank 0 of 1")
