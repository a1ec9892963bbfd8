"""Damages one file of a checkpoint at random. The load must give the saved values, or raise.

python -m tests.checkpoint_damages [--damages 1000] [--seed 0]
"""

import argparse
import collections
import random
import tempfile
from pathlib import Path

import torch

from runtime_manager import CheckpointError, launch
from tests.training import adam, build, texts, train_step, whole, wrap

KINDS = "flip", "zero", "cut", "swap", "swap with an older", "remove"


def damage(draw, checkpoint, older):
    file, other = draw.sample(sorted(checkpoint.iterdir()), 2)
    data, kind = bytearray(file.read_bytes()), draw.choice(KINDS)
    at = draw.randrange(len(data))
    if kind == "flip":
        data[at] ^= 1 << draw.randrange(8)
    elif kind == "zero":
        data[at : at + 4096] = bytes(len(data[at : at + 4096]))
    elif kind == "cut":
        del data[at:]
    elif kind == "swap":
        data, _ = other.read_bytes(), other.write_bytes(data)
    else:
        data = (older / file.name).read_bytes()
    file.unlink() if kind == "remove" else file.write_bytes(data)
    return kind, file.name


def seen(state, own):
    moments = [x for each in state["optimizer"].state.values() for x in each.values()]
    tensors = [*state["model"].state_dict().values(), *moments, own["x"], torch.get_rng_state()]
    return [state["step"], [whole(each).tolist() for each in tensors]]


def run(manager, folder, damages, seed):
    """Return how many loads raised, and how many gave the saved values."""
    model, _ = wrap("fsdp", build())
    state, own = {"model": model, "optimizer": adam(model)}, {}
    saved = []
    for state["step"] in (1, 2):
        own["x"] = torch.rand(500) + manager.rank
        train_step(model, state["optimizer"], [texts(4)])
        saved.append(manager.save_checkpoint(folder, state, per_rank=own))
    older, newest = saved
    expected, draw, report = seen(state, own), random.Random(seed), collections.Counter()
    files = {file: file.read_bytes() for file in newest.iterdir()}
    for _ in range(damages):
        kind, name = manager.run_on_main(damage, draw, newest, older)
        try:
            manager.load_checkpoint(folder, state, per_rank=own, missing_ok=True)
        except CheckpointError as error:
            assert name in str(error) or kind.startswith("swap"), (kind, name, error)
            report["refused"] += 1
        else:
            assert seen(state, own) == expected, (kind, name)
            report["right"] += 1
            manager.load_checkpoint(older, state, per_rank=own)
        manager.run_on_main(lambda: [file.write_bytes(data) for file, data in files.items()])
    return dict(report)


if __name__ == "__main__":
    from tests import checkpoint_damages  # So that the ranks import the functions by name.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--damages", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        arguments = Path(name), options.damages, options.seed
        print(launch(checkpoint_damages.run, *arguments, nproc=2, config={"device": "cpu"})[0])
