"""Drawing a program. Each choice shrinks towards the plainest loop."""

import functools
from dataclasses import MISSING, fields, is_dataclass

import torch
from hypothesis import strategies as st

from tests.programs.actions import (
    ACTIONS,
    BackwardOfABranch,
    Export,
    RequiresGrad,
    TenMoreSteps,
    a_part,
    rarely,
)
from tests.programs.model import Model
from tests.programs.runs import runs
from tests.programs.training import OPTIMIZERS, Program

_TIES = [("heads.0", "heads.1"), ("blocks.0.up", "blocks.1.up")]
_OPTIONS = {
    "ddp": {
        "find_unused_parameters": st.just(True),
        "gradient_as_bucket_view": st.just(True),
        "bucket_cap_mb": st.just(1e-4),
    },
    "fsdp": {"blocks": st.just(True), "reshard_after_forward": st.booleans()},
}


def _often(usual, others):
    return rarely.flatmap(lambda is_rare: others if is_rare else usual)


@st.composite
def _models(draw):
    unequal = draw(st.booleans())
    return Model(
        unequal_blocks=unequal,
        tied=draw(_often(st.none(), st.sampled_from(_TIES[:1] if unequal else _TIES))),
        frozen=tuple(draw(st.lists(a_part, max_size=2, unique=True))),
        unused_part=draw(rarely),
        statistics=draw(rarely),
        own_expert=draw(rarely),
    )


@functools.cache
def _steps(wrapper, with_mistakes):
    before, backward, after, step = (
        st.sampled_from(
            [c.strategy for c in choices if wrapper in c.wrappers and c.is_mistake <= with_mistakes]
        ).flatmap(lambda strategy: strategy)
        for choices in ACTIONS.values()
    )
    parts = st.tuples(st.lists(before, max_size=2), backward, st.lists(after, max_size=1), step)
    return parts.map(lambda each: [*each[0], each[1], *each[2], each[3]])


def programs(jobs):
    return _often(_trainings(jobs), runs(jobs))


@st.composite
def _trainings(draw, jobs):
    """Most have no mistake in them, since the first one hides all that follows it."""
    job, with_mistakes = draw(st.sampled_from(jobs)), draw(st.sampled_from([False, False, True]))
    wrapper = draw(st.sampled_from(["ddp", "fsdp"] + ["hsdp"] * (job.ranks == 4)))
    steps = draw(st.lists(_steps(wrapper, with_mistakes), min_size=1, max_size=3))
    actions = [action for step in steps for action in step]
    model = draw(_models())
    options = draw(st.fixed_dictionaries({}, optional=_OPTIONS[wrapper.replace("hsdp", "fsdp")]))
    varies = any(isinstance(each, BackwardOfABranch | RequiresGrad) for each in actions)
    if wrapper == "ddp" and (varies or model.unused_part) and not with_mistakes:
        options["find_unused_parameters"] = True
    is_low = job.mixed_precision and not draw(rarely)
    # Adam would turn the rounding of a small gradient into a whole step.
    optimizers = [each for each in OPTIMIZERS if not (is_low and each == "adamw")]
    return Program(
        job,
        model,
        wrapper,
        options,
        optimizer=draw(st.sampled_from(optimizers)),
        optimizer_first=(with_mistakes or wrapper == "ddp") and draw(rarely),
        actions=(*actions, TenMoreSteps() if with_mistakes and draw(rarely) else Export()),
        dtype=torch.float32 if is_low else torch.float64,
    )


def listing(program):
    """The program as text: what differs from the defaults, and then an action to a line."""
    head = _brief(program, "actions")
    return "\n".join([head, *(f"{n:3}  {_brief(a)}" for n, a in enumerate(program.actions, 1))])


def _brief(value, *hidden):
    if not is_dataclass(value):
        return repr(value)
    shown = (
        f"{each.name}={_brief(getattr(value, each.name))}"
        for each in fields(value)
        if each.name not in hidden
        and (each.default is MISSING or getattr(value, each.name) != each.default)
    )
    return f"{type(value).__name__}({', '.join(shown)})"
