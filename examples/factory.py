"""An int8 matmul from the factory, on a weight that is preshuffled once. Without a GPU, it is emulated for gfx942."""

import torch

import tl_ext

M, N, K = 256, 256, 512
device, target = ("cuda", None) if torch.cuda.is_available() else ("cpu", "gfx942")

program = tl_ext.tl_matmul(M, N, K, "int8", "int32", "int32", k_pack=2, b_preshuffle=True, target=target)
kernel = tl_ext.compile(program)
print(kernel.get_kernel_source())

a = torch.randint(-128, 128, (M, K), dtype=torch.int8, device=device)
weight = torch.randint(-128, 128, (N, K), dtype=torch.int8, device=device)
c = torch.empty(M, N, dtype=torch.int32, device=device)
run = kernel if device == "cuda" else kernel.emulate
run(a, tl_ext.shuffle_weight(weight, k_pack=2, is_transpose=True, target=target), c)
assert torch.equal(c.double(), a.double() @ weight.double().T)
print(f"On {device}, the result equals torch's.")
