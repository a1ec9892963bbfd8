"""Putting a collective's results into the autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from runtime_manager.compat import torch_tensors

# Takes the results' gradients and the saved tensors; returns the inputs' gradients. It is made of
# differentiable collectives, so it can be differentiated again.
Rule = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]
# By the name of their collective. These first take the communicator, a key and what the call knew.
RULES: dict[str, Callable[..., Sequence[Tensor]]] = {}


def records(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled()


def is_differentiable(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


class _Collective(torch.autograd.Function):
    """Its first output is an empty token, by which a second derivative finds its way back here."""

    @staticmethod
    def forward(
        ctx: Any, rule: Rule, results: list[Tensor], save: bool, anchor: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rule = rule
        ctx.devices = [tensor.device for tensor in inputs]
        token = torch.empty_like(anchor)
        ctx.save_for_backward(token, *(inputs if save else ()))
        return token, *results

    @staticmethod
    def backward(ctx: Any, _: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        token, *saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = _Tied.apply(token, *grads)  # type: ignore[no-untyped-call]
        due = zip(ctx.rule(grads, saved), ctx.devices, strict=True)
        return None, None, None, None, *(g if g is None else g.to(device) for g, device in due)


class _Tied(torch.autograd.Function):
    """Makes gradients depend on a token.

    A second derivative passes through a collective on each rank whose loss is not linear in the
    result. The others, such as those off `dst`, would otherwise leave them waiting.
    """

    @staticmethod
    def forward(ctx: Any, token: Tensor, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return torch.empty(0, device="cpu"), *grads


def link(
    inputs: Sequence[Tensor], results: Sequence[Tensor], rule: Rule, *, save: bool = False
) -> list[Tensor]:
    """Make `results` record a graph, also on a rank whose own inputs do not: peers need it."""
    inputs = [wait(tensor) if records(tensor) else wait(tensor).detach() for tensor in inputs]
    with torch.inference_mode(False), torch.enable_grad():
        # A copy is saved, so that the caller stays free to overwrite the input.
        inputs = [t.clone() if save or t.is_inference() else t for t in inputs]
        outputs = [t.clone() if t.is_inference() else t.detach() for t in results]
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        linked = _Collective.apply(rule, outputs, save, anchor, *inputs)  # type: ignore[no-untyped-call]
    return list(linked[1:])


class _Waited(torch.autograd.Function):
    """torch's own `wait` returns the data without its graph."""

    @staticmethod
    def forward(ctx: Any, pending: Any) -> Tensor:
        data: Tensor = pending.wait()
        return data.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def wait(tensor: Tensor) -> Tensor:
    """The tensor itself or, for the pending output of a tensor-parallel layer, what it becomes."""
    if type(tensor) is Tensor or not torch_tensors.is_pending(tensor):
        return tensor
    waited: Tensor = _Waited.apply(tensor)  # type: ignore[no-untyped-call]
    return waited
