import jax.numpy as jnp
import numpy as np
import pytest
import torch

from tensortree import TensortreeError, tree


@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16", "float8_e4m3fn"])
def test_tree_functions_accept_pytorch_tensors(dtype_name):
    dtype = getattr(torch, dtype_name)
    tensors = {"w": torch.tensor([3.0, 4.0], requires_grad=True).to(dtype), "bias": None}
    for result, expected in [
        (tree.to_host(tensors), [3, 4]),
        (tree.to_device(tensors), [3, 4]),
        (tree.copy(tensors), [3, 4]),
        (tree.zeros_like(tensors), [0, 0]),
        (tree.axpy(tensors, -0.5, tensors), [1.5, 2]),
        (tree.axpy(tree.to_device(tensors), -0.5, tensors), [1.5, 2]),
    ]:
        assert result["w"].dtype == jnp.dtype(dtype_name) and result["w"].tolist() == expected
    assert tree.norm(tensors) == tree.norm(tree.to_device(tensors)) == 5
    assert f"(2,)   {dtype_name}" in tree.summary(tensors, grads=tensors)
    nan_tensor = torch.tensor(np.nan).to(dtype)
    assert tree.has_nan([nan_tensor]) and not tree.all_finite([nan_tensor]) and tree.all_finite(tensors)
    with pytest.raises(TensortreeError, match=rf"w: float64\[3\] in the first tree, {dtype_name}\[2\]"):
        tree.pair({"w": np.ones(3)}, tensors)


@pytest.mark.parametrize("copy_tree", [tree.copy, tree.to_host, tree.to_device])
def test_copy_shares_no_memory_with_tensor(copy_tree):
    tensor = torch.ones(64, dtype=torch.bfloat16)
    (copy,) = copy_tree([tensor])
    tensor.zero_()
    assert copy.tolist() == [1] * 64
