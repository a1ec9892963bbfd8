"""Modules whose function depends on more than their dense parameters and buffers.

Each is made from the global seed, and has a plain `nn.Linear`, so that DDP and FSDP take it.
"""

import torch
from torch import nn
from torch.ao import quantization

INPUT = torch.linspace(-1, 1, 16).view(4, 4)


def with_head(*layers):
    return nn.Sequential(*layers, nn.Linear(4, 4, device="cpu"))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4))
        self.set_extra_state({"temperature": torch.rand(()).item(), "shift": torch.rand(4)})

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state

    def forward(self, x):
        return x * self.weight / self.settings["temperature"] + self.settings["shift"]


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.rand(()).item()

    def forward(self, x):
        return x + self.offset


class Unsettable(Offset):
    def get_extra_state(self):
        return {"offset": self.offset}


def save_offset(module, state, prefix, metadata):
    state[f"{prefix}offset"] = module.offset


def load_offset(module, state, prefix, *rest):
    module.offset = state.pop(f"{prefix}offset")


def hooked():
    layer = Offset()
    layer.register_state_dict_post_hook(save_offset)
    layer.register_load_state_dict_pre_hook(load_offset)
    return with_head(layer)


class Merging(nn.Module):
    """As loralib does, it adds its update to the weight for evaluation."""

    def __init__(self):
        super().__init__()
        self.weight, self.update = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.update.data if mode else self.update.data
        self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x * (self.weight if self.merged else self.weight + self.update)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell, self.linear = nn.LSTM(4, 4), nn.GRUCell(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(self.cell(self.lstm(x.unsqueeze(1))[0].squeeze(1)))


def dynamic():
    return quantization.quantize_dynamic(nn.Sequential(Recurrent()))


def static():
    layers = nn.Conv1d(4, 4, 1), nn.ELU(), nn.PReLU(), nn.Linear(4, 4)
    model = nn.Sequential(
        nn.Unflatten(0, (1, 4)), quantization.QuantStub(), *layers, quantization.DeQuantStub()
    )
    model.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(model.eval())
    prepared(torch.randn(4, 4))
    return quantization.convert(prepared)


class Scaled(torch.Tensor):
    """An int8 tensor whose meaning depends on its attributes."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def random(cls):
        made = torch.randint(-9, 9, (4,), dtype=torch.int8).as_subclass(cls)
        made.scale, made.offsets = torch.rand(()).item(), [torch.rand(4)]
        return made

    def values(self):
        return self.float() * self.scale + self.offsets[0]


class Packed(torch.Tensor):
    """A wrapper around int8 data and a scale, which supports next to nothing."""

    @staticmethod
    def __new__(cls, codes, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        made.codes, made.scale = codes, scale
        return made

    @classmethod
    def random(cls):
        return cls(torch.randint(-9, 9, (4,), dtype=torch.int8), torch.rand(()))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.detach.default:
            raise NotImplementedError(f"Packed has no {func}")
        return cls(args[0].codes, args[0].scale)

    def values(self):
        return self.codes * self.scale


class Adds(nn.Module):
    """Adds a frozen tensor of any kind."""

    def __init__(self, tensor, as_parameter=False):
        super().__init__()
        if as_parameter:
            self.term = nn.Parameter(tensor, requires_grad=False)
        else:
            self.register_buffer("term", tensor)

    def forward(self, x):
        if isinstance(self.term, (Scaled, Packed)):
            return x + self.term.values()
        return (
            x + (self.term.dequantize() if self.term.is_quantized else self.term.to_dense()).float()
        )


def sparse(convert=torch.Tensor.to_sparse):
    """How many elements it stores depends on the seed."""
    return convert(torch.randn(4, 4).relu())


def quantized():
    return torch.quantize_per_tensor(torch.rand(4), torch.rand(()).item() / 9, 3, torch.quint8)


def parametrized():
    utils = nn.utils.parametrizations
    return with_head(utils.spectral_norm(nn.Linear(4, 4)), utils.orthogonal(nn.Linear(4, 4)))


EVERYWHERE = {
    "extra state": lambda: with_head(Tempered()),
    "hooks": hooked,
    "merging": lambda: with_head(Merging()),
    "dynamic": lambda: with_head(dynamic()),
    "static": lambda: with_head(static()),
    "parametrized": parametrized,
    "subclass": lambda: with_head(Adds(Scaled.random())),
    "int16": lambda: with_head(Adds(torch.randint(99, (4,), dtype=torch.int16))),
    "float8": lambda: with_head(Adds(torch.rand(4).to(torch.float8_e4m3fn))),
}
if hasattr(torch.jit, "script"):
    EVERYWHERE |= {
        "scripted dynamic": lambda: with_head(torch.jit.script(dynamic())),
        "scripted static": lambda: with_head(torch.jit.script(static())),
        "scripted dropout": lambda: with_head(torch.jit.script(nn.Sequential(nn.Dropout()))),
    }

# These have no dense memory, so they cannot leave meta or be sharded.
NOT_DENSE = {
    "coo": lambda: with_head(Adds(sparse())),
    "csr": lambda: with_head(Adds(sparse(torch.Tensor.to_sparse_csr))),
    "sparse parameter": lambda: with_head(Adds(sparse(), as_parameter=True)),
    "quantized": lambda: with_head(Adds(quantized())),
    "wrapper": lambda: with_head(Adds(Packed.random())),
    "wrapper parameter": lambda: with_head(Adds(Packed.random(), as_parameter=True)),
}
