"""What we assume of the private API of torch's serialization."""

import ctypes
import io
import os
import pickle

import pytest
import torch

from runtime_manager.compat import torch_checkpoint


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "tensor", [torch.rand(3, 4).T, torch.ones(0), torch.tensor(1j).conj(), torch.ones(2).bfloat16()]
)
def test_a_tensor_is_read_where_its_bytes_are(tensor):
    found = torch_checkpoint.tensor_in(data := saved(tensor))
    start = ctypes.cast(data, ctypes.c_void_p).value
    assert torch.equal(found, tensor)
    assert not tensor.numel() or start < found.data_ptr() < start + len(data)


def test_only_a_tensor_is_read_so():
    with pytest.raises(pickle.UnpicklingError):
        torch_checkpoint.tensor_in(saved(os.getcwd))


def test_an_entry_of_the_index_keeps_its_checksum():
    entry = pickle.loads(pickle.dumps(torch_checkpoint.stored_at("file", 1, 2, "sum")))
    assert (entry.relative_path, entry.offset, entry.length, entry.checksum) == (
        "file",
        1,
        2,
        "sum",
    )
