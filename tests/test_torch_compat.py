import gc
import weakref

import torch
from torch import nn

from runtime_manager.torch_compat import (
    convert_tensors,
    get_fp32_precision,
    is_dtensor,
    keep_compiler_determinism,
    set_fp32_precision,
    swap_contents,
)


def test_the_onednn_parent_can_be_set_without_the_root():
    root, parent = torch.backends.fp32_precision, get_fp32_precision("mkldnn", "all")
    try:
        set_fp32_precision("mkldnn", "all", "bf16")
        assert torch.backends.mkldnn.fp32_precision == "bf16"
        assert torch.backends.fp32_precision == root
    finally:
        set_fp32_precision("mkldnn", "all", parent)


def test_the_compilers_determinism_is_kept():
    import torch._inductor.config as config

    before = getattr(config, "deterministic", None)
    with keep_compiler_determinism():
        if before is not None:
            config.deterministic = not before
    assert getattr(config, "deterministic", None) == before


def test_swap_keeps_the_object_despite_views_and_weak_references():
    class Tagged(nn.Parameter):
        pass

    parameter = Tagged(torch.empty(2, device="meta"))
    parameter.tag = "no decay"
    calls = []
    parameter.register_hook(lambda grad: calls.append("grad"))
    parameter.register_post_accumulate_grad_hook(lambda tensor: calls.append(tensor is parameter))
    view, reference = parameter[:1], weakref.ref(parameter)

    swap_contents(parameter, torch.ones(2, requires_grad=True))
    gc.collect()
    (parameter * 3).sum().backward()

    assert reference() is parameter and type(parameter) is Tagged and parameter.tag == "no decay"
    assert parameter.tolist() == [1, 1] and parameter.grad.tolist() == [3, 3]
    assert calls == ["grad", True]
    assert view.is_meta and view._base is not parameter


def test_convert_may_leave_tensors_alone():
    module = nn.BatchNorm1d(2)
    weight, mean = module.weight, module.running_mean
    convert_tensors(module, lambda tensor: tensor + 1 if tensor is weight else tensor)
    assert module.weight is weight and weight.tolist() == [2, 2]
    assert module.running_mean is mean


def test_a_plain_tensor_is_no_dtensor():
    assert not is_dtensor(torch.ones(1))


def test_views_on_meta_share_one_storage_object():
    tensor = torch.empty(4, device="meta")
    storages = {t.untyped_storage() for t in (tensor, tensor[1:], tensor.data, tensor.clone())}
    assert len(storages) == 2
