"""Times a decoding step of Llama 3 8B with random weights, unconverted and converted. It needs a GPU of 80 GB."""

import time
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache, LlamaConfig

import tl_ext
from tl_ext.bench.race import race
from tl_ext.runtime import launcher

CONFIG = Path(__file__).parent / "models" / "llama-3-8b.json"
BATCHES, CONTEXT = (1, 16, 48, 200, 512), 128
SMALL_BATCH = 16
"""Up to here the logits are compared with fp32's, and a masked step is timed too. Beyond, fp32 would not fit."""

# Under its own name it always gets a mask in a graph, and with one it may copy the keys and values for every head.
AttentionInterface.register("sdpa_as_given", AttentionInterface()["sdpa"])


class FullCache(DynamicCache):
    """Random keys and values, whose last place each step overwrites. So a graph can be replayed for ever."""

    def __init__(self, config, batch, dtype):
        super().__init__(config=config)
        shape = config.num_hidden_layers, 2, batch, config.num_key_value_heads, CONTEXT, config.head_dim
        self.states = torch.randn(shape, dtype=torch.bfloat16).to(dtype)

    def update(self, key, value, layer_idx, *_, **__):
        keys, values = self.states[layer_idx]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def inputs_for(model, batch, is_masked=False):
    """The same for every model."""
    torch.manual_seed(batch)
    return {
        "input_ids": torch.randint(model.config.vocab_size, (batch, 1)),
        "position_ids": torch.full((batch, 1), CONTEXT - 1),
        "attention_mask": torch.zeros(batch, 1, 1, CONTEXT, dtype=model.dtype) if is_masked else None,
        "past_key_values": FullCache(model.config, batch, model.dtype),
    }


def step(model, batch, inputs=None):
    """A call that gives the next token's logits."""
    model.config._attn_implementation = "sdpa_as_given"
    inputs = inputs or inputs_for(model, batch)
    return lambda: model(**inputs).logits


def errors(plain, converted, batch):
    """How far each one's logits are from those in fp32, as a share of their norm."""
    exact = step(deepcopy(plain).float(), batch)()
    return [float((step(model, batch)() - exact).norm() / exact.norm()) for model in (plain, converted)]


@contextmanager
def building_nothing():
    before = launcher.cache_info().misses
    yield
    assert launcher.cache_info().misses == before, "a kernel was built after warmup"


def prepared(name, plain, *scheme):
    """A copy, which is converted and warmed up if a scheme is given."""
    before, model = torch.cuda.memory_allocated(), deepcopy(plain)

    def peak():
        gib = (torch.cuda.max_memory_allocated() - before) / 2**30
        torch.cuda.reset_peak_memory_stats()
        return f"{gib:.2f} GiB"

    peak()
    if scheme:
        tl_ext.nn.convert(model, *scheme)
        torch.cuda.synchronize()
        start = time.perf_counter()
        tl_ext.warmup(model)
        print(f"{name}: warmup took {time.perf_counter() - start:.2f} s")
    converting = peak()
    with building_nothing():
        step(model, SMALL_BATCH)()
    print(f"{name}: at most {converting} while converting, and {peak()} while decoding at batch {SMALL_BATCH}")
    return model


def report(models, batch, is_masked):
    inputs = inputs_for(models["unconverted"], batch, is_masked)  # One cache, of up to 8 GiB, serves all.
    times = race({name: [step(model, batch, inputs)] for name, model in models.items()})
    figures = (f"{name} {each:.0f} us ({times['unconverted'] / each:.3f}x)" for name, each in times.items())
    print(f"batch {batch}, {'masked' if is_masked else 'no mask'}: {', '.join(figures)}")


def main(config, batches=BATCHES):
    plain = prepared("unconverted", AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval())
    models = {"unconverted": plain, "bf16": prepared("bf16", plain, None), "w4a16": prepared("w4a16", plain, "w4a16")}
    with building_nothing():
        for batch in batches:
            report(models, batch, is_masked=False)
        for batch in (each for each in batches if each <= SMALL_BATCH):
            report(models, batch, is_masked=True)
            theirs, ours = errors(plain, models["bf16"], batch)
            print(f"batch {batch}: the logits are {ours:.4f} from fp32's, and unconverted {theirs:.4f}")
            assert ours <= 1.5 * theirs
    print("Nothing was built after warmup.")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    with torch.device("cuda"), torch.no_grad():
        main(LlamaConfig.from_json_file(CONFIG))
