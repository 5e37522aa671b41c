"""Times a decoding step of Qwen3-30B-A3B with random weights, against each of transformers' experts back ends.

It holds one model at a time, and needs a GPU of 80 GB, or fewer --layers.
"""

import argparse
import time
from copy import deepcopy
from pathlib import Path
from statistics import mean, median
from warnings import catch_warnings

import torch
from llama import building_nothing, step
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import tl_ext
from tl_ext.bench.race import race

CONFIG = Path(__file__).parent / "models" / "qwen3-30b-a3b.json"
BATCHES = 1, 32
BACK_ENDS = "eager", *sorted(ALL_EXPERTS_FUNCTIONS)
SCHEMES = {"bf16": None, "w4a16": "w4a16"}
PARTS = {"experts": lambda name, _: name.endswith("experts"), "all layers": None}


def deepened(shallow, layers):
    """A model whose layers are copies of one, which is far quicker to make. Each has its own memory and router."""
    model = deepcopy(shallow)
    config, (first,) = model.config, model.model.layers
    config.num_hidden_layers = layers
    model.model.layers.extend(deepcopy(first, {id(config): config}) for _ in range(layers - 1))
    torch.manual_seed(0)
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = number
        layer.mlp.gate.weight.normal_(std=config.initializer_range)
    return model


def experts_in_use(model, batch):
    """In a layer, on average."""
    counts = []
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[1].unique())))
        for layer in model.model.layers
    ]
    step(model, batch)()
    for hook in hooks:
        hook.remove()
    return mean(counts)


def waits_for_gpu(model, batch):
    """Then no graph can hold it."""
    block, x = model.model.layers[0].mlp, torch.randn(batch, 1, model.config.hidden_size, dtype=model.dtype)
    block(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        block(x)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def eager_microseconds(call):
    def once():
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start)

    return median(once() for _ in range(3))


def microseconds(model, batch):
    """Of a step, and how it was run."""
    if waits_for_gpu(model, batch):
        return eager_microseconds(step(model, batch)), "eager"
    return race({"": [step(model, batch)]})[""], "graph"


def best_of_transformers(model):
    """For each batch, the microseconds and the back end."""
    times = {batch: [] for batch in BATCHES}
    for name in BACK_ENDS:
        try:
            model.set_experts_implementation(name)
            for batch in BATCHES:
                took, how = microseconds(model, batch)
                times[batch].append((took, name))
                print(f"batch {batch}, transformers' {name}: {took:.0f} us, {how}")
        except (ImportError, OSError) as error:
            print(f"transformers' {name} does not run here: {str(error).strip().splitlines()[0]}")
    return {batch: min(each) for batch, each in times.items()}


def report(name, model, best):
    for batch, (theirs, back_end) in best.items():
        with building_nothing():
            (took, how), used = microseconds(model, batch), experts_in_use(model, batch)
        print(
            f"batch {batch}, {name}: {took:.0f} us, {how}, {theirs / took:.3f}x {back_end}, {used:.0f} experts in use"
        )


def main(config, layers):
    config.num_hidden_layers = 1
    plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with catch_warnings(action="ignore", category=UserWarning):
        ours = {
            f"{part} in {name}": tl_ext.nn.convert(deepcopy(plain), scheme, filter=filter)
            for name, scheme in SCHEMES.items()
            for part, filter in PARTS.items()
        }
    start = time.perf_counter()
    tl_ext.warmup(ours)
    print(f"warmup took {time.perf_counter() - start:.1f} s")
    best = best_of_transformers(deepened(plain, layers))
    for name, shallow in ours.items():
        torch.cuda.empty_cache()
        report(name, deepened(shallow, layers), best)


if __name__ == "__main__":
    whole = Qwen3MoeConfig.from_json_file(CONFIG)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=whole.num_hidden_layers, help="(default: %(default)s)")
    if (count := parser.parse_args().layers) < 1:
        parser.error("--layers must be at least 1")
    print(f"{torch.cuda.get_device_name()}, {count} layers")
    with torch.device("cuda"), torch.no_grad():
        main(whole, count)
