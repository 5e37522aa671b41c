"""Prints a language model's perplexity under each scheme, and its mean KL divergence from the plain model.

It needs no GPU. The weights are those that the kernels multiply, and the model runs in fp32, so the figures show only
what quantising costs. A head that is tied to the embedding stays plain.
"""

import argparse
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tl_ext
from tl_ext.formats import FORMATS
from tl_ext.formats.rounding import to_8bit
from tl_ext.nn.layers import tied_layers, weight_of

OPTIONS = {"w4a16": [{"group_size": 32}, {"symmetric": False}]}
"""Measured beside each scheme's defaults."""
INTEGER_WEIGHTS = "w4a16", "w8a16_int8"
"""Their kernels round each weight to 16 bits."""


def windows_of(tokens, count, length):
    """Spread evenly over the text. Each has one token more, which is only predicted."""
    windows = tokens.unfold(0, length + 1, length)
    return windows[:: len(windows) // count][:count]


def rounded_input(scheme, _, inputs):
    x, dtype = inputs[0].flatten(0, -2), torch.int8 if "int8" in scheme else torch.float8_e4m3fn
    size = FORMATS[scheme].groups[0] or x.shape[1]
    values, scales = to_8bit(x, (1, size), dtype)
    return (values.float() * scales.repeat_interleave(size, 1)[:, : x.shape[1]]).view_as(inputs[0])


def quantised(plain, scheme, options):
    """A copy in fp32, and the bits that its packed weights take for each element."""
    model, bits, elements = deepcopy(plain).float(), 0, 0
    for names in (names for names, others in tied_layers(plain) if not others):
        weight = weight_of(plain.get_submodule(names[0]))
        w = tl_ext.quantize(weight, scheme, target="sm_90a", **options)
        bits, elements = bits + 8 * w.nbytes, elements + weight.numel()
        for layer in set(map(model.get_submodule, names)):
            weight_of(layer).copy_(w.unpack(None if scheme in INTEGER_WEIGHTS else torch.float32))
            if FORMATS[scheme].quantizes_x:
                layer.register_forward_pre_hook(partial(rounded_input, scheme))
    return model, bits / elements


def predictions(model, windows):
    """The logarithms of the next token's probabilities, a window at a time."""
    return (model(window[None, :-1], use_cache=False).logits[0].log_softmax(-1) for window in windows)


def report(name, bits, predicted, expected, windows):
    loss = divergence = 0
    for ours, exact, window in zip(predicted, expected, windows, strict=True):
        loss += torch.nn.functional.nll_loss(ours, window[1:]) / len(windows)
        divergence += torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True) / len(windows)
    print(f"{name:24} {bits:6.2f} {loss.exp():11.2f} {divergence:14.4f}", flush=True)


def main(plain, windows):
    expected = list(predictions(deepcopy(plain).float(), windows))
    print(f"{'scheme':24} {'bits':>6} {'perplexity':>11} {'KL divergence':>14}")
    report("plain", 16, expected, expected, windows)
    for scheme in FORMATS:
        for options in [{}, *OPTIONS.get(scheme, [])]:
            model, bits = quantised(plain, scheme, options)
            name = " ".join([scheme, *(f"{key}={value}" for key, value in options.items())])
            report(name, bits, predictions(model, windows), expected, windows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="its name on the Hugging Face hub, or its folder; it is loaded in bfloat16")
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as WikiText-2's test set")
    parser.add_argument("--windows", type=int, default=8, help="how many pieces of the text (default: %(default)s)")
    parser.add_argument("--length", type=int, default=512, help="the tokens in each (default: %(default)s)")
    arguments = parser.parse_args()
    count, length, text = arguments.windows, arguments.length, arguments.text.read_text(encoding="utf-8")
    if min(count, length) < 1:
        parser.error("--windows and --length must be at least 1")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids)
    if len(tokens) <= count * length:
        parser.error(f"the text has {len(tokens)} tokens, which is too few for {count} windows of {length}")
    with torch.no_grad():
        plain = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
        main(plain, windows_of(tokens, count, length))
