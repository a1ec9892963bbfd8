"""The things that people do in a training loop. Each runs unchanged on a rank and in the answer.

To add one, write a class with `run`, and say where in a step it comes and how to draw its fields.
"""

import collections
import copy
import functools
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from runtime_manager import MismatchError
from tests.programs.model import BRANCHES, PARTS

PLACES = ("before", "backward", "after backward", "step")
ACTIONS = {place: [] for place in PLACES}  # Of choices, with the plainest first.
Choice = collections.namedtuple("Choice", "strategy wrappers is_mistake")
ALL, DDP, FSDP = ("ddp", "fsdp", "hsdp"), ("ddp",), ("fsdp", "hsdp")

rarely = st.sampled_from([False] * 5 + [True])
a_branch = st.sampled_from(BRANCHES)
a_part = st.sampled_from(PARTS[:-1])  # So that something is left to train.


def action(*places, under=ALL, weight=1, is_mistake=False, **fields):
    """Register a class, with strategies for its fields. It may be registered several times."""

    def register(kind):
        for place in places:
            ACTIONS[place] += [Choice(st.builds(kind, **fields), under, is_mistake)] * weight
        return kind

    return register


mistake = functools.partial(action, is_mistake=True)


# Making gradients


@action("backward", weight=4, zero_grad_after_forward=rarely)
@dataclass(frozen=True)
class Backward:
    zero_grad_after_forward: bool = False

    def run(self, t):
        loss = sum(t.losses())
        if self.zero_grad_after_forward:
            t.model.zero_grad()
        loss.backward()
        t.is_local = False


@action("backward", weight=2, without=a_branch)
@action("backward", under=DDP, without=a_branch, by_rank=st.just(True))
@mistake("backward", under=FSDP, weight=2, without=a_branch, by_rank=st.just(True))
@dataclass(frozen=True)
class BackwardOfABranch:
    without: str
    by_rank: bool = False

    def run(self, t):
        def without(rank):
            return BRANCHES[(BRANCHES.index(self.without) + rank * self.by_rank) % len(BRANCHES)]

        sum(t.losses(without=without)).backward()
        t.is_local = False


@action("backward")
@dataclass(frozen=True)
class BackwardOfTwoForwards:
    def run(self, t):
        sum(t.losses() + t.losses(index=1)).backward()
        t.is_local = False


@action("backward", weight=2, dropped_by=st.sampled_from([None, None, "optimizer", "model"]))
@dataclass(frozen=True)
class BackwardAfterNoSync:
    dropped_by: str | None = None

    def run(self, t):
        with t.no_sync():
            sum(t.losses(index=1)).backward()
        if self.dropped_by:
            getattr(t, self.dropped_by).zero_grad(set_to_none=t.line % 2 == 0)
        Backward().run(t)


_counts = st.tuples(st.integers(1, 3), st.integers(0, 3))
_ends = st.sampled_from([None, None, "continue", "continue after forward"])


@action("backward", weight=3, counts=_counts, at_the_end=_ends)
@mistake("backward", counts=_counts, at_the_end=st.just("break"))
@dataclass(frozen=True)
class Accumulate:
    counts: tuple[int, int]  # Of the first rank's micro-batches, and of each other rank's.
    at_the_end: str | None = None

    def run(self, t):
        t.note_unused([None])
        shares = [
            [t.batch(rank, index, 1 + (rank + index) % 3) for index in range(self.counts[rank > 0])]
            for rank in range(t.size)
        ]
        last = max(map(len, shares)) - 1
        total = sum(len(batch) for share in shares for batch in share)
        for rank in t.ranks:
            if t.manager:
                pairs = t.manager.accumulate(t.model, shares[rank], weight=len)
            else:  # A rank that runs short repeats a batch, which gives its expert a gradient of 0.
                pairs = [(batch, len(batch) / total) for batch in shares[rank]]
                pairs += [(shares[0][0], 0.0)] * (last + 1 - len(pairs))
            for index, (batch, scale) in enumerate(pairs):
                if index == last and self.at_the_end == "break":
                    break
                if index == last and self.at_the_end == "continue":
                    continue
                loss = t.model(batch, rank) * scale
                if index < last or not self.at_the_end:
                    loss.backward()
        t.is_local = t.is_ddp and self.at_the_end == "break"
        t.has_been_local |= bool(self.at_the_end)
        t.awaits_backward = self.at_the_end == "continue after forward" or (
            t.awaits_backward and bool(self.at_the_end)
        )


@action("backward", under=DDP, averages=st.just(True))
@mistake("backward", under=DDP)
@dataclass(frozen=True)
class BackwardUnwrapped:
    averages: bool = False

    def run(self, t):
        sum(t.losses(through=t.module)).backward()
        t.is_local = t.has_been_local = True
        if self.averages:
            AverageByHand().run(t)


# Between backward and the step


@action("after backward", under=DDP)
@dataclass(frozen=True)
class AverageByHand:
    def run(self, t):
        if t.manager:
            gradients = {name: each.grad for name, each in t.shared() if each.grad is not None}
            t.manager.all_reduce(gradients, "mean", inplace=True)
        t.is_local = False


@action("after backward", weight=3, limit=st.sampled_from([0.1, 1000.0]))
@dataclass(frozen=True)
class Clip:
    limit: float

    def run(self, t):
        t.may_fail("gradients that were not averaged are clipped", t.is_local)
        t.clip(self.limit)


@action("after backward", under=DDP)
@dataclass(frozen=True)
class ClipWithTorch:
    def run(self, t):
        t.may_fail("each rank clips by its own norm", t.is_local or t.program.model.own_expert)
        torch.nn.utils.clip_grad_norm_(t.model.parameters(), 0.1)


@action("before", "after backward", weight=2, no_grad=st.sampled_from([True, True, False]))
@dataclass(frozen=True)
class Evaluate:
    no_grad: bool = True

    def run(self, t):
        # Buffers are copied by DDP after a forward that averages, and by FSDP when it gathers.
        has_copied = getattr(t.model, "require_forward_param_sync", not t.awaits_backward)
        t.model.eval()
        with torch.set_grad_enabled(not self.no_grad):
            loss = t.model(t.batch(0), t.ranks[0]).detach()
        t.model.train()
        t.awaits_backward |= not self.no_grad
        if not (t.program.model.own_expert or t.faults):
            if not t.program.model.statistics:
                t.see("the evaluation", loss)
            elif has_copied:
                t.alike[f"the evaluation at line {t.line + 1}"] = round(loss.item(), 9)


@action("before", under=DDP)
@mistake("before", under=FSDP)
@dataclass(frozen=True)
class EvaluateOnOneRank:
    def run(self, t):
        t.may_fail("one rank makes one more forward", not t.is_ddp)
        if 0 in t.ranks:
            with torch.no_grad():
                t.module(t.batch(0), 0)


# Ending a step


@action("step", weight=12, zero_grad=st.sampled_from(["optimizer", "model", "zeros", None]))
@dataclass(frozen=True)
class Step:
    zero_grad: str | None = "optimizer"

    def run(self, t):
        t.may_fail("a step on gradients that were not averaged", t.is_local)
        t.optimizer.step()
        if self.zero_grad:
            owner = t.model if self.zero_grad == "model" else t.optimizer
            owner.zero_grad(set_to_none=self.zero_grad != "zeros")


@action("step", weight=2)
@dataclass(frozen=True)
class SkipTheStep:
    def run(self, t):
        t.optimizer.zero_grad()
        t.is_local = False


@mistake("step", how=st.sampled_from(["skips it", "has another rate"]))
@dataclass(frozen=True)
class StepWhileOneRank:
    how: str

    def run(self, t):
        t.may_fail(f"one rank {self.how}")
        group, is_odd = t.optimizer.param_groups[0], t.size > 1 and t.ranks == [t.size - 1]
        rate = group["lr"]
        group["lr"] = rate * (2 if is_odd else 1)
        if not (is_odd and self.how == "skips it"):
            t.optimizer.step()
        group["lr"] = rate
        t.optimizer.zero_grad()


# Between steps


@action("before", weight=3, part=a_part, trains=st.booleans())
@dataclass(frozen=True)
class RequiresGrad:
    part: str
    trains: bool

    def run(self, t):
        t.module.get_submodule(self.part).requires_grad_(self.trains)


@action("before")
@dataclass(frozen=True)
class Export:
    def run(self, t):
        if t.program.model.own_expert:  # It is refused, but only after it has looked for faults.
            try:
                t.manager and t.manager.full_state_dict(t.model)
            except MismatchError as error:
                if "only the main rank's 'experts.0'" not in str(error):
                    raise
            return
        t.has_exported = t.line
        state = t.manager.full_state_dict(t.model) if t.manager else t.module.state_dict()
        for name, value in (state or {}).items():
            if "running" not in name:
                t.see(f"the export's {name}", value)


@action("before", "after backward", blocking=st.booleans(), unwrapped=st.booleans())
@dataclass(frozen=True)
class Save:
    blocking: bool = True
    unwrapped: bool = False

    def run(self, t):
        if t.faults:  # A load would then give all ranks the first one's weights, and hide it.
            return
        if t.manager:
            state = {"model": t.module if self.unwrapped else t.model, "optimizer": t.optimizer}
            t.saved = t.manager.save_checkpoint(
                t.program.folder, state, keep=1, blocking=self.blocking
            )
        else:
            trainable = [each for each in t.named.values() if each.requires_grad]
            t.saved = *copy.deepcopy((t.module.state_dict(), t.optimizer.state_dict())), trainable


@action("before", weight=3, parts=st.sampled_from(["model optimizer", "model", "optimizer"]))
@dataclass(frozen=True)
class Load:
    parts: str

    def run(self, t):
        if t.faults or not t.saved:
            return
        if t.manager:
            state = {name: getattr(t, name) for name in self.parts.split()}
            t.manager.load_checkpoint(t.program.folder, state)
            return
        weights, moments, trainable = t.saved
        if "model" in self.parts:
            t.module.load_state_dict(weights)
        if "optimizer" in self.parts:
            t.optimizer.load_state_dict(copy.deepcopy(moments))
            for each in trainable:
                each.requires_grad_()


@action("before", part=a_part)
@dataclass(frozen=True)
class MaskGradient:
    part: str

    def run(self, t):
        weight = next(each for name, each in t.named.items() if name.startswith((self.part, "h")))
        if weight.requires_grad:
            weight.register_hook(torch.zeros_like)


@action("before", through_data=st.booleans())
@dataclass(frozen=True)
class ScaleWeights:
    through_data: bool = False

    def run(self, t):
        earlier = t.program.actions[: t.line]
        without_backward = any(
            isinstance(each, Evaluate) or getattr(each, "at_the_end", None) for each in earlier
        )
        t.may_fail("whole copies may be changed", not t.is_ddp and without_backward)
        # Between a forward and its backward FSDP's copies are read only now and then.
        through_data = self.through_data and (t.is_ddp or not t.awaits_backward)
        with torch.no_grad():
            for each in t.model.parameters():
                (each.data if through_data else each).mul_(0.9)


@mistake("before", under=DDP, how=st.sampled_from(["converting", "assigning"]))
@dataclass(frozen=True)
class ReplaceParameters:
    how: str

    def run(self, t):
        t.may_fail("the parameters are replaced")
        if self.how == "converting":
            t.module.float().double().to(t.program.dtype)
        elif not (t.program.model.tied or t.program.model.own_expert):
            t.module.load_state_dict(copy.deepcopy(t.module.state_dict()), assign=True)
            t.make_optimizer()


@action("before", under=DDP, steps=st.integers(1, 8), no_sync=st.booleans())
@dataclass(frozen=True)
class AdaptAndRestore:
    """Meta-learning. The ranks take different numbers of steps."""

    steps: int
    no_sync: bool = False

    def run(self, t):
        t.optimizer.zero_grad()
        t.note_unused([None])
        t.is_local, t.has_been_local = False, True
        if t.manager and not t.awaits_backward:  # Else DDP would average the next backward.
            before = copy.deepcopy(t.module.state_dict())
            _train_alone(t, t.ranks[0], self.steps + t.ranks[0] % 2, self.no_sync)
            t.module.load_state_dict(before)


@action("before", under=DDP, steps=st.integers(1, 12))
@dataclass(frozen=True)
class LocalSgd:
    steps: int

    def run(self, t):
        t.optimizer.zero_grad()
        t.note_unused([None])
        t.is_local, t.has_been_local = False, True
        # Averaging would hide an earlier fault.
        if t.faults or t.program.model.own_expert or t.awaits_backward:
            return
        shared = [each for _, each in t.shared()]
        before, after = [each.detach().clone() for each in shared], []
        for rank in t.ranks:
            _assign(shared, before)
            _train_alone(t, rank, self.steps, no_sync=True)
            after.append([each.detach() / t.size for each in shared])
        means = [sum(parts) for parts in zip(*after, strict=True)]
        _assign(shared, t.manager.all_reduce(means) if t.manager else means)


def _train_alone(t, rank, steps, no_sync):
    optimizer = torch.optim.SGD(t.module.parameters(), 0.01)
    for index in range(steps):
        if no_sync:
            with t.no_sync():
                t.model(t.batch(rank, index), rank).backward()
        else:
            t.module(t.batch(rank, index), rank).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def _assign(parameters, values):
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)


# The end of a program


@dataclass(frozen=True)
class TenMoreSteps:
    """By their end a fault must have been found, with no export to find it."""

    def run(self, t):
        for _ in range(10):
            Backward().run(t)
            Step().run(t)
