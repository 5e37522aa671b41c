"""An int8 matmul from the factory, on a weight that is preshuffled once."""

import torch

import tl_ext

M, N, K = 256, 256, 512
target = None if torch.cuda.is_available() else "sm_90a"

program = tl_ext.tl_matmul(M, N, K, "int8", "int32", "int32", k_pack=2, b_preshuffle=True, target=target)
kernel = tl_ext.compile(program)
print(kernel.get_kernel_source())
print(kernel.resources)

if torch.cuda.is_available():
    a = torch.randint(-128, 128, (M, K), dtype=torch.int8, device="cuda")
    weight = torch.randint(-128, 128, (N, K), dtype=torch.int8, device="cuda")
    c = torch.empty(M, N, dtype=torch.int32, device="cuda")
    kernel(a, tl_ext.shuffle_weight(weight, k_pack=2, is_transpose=True), c)
    assert torch.equal(c.double(), a.double() @ weight.double().T)
    print("The result equals torch's.")
else:
    print("Built, but not run: there is no GPU.")
