"""Times a decoding step of Llama 3 8B with random weights, unconverted and converted. It needs a GPU of 80 GB."""

from copy import deepcopy

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig

import tl_ext
from tl_ext.bench.race import race

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
CONFIG = LlamaConfig(**SIZES, num_attention_heads=32, num_key_value_heads=8)
BATCHES, CONTEXT = (1, 16), 128

# Under its own name it always gets a mask in a graph, and with one it copies the keys and values for every head.
AttentionInterface.register("sdpa_as_given", AttentionInterface()["sdpa"])


class FullCache:
    """Random keys and values, whose last place each step overwrites. So a graph can be replayed for ever."""

    def __init__(self, config, batch, dtype):
        shape = config.num_hidden_layers, 2, batch, config.num_key_value_heads, CONTEXT, config.head_dim
        self.layers = torch.randn(shape, dtype=torch.bfloat16).to(dtype)

    def update(self, key, value, layer, *_, **__):
        keys, values = self.layers[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def step(model, batch, is_masked=False):
    """A call that gives the next token's logits, from the same inputs for every model."""
    torch.manual_seed(batch)
    model.config._attn_implementation = "sdpa_as_given"
    inputs = {
        "input_ids": torch.randint(model.config.vocab_size, (batch, 1)),
        "position_ids": torch.full((batch, 1), CONTEXT - 1),
        "attention_mask": torch.zeros(batch, 1, 1, CONTEXT, dtype=model.dtype) if is_masked else None,
        "past_key_values": FullCache(model.config, batch, model.dtype),
    }
    return lambda: model(**inputs).logits


def errors(plain, converted, batch):
    """How far each one's logits are from those in fp32, as a share of their norm."""
    exact = step(deepcopy(plain).float(), batch)()
    return [float((step(model, batch)() - exact).norm() / exact.norm()) for model in (plain, converted)]


def measured(plain, *scheme):
    """A copy, converted if a scheme is given, and its peak GiB while that is done and then while it decodes."""
    before, model = torch.cuda.memory_allocated(), deepcopy(plain)
    peaks = []
    for work in (lambda: scheme and tl_ext.warmup(tl_ext.nn.convert(model, *scheme)), lambda: step(model, 16)()):
        torch.cuda.reset_peak_memory_stats()
        work()
        peaks.append((torch.cuda.max_memory_allocated() - before) / 2**30)
    return model, peaks


def main():
    plain, models = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval(), {}
    for name, scheme in {"unconverted": (), "bf16": (None,), "w4a16": ("w4a16",)}.items():
        models[name], peaks = measured(plain, *scheme)
        print(f"{name}: at most {peaks[0]:.2f} GiB while converting, and {peaks[1]:.2f} while decoding")
    plain = models["unconverted"]
    for batch in BATCHES:
        theirs, ours = errors(plain, models["bf16"], batch)
        print(f"batch {batch}: the logits are {ours:.4f} from fp32's, and unconverted {theirs:.4f}")
        assert ours <= 1.5 * theirs
        for label, is_masked in ("no mask", False), ("masked", True):
            times = race({name: [step(model, batch, is_masked)] for name, model in models.items()})
            figures = (f"{name} {time:.0f} us ({times['unconverted'] / time:.3f}x)" for name, time in times.items())
            print(f"  {label}: {', '.join(figures)}")


if __name__ == "__main__":
    with torch.device("cuda"), torch.no_grad():
        main()
