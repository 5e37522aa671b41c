"""vLLM's CPU worker, with our kernels emulated. It lacks attention and two collectives, which are torch's here."""

from contextlib import ExitStack

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker import cpu_worker

import tl_ext


def store(key, value, key_cache, value_cache, slots, *_, **__):
    size, kept = key_cache.shape[2], (slots >= 0).nonzero()[:, 0]
    for cache, new in (key_cache, key), (value_cache, value):
        cache[slots[kept] // size, :, slots[kept] % size] = new[kept]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, s_aux, **options):
    """Causal, and with gpt-oss's sinks."""
    assert options["causal"] and not options["softcap"] and options["alibi_slopes"] is None
    assert (options["sliding_window"] or -1) == -1 or options["sliding_window"] >= max(seq_lens)
    for start, end, length, blocks in zip(query_start_loc, query_start_loc[1:], seq_lens, block_table, strict=False):
        keys, values = (
            cache[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .repeat_interleave(query.shape[1] // cache.shape[1], 0)
            for cache in (key_cache, value_cache)
        )
        scores = query[start:end].transpose(0, 1).float() @ keys.float().mT * scale
        scores += torch.full(scores.shape[1:], -torch.inf).triu(int(length - (end - start) + 1))
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, end - start, 1)], 2)
        output[start:end] = (scores.softmax(2)[..., :length] @ values.float()).transpose(0, 1)


def all_gatherv(self, tensors, dim=0, sizes=None):
    torch.distributed.all_gather_object(found := [None] * self.world_size, tensors, self.cpu_group)
    return [torch.cat(each, dim) for each in zip(*found, strict=True)]


def reduce_scatterv(self, x, dim=-1, sizes=None):
    return self.all_reduce(x.clone()).split(sizes, dim)[self.rank_in_group]


class EmulatingWorker(cpu_worker.CPUWorker):
    def __init__(self, *arguments, **options):
        torch.ops._C.init_cpu_memory_env = lambda _: None  # noqa: SLF001
        cpu_worker.get_worker_memory_nodes = lambda _: [0]  # Or data parallelism needs a NUMA node for each.
        cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        cpu_attn.ops.cpu_attn_reshape_and_cache, cpu_attn.ops.cpu_attention_with_kv_cache = store, attend
        CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
        self.emulation = ExitStack()
        self.emulation.enter_context(tl_ext.emulation("sm_90a"))
        super().__init__(*arguments, **options)
