"""The real launchers, running the job scripts of docs/launchers.md."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from runtime_manager.cli import main
from tests.end_to_end.hosts import output

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "launchers.md").read_text()
SCRIPTS = {
    section.partition("\n")[0]: script
    for section in PAGE.split("\n### ")
    for script in re.findall(r"```bash\n(.*?)```", section, re.S)
}
REPORT = Path(__file__).with_name("report.py")
DEMO = ["demo", "--steps", "20"]
# Not `sbatch --wait`, which looks only after 2, 10 and 42 seconds.
SUBMIT = """
job=$(sbatch --parsable --output log job.sh)
while squeue --noheader --jobs "$job" | grep -q .; do sleep 0.3; done
cat log
scontrol show job "$job" | grep -q JobState=COMPLETED
"""


def prepare(directory, title, *arguments):
    """Write the page's script as job.sh, beside a train.py that runs our command or the report."""
    (directory / "job.sh").write_text(SCRIPTS[title])
    program = f"from runtime_manager.cli import main\nraise SystemExit(main({list(arguments)}))"
    if not arguments:
        program = f"import sys\nsys.argv[1:] = ['out']\n{REPORT.read_text()}"
    (directory / "train.py").write_text(program)


def reports(directory):
    return [json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))]


def check(directory, launcher, nodes):
    """`nodes` is the node of each rank. Return the ranks' reports."""
    found = reports(directory)
    assert len(found) == len(nodes)
    for rank, (node, report) in enumerate(zip(nodes, found, strict=True)):
        neighbours = [other for other in range(len(nodes)) if nodes[other] == node]
        assert report["launcher"] == launcher
        assert report["place"] == [node, neighbours.index(rank)]
        assert report["sizes"] == [len(nodes), len(set(nodes)), len(neighbours)]
        assert report["neighbours"] == neighbours
        assert report["jobs"] == [directory.name] * len(nodes)
        if len(set(nodes)) == 1:
            assert report["listens"] == ["127.0.0.1"]
    return found


def val_loss(text):
    (value,) = re.findall(r"^val_loss=(\S+)$", text, re.M)
    return float(value)


@pytest.fixture(scope="module")
def loss_alone(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("alone") / "log"

    def alone():
        with path.open("w") as log, contextlib.redirect_stdout(log):
            return main(DEMO)

    assert ranks.run(alone, nproc=1, timeout=150, quick_exit=True)[0].value == 0
    return pytest.approx(val_loss(path.read_text()), abs=1e-4)


def test_every_script_of_the_page_is_run():
    assert len(SCRIPTS) == PAGE.count("```bash")
    assert [title for title in SCRIPTS if f'"{title}"' not in Path(__file__).read_text()] == []


@pytest.mark.parametrize(
    ("title", "program"),
    [("torchrun", "torchrun"), ("Open MPI", "mpirun.openmpi"), ("Hydra", "mpiexec.hydra")],
)
def test_the_demo_gives_the_same_loss(needs, host, loss_alone, title, program):
    needs(program)
    prepare(host.directory, title, *DEMO)
    assert val_loss(host.run("bash job.sh")) == loss_alone


def test_slurm_saves_on_a_signal_and_resumes_to_the_same_loss(slurm, loss_alone):
    prepare(slurm.directory, "Slurm", *DEMO, "--out", "saved")
    # Twenty steps are too few to aim at, so the first one waits for the signal.
    train = slurm.directory / "train.py"
    plain = train.read_text()
    train.write_text(
        "import pathlib, time, runtime_manager\n"
        "@runtime_manager.DistributedRuntime().on_init\n"
        "def wait_for_signal(manager):\n"
        "    manager.barrier()\n"
        "    pathlib.Path('running').touch()\n"
        "    while not manager.should_stop():\n"
        "        time.sleep(0.05)\n" + plain
    )
    cancel = "(until test -e running; do sleep 0.1; done; scancel --signal=USR1 1) >&2 &"
    assert "stopped at step 1 of 20: saved" in slurm.run(f"{cancel}\n{SUBMIT}")
    train.write_text(plain)
    log = slurm.run(SUBMIT)
    assert "resuming from step 1" in log and val_loss(log) == loss_alone


@pytest.mark.parametrize(
    "jobs",
    [
        {"-N2 -n4 --ntasks-per-node 2 -m block": [0, 0, 1, 1], "-N2 -n3 -m cyclic": [0, 1, 0]},
        {"-N2 -n4": [0, 0, 0, 1], "-n3 -m arbitrary -w 127.0.0.2,127.0.0.1,127.0.0.2": [1, 0, 1]},
    ],
    ids=["block and cyclic", "uneven and arbitrary"],
)
def test_two_srun_jobs_at_once(slurm, jobs):
    first, second = jobs
    slurm.run(
        f"srun {first} python {REPORT} a b &\n"
        # Where Slurm puts a job's tasks depends on which job comes first.
        'until [ -n "$(squeue --noheader --states=running)" ]; do sleep 0.05; done\n'
        f"srun {second} python {REPORT} b a\nwait $!"
    )
    for name, nodes in zip("ab", jobs.values(), strict=True):
        found = check(slurm.directory / name, "slurm", nodes)
        assert [int(report["slurm_node"]) for report in found] == nodes


def test_a_batch_script_is_one_process_and_its_steps_are_separate_jobs(slurm):
    (slurm.directory / "job.sh").write_text(
        "#!/bin/bash -e\n#SBATCH -N2 -n4 --ntasks-per-node 2\n"
        "export RANK=$SLURM_PROCID\n"  # A common mistake: every task gets 0.
        f"srun --overlap -N1 -n2 -r1 python {REPORT} a b &\n"
        f"srun --overlap -N1 -n2 -r1 python {REPORT} b a\nwait $!\n"
        f"unset RANK; python {REPORT} alone"
    )
    log = slurm.run(SUBMIT)
    check(slurm.directory / "a", "slurm", [0, 0])
    check(slurm.directory / "b", "slurm", [0, 0])
    check(slurm.directory / "alone", "none", [0])
    assert log.count("run `srun python ...`") == 1


@pytest.mark.parametrize(
    ("title", "program", "launcher"),
    [
        ("torchrun inside Slurm", "torchrun", "torchrun"),
        ("Open MPI inside Slurm", "mpirun.openmpi", "openmpi"),
        ("Hydra inside Slurm", "mpiexec.hydra", "hydra"),
    ],
)
def test_the_inner_launcher_decides(needs, slurm, title, program, launcher):
    needs(program)
    prepare(slurm.directory, title)
    slurm.run(SUBMIT)
    check(slurm.directory / "out", launcher, [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("program", "launcher"), [("mpirun.openmpi", "openmpi"), ("mpiexec.hydra", "hydra")]
)
def test_two_mpi_jobs_at_once(needs, host, program, launcher):
    needs(program)
    host.resolve({host.name: host.address})  # Which is where gloo would listen.
    wrapped = f"bash -c 'python {REPORT} b a; exit'"  # Then the ranks' parents differ.
    host.run(f"{program} -n 2 python {REPORT} a b </dev/null & {program} -n 2 {wrapped}\nwait $!")
    check(host.directory / "a", launcher, [0, 0])
    check(host.directory / "b", launcher, [0, 0])


def on_both(hosts, directory, own_address=None):
    with (
        hosts[0].start(f"bash job.sh 0 {own_address or hosts[0].address}", directory) as first,
        hosts[1].start(f"bash job.sh 1 {hosts[0].address}", directory) as second,
    ):
        return output(first), output(second)


def test_torchrun_on_two_hosts(hosts, tmp_path):
    for host in hosts:
        host.resolve({other.name: other.address for other in hosts} | {host.name: "127.0.1.1"})
    prepare(tmp_path, "torchrun on several hosts")
    on_both(hosts, tmp_path, "localhost")  # A habit that plain torch allows.
    check(tmp_path / "out", "torchrun", [0, 1])


def test_the_doctor_on_two_hosts_with_no_launcher(hosts, tmp_path):
    prepare(tmp_path, "No launcher", "doctor", "--json")
    report = json.loads(on_both(hosts, tmp_path)[0])
    assert (report["ok"], report["launcher"], report["num_nodes"]) == (True, "env", 2)
    assert [rank["host"] for rank in report["ranks"]] == ["alpha", "beta"]


def test_the_doctor_under_slurm(slurm):
    report = json.loads(slurm.run("srun -N2 -n2 python -m runtime_manager doctor --json"))
    assert (report["ok"], report["launcher"]) == (True, "slurm")
    assert [rank["node_rank"] for rank in report["ranks"]] == [0, 1]
