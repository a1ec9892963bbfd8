"""Drawing a program. Each choice shrinks towards the plainest loop."""

from dataclasses import MISSING, fields, is_dataclass

from hypothesis import strategies as st

from tests.programs.actions import ACTIONS, Export, TenMoreSteps, a_part, rarely
from tests.programs.model import Model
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


def _often(plain, others):
    return rarely.flatmap(lambda is_rare: others if is_rare else st.just(plain))


@st.composite
def _models(draw):
    unequal = draw(st.booleans())
    return Model(
        unequal_blocks=unequal,
        tied=draw(_often(None, st.sampled_from(_TIES[:1] if unequal else _TIES))),
        frozen=tuple(draw(st.lists(a_part, max_size=2, unique=True))),
        unused_part=draw(rarely),
        statistics=draw(rarely),
        own_expert=draw(rarely),
    )


@st.composite
def _steps(draw, wrapper):
    before, backward, after, step = (
        st.sampled_from([each for under, each in actions if wrapper in under]).flatmap(lambda s: s)
        for actions in ACTIONS.values()
    )
    return [
        *draw(st.lists(before, max_size=2)),
        draw(backward),
        *draw(st.lists(after, max_size=1)),
        draw(step),
    ]


@st.composite
def programs(draw, jobs):
    job = draw(st.sampled_from(jobs))
    wrapper = draw(st.sampled_from(["ddp", "fsdp"] + ["hsdp"] * (job.ranks == 4)))
    options = _OPTIONS["ddp" if wrapper == "ddp" else "fsdp"]
    steps = draw(st.lists(_steps(wrapper), min_size=1, max_size=4))
    return Program(
        job,
        draw(_models()),
        wrapper,
        draw(st.fixed_dictionaries({}, optional=options)),
        draw(st.sampled_from(list(OPTIMIZERS))),
        draw(rarely) and draw(rarely),
        (
            *(action for step in steps for action in step),
            TenMoreSteps() if draw(rarely) else Export(),
        ),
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
