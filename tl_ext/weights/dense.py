"""Refuses the tensors whose values are not simply their bytes."""

import torch
from torch._subclasses import FakeTensor


def require_dense(x: object, name: str) -> None:
    if not isinstance(x, torch.Tensor):
        kind, remedy = type(x).__name__, "make one with torch.as_tensor"
    elif x.is_nested:
        kind, remedy = "a nested one", "unbind() it"
    elif x.layout != torch.strided:
        kind, remedy = f"a {x.layout} one", "call to_dense()"
    elif x.is_quantized:
        kind, remedy = f"a quantised one of {x.dtype}", "call dequantize()"
    elif torch.nn.parameter.is_lazy(x):
        kind, remedy = "an uninitialised one", "run its lazy module first"
    elif type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not isinstance(x, FakeTensor):
        kind, remedy = f"a {type(x).__name__}", "gather or dequantise it"
    else:
        return
    raise TypeError(f"{name} must be a dense torch tensor, not {kind}; {remedy}")
