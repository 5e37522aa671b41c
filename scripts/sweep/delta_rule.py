"""The gated delta rule's steps in float64, under the names that the examples import from the fla package.

Tensors are [batch, tokens, heads, ...], and states [batch, chunks, heads, keys, values]. `g` is the log of the decay,
summed within each chunk.
"""

from typing import Any

import torch
from torch import Tensor

_CHUNK = 64


def chunk_local_cumsum(g: Tensor, chunk_size: int, reverse: bool = False, **_: Any) -> Tensor:
    (parts,), axes = _chunked(g), [3] * reverse
    return _joined(parts.flip(axes).cumsum(3).flip(axes), g)


def chunk_scaled_dot_kkt_fwd(k: Tensor, beta: Tensor, g: Tensor, **_: Any) -> Tensor:
    return _joined(_interactions(*_chunked(k, beta, g)), k)


def recompute_w_u_fwd(k: Tensor, v: Tensor, beta: Tensor, g: Tensor, a: Tensor, _: None) -> list[Tensor]:
    return [_joined(x, k) for x in _w_and_u(*_chunked(k, v, beta, g, a))]


def bwd_prepare_wy_repr(*tensors: Tensor, **_: Any) -> list[Tensor]:
    """`a` stands for the inverse of the identity plus the interactions."""
    k, v, g, beta, a, dw, du = (x.requires_grad_() for x in _chunked(*tensors))
    (da,) = torch.autograd.grad(_w_and_u(k, v, beta, g, a), a, (dw, du))
    outputs, weights = (*_w_and_u(k, v, beta, g, a), _interactions(k, beta, g)), (dw, du, -a.mT @ da.tril(-1) @ a.mT)
    return [
        *map(_joined, torch.autograd.grad(outputs, (k, v, beta, g), weights), [*tensors[:2], tensors[3], tensors[2]])
    ]


def chunk_fwd_o(q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, scale: float, **_: Any) -> Tensor:
    return _joined(scale * _output(*_chunked(q, k, v, g), h.double()), v)


def chunk_gated_delta_rule_fwd_h(k: Tensor, w: Tensor, u: Tensor, g: Tensor, initial_state: Tensor, **_: Any) -> Any:
    states, values = [initial_state.double()], []
    for keys, ws, us, gs in zip(*(x.unbind(1) for x in _chunked(k, w, u, g)), strict=True):
        values.append(us - ws @ states[-1])
        states.append(_next_state(keys, values[-1], gs, states[-1]))
    return torch.stack(states[:-1], 1), _joined(torch.stack(values, 1), u), states[-1]


def chunk_gated_delta_rule_bwd_dhu(*arguments: Any) -> Any:
    q, k, w, g, _, final, do, dv, scale = arguments
    states, values = [final.double()], []
    for qs, ks, ws, gs, dos, dvs in [*zip(*(x.unbind(1) for x in _chunked(q, k, w, g, do, dv)), strict=True)][::-1]:
        values.insert(0, dvs + ks * _decay(gs[..., -1:, :] - gs) @ states[0])
        states.insert(0, states[0] * gs[..., -1:, :].exp() + scale * (qs * gs.exp()).mT @ dos - ws.mT @ values[0])
    return torch.stack(states[1:], 1).to(q.dtype), states[0].float(), _joined(torch.stack(values, 1), dv)


def chunk_bwd_dqkwg(*tensors: Any, scale: float, **_: Any) -> list[Tensor]:
    q, k, v, g, do, h, dh, dv, _ = tensors
    like, h, dh = q, h.double(), dh.double()
    gates = torch.zeros(q.shape[:3]) if g is None else g
    q, k, v, g, do, dv = (x.requires_grad_() for x in _chunked(q, k, v, gates, do, dv))
    dq, dk, dg = torch.autograd.grad((scale * _output(q, k, v, g, h), _next_state(k, v, g, h)), (q, k, g), (do, dh))
    return [*(_joined(x, like) for x in (dq, dk, -dv @ h.mT)), _joined(dg, gates)]


def _decay(log: Tensor) -> Tensor:
    """The examples' random gates may grow, which fla takes for no contribution."""
    return log.exp() * (log <= 0)


def _rounded(x: Tensor) -> Tensor:
    """A factor of a product. The examples' tolerances count on a reference that rounds those as they do."""
    return x + (x.bfloat16() - x).detach()


def _interactions(k: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    return (_rounded(k * beta) @ k.mT * _decay(g - g.mT)).tril(-1)


def _w_and_u(k: Tensor, v: Tensor, beta: Tensor, g: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    return a @ _rounded(_rounded(k * beta) * g.exp()), a @ _rounded(v * beta)


def _output(q: Tensor, k: Tensor, v: Tensor, g: Tensor, h: Tensor) -> Tensor:
    return q * g.exp() @ h + _rounded(q @ k.mT * _decay(g - g.mT)).tril() @ v


def _next_state(k: Tensor, v: Tensor, g: Tensor, h: Tensor) -> Tensor:
    last = g[..., -1:, :]
    return h * last.exp() + k.mT @ (v * _decay(last - g))


def _chunked(*tensors: Tensor) -> list[Tensor]:
    """As [batch, chunks, heads, tokens, features]."""
    return [
        x.detach().double().reshape(len(x), x.shape[1] // _CHUNK, _CHUNK, x.shape[2], -1).transpose(2, 3)
        for x in tensors
    ]


def _joined(x: Tensor, like: Tensor) -> Tensor:
    return x.detach().transpose(2, 3).flatten(1, 2).squeeze(-1).to(like.dtype).contiguous()
