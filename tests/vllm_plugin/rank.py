"""What each of vLLM's ranks runs, in a process of its own. On the CPU, our kernels are emulated."""

import logging
import pickle
from contextlib import contextmanager, nullcontext

import torch
from calls import bits
from experts import checked_moe, routing
from schemes import assert_linear, varied
from torch.nn import functional
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

import tl_ext
from tl_ext.ops import mode
from tl_ext.runtime import launcher

_PARTS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_group = {}


def join(rank, ranks, meeting, device):
    _group.update(rank=rank, ranks=ranks, meeting=meeting, device=device)
    torch.set_num_threads(1)


class _Lines(logging.Handler, list):
    __hash__ = object.__hash__

    def emit(self, record):
        self.append(record.getMessage())


@contextmanager
def loaded(path, quantization="tl_ext", build=get_model, **options):
    """The model as vLLM builds and loads it, with its config, and our lines of the log. Workers get a pickle."""
    rank, ranks, meeting, device = _group.values()
    arguments = {"skip_tokenizer_init": True, "max_model_len": 64, "tensor_parallel_size": ranks, "enforce_eager": True}
    arguments |= {"attention_backend": "TRITON_ATTN"} if device == "cuda" else {}
    config = EngineArgs(path, quantization=quantization, **arguments | options).create_engine_config()
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))
    logging.getLogger("vllm.tl_ext").handlers = [lines := _Lines()]
    with set_current_vllm_config(config), tl_ext.emulation("sm_90a") if device == "cpu" else nullcontext():
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(
                ranks, rank, f"file://{meeting}", rank, "gloo" if device == "cpu" else "nccl"
            )
            distributed.initialize_model_parallel(ranks)
        config.load_config.device = device
        model = build(vllm_config=config)
        torch.manual_seed(0)
        with torch.inference_mode(), torch.device(device):
            yield model, config, lines


def served(model):
    return {
        name: each for name, each in model.named_modules() if "TlExt" in type(getattr(each, "quant_method", 0)).__name__
    }


def weights_of(layer):
    if isinstance(layer, LinearBase):
        return [tl_ext.PackedWeight(layer.packed_weight.data, layer.quant_method.header)]
    return [
        tl_ext.PackedWeight(getattr(layer, f"{side}_packed").data, text)
        for side, text in layer.quant_method.headers.items()
    ]


def _assert_values(weight, wanted):
    dtype = None if weight.scheme in (None, "w4a16", "w8a16_int8") else torch.float32
    assert torch.equal(weight.unpack(dtype).float().cpu(), wanted.float())


def _share(x, dim, size=None):
    """This rank's run, with zeros after the end."""
    size = size or x.shape[dim] // _group["ranks"]
    x = functional.pad(x.transpose(dim, -1), (0, size * _group["ranks"] - x.shape[dim]))
    return x.narrow(-1, size * _group["rank"], size).transpose(dim, -1)


def _check_linear(name, layer, folder):
    parent, _, own = name.replace(".attn.", ".self_attn.").rpartition(".")
    parts, is_by_rows = [f"{parent}.{each}" for each in _PARTS.get(own, [own])], isinstance(layer, RowParallelLinear)
    (weight,) = weights_of(layer)
    _assert_values(weight, torch.cat([_share(folder.values[each], int(is_by_rows)) for each in parts]))
    if folder.input_scales:
        assert weight.input_scale.item() == max(folder.input_scales[each] for each in parts)
    for m in 1, 37:
        x = varied(m, weight.shape[1], layer.params_dtype)
        assert_linear(own := layer.quant_method.apply(layer, x, layer.bias), x, weight, layer.bias)
        if is_by_rows and _group["ranks"] > 1:
            own = layer.quant_method.apply(layer, x, None if _group["rank"] else layer.bias)
            own = distributed.tensor_model_parallel_all_reduce(own) if layer.reduce_results else own
        assert torch.equal(bits(layer(x)[0]), bits(own))


def _check_experts(name, layer, folder):
    name, (gate_up, down) = name.removesuffix(".routed_experts"), weights_of(layer)
    wanted = [folder.values[f"{name}.{each}_proj"] for each in ("gate_up", "down")]
    experts, biases = range(count := len(wanted[0])), {}
    if layer.use_ep:
        wanted, experts = [_share(each, 0) for each in wanted], _share(torch.arange(count), 0).tolist()
    else:
        size = down.shape[2]
        wanted = [torch.cat([_share(half, 1, size) for half in wanted[0].chunk(2, 1)], 1), _share(wanted[1], 2, size)]
    for weight, values, part in zip((gate_up, down), wanted, ("gate", "down"), strict=True):
        _assert_values(weight, values)
        if folder.input_scales:
            assert weight.input_scale.tolist() == [folder.input_scales[f"{name}.{e}.{part}_proj"] for e in experts]
    if layer.moe_config.has_bias:
        biases = {"gate_up_bias": layer.w13_bias, "down_bias": layer.w2_bias}
    x, (ids, shares) = varied(9, down.shape[1], layer.params_dtype), routing(9, count=count, dtype=torch.int32)
    ids[-1] = -1  # As vLLM pads a batch.
    local = torch.where((ids >= experts[0]) & (ids <= experts[-1]), ids - experts[0], -1)
    expected = checked_moe(x, gate_up, down, local, shares, layer.quant_method.activation, **biases)
    assert torch.equal(bits(layer.forward_modular(x, shares, ids)), bits(expected))


def check_layers(folder, **options):
    """Gives the log. Nothing but the packed bytes and the biases may be left of a layer."""
    with loaded(folder.path, **options) as (model, _, lines):
        for name, layer in served(model).items():
            (_check_experts if isinstance(layer, RoutedExperts) else _check_linear)(name, layer, folder)
            assert not hasattr(layer, "scheme")
            assert all("packed" in own or "bias" in own or not x.numel() for own, x in layer.named_parameters())
        return list(lines)


def methods(path, **options):
    """Each layer's, before any weight is loaded, and the log."""

    def build(vllm_config):
        with set_default_torch_dtype(vllm_config.model_config.dtype):
            return initialize_model(vllm_config)

    with loaded(path, build=build, **options) as (model, _, lines):
        layers = {name: each for name, each in model.named_modules() if isinstance(each, LinearBase | RoutedExperts)}
        next(iter(layers.values())).process_weights_after_loading()
        return {name: type(each.quant_method).__name__ for name, each in layers.items()}, list(lines)


def unpacked(path, **options):
    """Each of our layers' weights."""
    with loaded(path, **options) as (model, _, _):
        return {name: [w.unpack(torch.float32) for w in weights_of(each)] for name, each in served(model).items()}


def _calls(model, tokens):
    """A function for each of our layers, with its arguments."""
    for layer in served(model).values():
        x = varied(tokens, weights_of(layer)[0].shape[-1], layer.params_dtype)
        if isinstance(layer, RoutedExperts):
            ids, shares = routing(tokens, count=layer.global_num_experts, dtype=torch.int32)
            yield layer.forward_modular, (x, shares, ids)
        else:
            yield (lambda x, layer=layer: layer(x)[0]), (x,)


def check_compiled(path):
    """On a GPU, inside a graph too. Loading has left no kernel to build, at any count of tokens."""
    with loaded(path) as (model, _, _):
        is_gpu, built = _group["device"] == "cuda", launcher.cache_info().currsize
        for tokens in (1, 700) if is_gpu else (9,):
            for (function, given), (_, others) in zip(_calls(model, tokens), _calls(model, tokens), strict=True):
                torch.compiler.reset()
                compiled = torch.compile(function, fullgraph=True, backend="inductor" if is_gpu else "aot_eager")
                assert torch.equal(bits(compiled(*given)), bits(function(*given)))
                for each in (function, compiled) if is_gpu else ():
                    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                        out = each(*given)
                    torch._foreach_copy_(given, others)
                    out.fill_(torch.nan), graph.replay()
                    assert torch.equal(bits(out), bits(function(*others)))
        assert not is_gpu or launcher.cache_info().currsize == built


def check_invariance(path):
    with loaded(path) as (model, _, _):
        assert mode.is_invariant
        for function, given in _calls(model, 70):
            assert torch.equal(bits(function(*given)[-1:]), bits(function(*(each[-1:] for each in given))))


def check_reloaded(first, second):
    """In place, since graphs hold the addresses."""
    with loaded(first.path) as (model, config, _):
        addresses = [x.data_ptr() for x in model.parameters()]
        config.model_config.model = second.path
        with torch.inference_mode(False), torch.device("cpu"), torch.no_grad():
            get_model_loader(config.load_config).reload_model(config, config.model_config, model)
        assert addresses == [x.data_ptr() for x in model.parameters()]
        for name, layer in served(model).items():
            (_check_experts if isinstance(layer, RoutedExperts) else _check_linear)(name, layer, second)


def headers(path, **options):
    with loaded(path, **options) as (model, _, _):
        layers = served(model).values()
        return {
            (w._header, getattr(each.quant_method, "activation", None)) for each in layers for w in weights_of(each)
        }
