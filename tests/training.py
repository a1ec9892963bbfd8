"""A small model under each kind of parallelism, and the same training in one plain process."""

import copy

import torch
from torch import nn

from runtime_manager import DistributedRuntime

KINDS = {  # With the numbers of ranks that each can have.
    "plain": (1,),
    "ddp": (1, 2, 3, 4),
    "fsdp": (1, 2, 3, 4),
    "hsdp": (4,),
    "tp": (2, 4),
    "compiled ddp": (2, 3),
}


def kinds(manager):
    """Those that this job can run. The compiler cannot trace the simulator."""
    traceable = manager.device.type != "sim"
    fitting = (kind for kind, sizes in KINDS.items() if manager.world_size in sizes)
    return [kind for kind in fitting if traceable or "compiled" not in kind]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 8), nn.Linear(8, 6)
        self.gain = nn.Parameter(torch.rand(1))  # Leaves all shards but one empty.

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """Returns the mean loss over the tokens that are not padding, as a language model does."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.module = nn.Sequential(Block(), Block())  # Named as DDP's child is.
        self.head = nn.Linear(6, 11)
        self.head.weight = self.embedding.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("scale", torch.rand(6))

    def forward(self, tokens):
        logits = self.head(self.module(self.embedding(tokens.clamp(min=0)) * self.scale))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), ignore_index=-1)


def build(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Model().double()


def texts(count, seed=0):
    """Rows of up to five tokens, padded with -1. Some are all padding."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(11, (count, 5), generator=generator)
    return tokens.masked_fill(
        torch.arange(5) >= torch.randint(6, (count, 1), generator=generator), -1
    )


def count_tokens(batch):
    return (batch >= 0).sum()


def wrap(kind, model):
    """Return the wrapped model, and the group over which to split its data."""
    from torch.distributed.tensor import parallel

    manager = DistributedRuntime()
    if kind == "plain":
        return manager.place_module(model), None
    if kind.endswith("ddp"):
        ddp = manager.wrap_ddp(manager.place_module(model))
        return (ddp if kind == "ddp" else torch.compile(ddp, backend="eager")), None
    if kind == "tp":
        mesh = manager.device_mesh(dp=-1, tp=2)
        plan = {
            "module.*.up": parallel.ColwiseParallel(),
            "module.*.down": parallel.RowwiseParallel(),
        }
        parallel.parallelize_module(manager.place_module(model), mesh["tp"], plan)
        return manager.wrap_fsdp(model, blocks=[Block], mesh=mesh["dp"]), "dp"
    mesh = manager.device_mesh(replicate=2, shard=2) if kind == "hsdp" else None
    return manager.wrap_fsdp(model, blocks=[Block], mesh=mesh), None


def adam(model):
    """With an `eps` so large that the rounding of a gradient near zero does not become a step."""
    return torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3, foreach=False)


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()


def weights(model):
    """A copy of every parameter, gathered by torch alone."""
    return [whole(parameter).clone() for parameter in model.parameters()]


def gradients(model):
    return [whole(p.grad) for p in model.parameters() if p.grad is not None]


def train_step(model, optimizer, micro_batches, max_norm=0.5):
    manager = DistributedRuntime()
    for batch, scale in manager.accumulate(model, micro_batches, weight=count_tokens):
        (model(manager.to_device(batch)) * scale).backward()
    manager.clip_grad_norm_(model, max_norm)
    optimizer.step()
    optimizer.zero_grad()


def train_alone(batches, make_optimizer=adam, max_norm=0.5):
    """The weights after these whole batches, from torch alone."""
    model = copy.deepcopy(build())
    optimizer = make_optimizer(model)
    for batch in batches:
        if count_tokens(batch):
            model(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)
