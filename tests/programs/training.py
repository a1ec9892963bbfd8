"""What a program's actions work on: one rank's model, or one plain process that plays all ranks."""

import contextlib
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.programs.model import Block, Model, Net, batch

# `foreach` cannot mix shards with the parameters that FSDP ignores.
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.02, foreach=False),
    "momentum": lambda parameters: torch.optim.SGD(
        parameters, 0.01, 0.9, weight_decay=0.1, foreach=False
    ),
    # With so large an `eps`, the rounding of a gradient near zero does not become a step.
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.02, eps=1e-3, foreach=False),
}


@dataclass(frozen=True)
class Job:
    device: str = "cpu"
    ranks: int = 2
    shared_memory: bool = True
    mixed_precision: str | None = None


@dataclass(frozen=True)
class Program:
    job: Job
    model: Model
    wrapper: str  # "ddp", "fsdp" or "hsdp"
    options: dict = field(default_factory=dict)
    optimizer: str = "sgd"
    optimizer_first: bool = False
    actions: tuple = ()
    dtype: torch.dtype = torch.float64  # Which `mixed_precision` leaves alone.
    folder: str | None = None

    def answer(self):
        return Training(self)

    def parts(self, folder):
        """What jobs run, one after the other. They may leave files in `folder`."""
        return [replace(self, folder=folder)]

    def on(self, manager):
        return Training(self, manager)


class Autocast(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args):
        with torch.autocast("cpu", torch.bfloat16):
            return self.module(*args).float()


class Training:
    """Without a `manager` this is the answer, in plain torch.

    Attributes:
        ranks: Those whose batches this process takes.
        faults: Why the program may end in an error. Actions add to it with `may_fail`.
        is_local: Whether the ranks would have different gradients now.
        awaits_backward: Whether the wrapper's last forward with gradients has had no backward.
        seen: What the program has observed, by name. It must be what the answer has.
        alike: The same for what must only be equal on all ranks.
        saved: What the latest `Save` has left for a `Load`.
    """

    def __init__(self, program, manager=None):
        self.program, self.manager, self.size = program, manager, program.job.ranks
        self.ranks = [manager.rank] if manager else list(range(self.size))
        self.device = manager.device if manager else "cpu"
        self.is_ddp = program.wrapper == "ddp"
        self.faults, self.seen, self.alike = [], {}, {}
        self.is_local = self.has_been_local = self.awaits_backward = False
        self.line, self.has_exported, self.saved = 0, None, None
        self.module = self.model = Net(program.model, self.ranks).to(self.device, program.dtype)
        self.named = dict(self.module.named_parameters())
        if program.optimizer_first:
            self.make_optimizer()
        self.may_fail("the optimizer is made first", program.optimizer_first and not self.is_ddp)
        if manager:
            self.model = self._wrap(manager, dict(program.options))
        else:
            self.model = Autocast(self.module) if program.job.mixed_precision else self.module
            for expert in self.module.experts:  # A rank does not divide its loss by the ranks.
                expert.register_hook(lambda gradient: gradient * self.size)
        if not program.optimizer_first:
            self.make_optimizer()
        self.reduced = {name for name, each in self.shared() if each.requires_grad}

    def _wrap(self, manager, options):
        if self.is_ddp:
            ignored = [f"experts.{index}" for index in range(len(self.module.experts))]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
                self.module, ignored
            )
            return manager.wrap_ddp(self.module, **options)
        if self.program.wrapper == "hsdp":
            options["mesh"] = manager.device_mesh(replicate=2, shard=2)
        blocks = [Block] if options.pop("blocks", False) else []
        ignored = set(self.module.experts)
        own = {expert: expert.detach().clone() for expert in ignored}
        manager.wrap_fsdp(self.module, blocks=blocks, ignored_params=ignored, **options)
        for expert, value in own.items():  # They have been given the first rank's values too.
            expert.data.copy_(value)
        return self.module

    def run(self):
        for line, action in enumerate(self.program.actions):
            self.line = line
            action.run(self)
            self.has_been_local |= self.is_local or self.awaits_backward
        if self.manager and self.saved:
            self.manager.wait_for_checkpoint()
        for name, value in self.module.state_dict().items():
            is_expert = name.startswith("experts.")
            if not (self.is_ddp or is_expert) and self.has_exported == self.line:
                continue  # Gathering it again would take a fifth of the time.
            if is_expert:
                name = f"the expert of rank {self.ranks[int(name.removeprefix('experts.'))]}"
            if "running" not in name:
                self.see(name, value.full_tensor() if hasattr(value, "full_tensor") else value)

    def tolerance(self, name):
        """In bfloat16 a loss is off by a few percent, and so is what a step adds to a weight."""
        if self.program.dtype == torch.float64:
            return 1e-7
        return 5e-2 if "evaluation" in name else 3e-3

    def make_optimizer(self):
        self.named = dict(self.module.named_parameters())
        self.optimizer = OPTIMIZERS[self.program.optimizer](list(self.named.values()))

    def shared(self):
        """The optimizer's parameters, but for the experts."""
        return [pair for pair in self.named.items() if not pair[0].startswith("experts.")]

    def may_fail(self, reason, condition=True):
        if condition:
            self.faults.append(reason)

    def see(self, name, tensor):
        self.seen[f"{name}, at line {self.line + 1}"] = tensor.detach().cpu().numpy().copy()

    def batch(self, rank, index=0, size=2):
        return batch(self.line, rank, index, size=size).to(self.device, self.program.dtype)

    def losses(self, through=None, without=lambda rank: None, index=0):
        """This process's part of the mean loss over all ranks, as one term for each of `ranks`."""
        self.awaits_backward &= through is not None
        self.note_unused(map(without, range(self.size)))
        model = self.model if through is None else through
        losses = [model(self.batch(r, index), r, without(r)) / len(self.ranks) for r in self.ranks]
        self.see("the bits of an activation", torch.tensor(self.module.bits))
        return losses

    def note_unused(self, parts):
        parts = set(parts)
        is_frozen = any(not p.requires_grad for name, p in self.shared() if name in self.reduced)
        if not self.is_ddp:
            self.may_fail("the ranks take different branches", len(parts) > 1)
        elif not self.program.options.get("find_unused_parameters"):
            has_unused = is_frozen or parts != {None} or self.program.model.unused_part
            self.may_fail("a parameter gets no gradient", has_unused)
        elif is_frozen or parts != {None}:
            # Only a backward that averages makes DDP forget which parameters were used.
            self.may_fail("torch misses a gradient", self.has_been_local)

    def no_sync(self):
        return self.manager.no_sync(self.model) if self.manager else contextlib.nullcontext()

    def clip(self, limit):
        clip = self.manager.clip_grad_norm_ if self.manager else nn.utils.clip_grad_norm_
        return clip(list(self.named.values()), limit)
