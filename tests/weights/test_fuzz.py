"""Whatever we parse gives a result or a clear error. Each input is a right one with a few random changes."""

import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models import CONFIGS, quantised_layer
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tl_ext
from tl_ext.bench.calls import PackedCase
from tl_ext.cli import shapes
from tl_ext.gemm.desc import Shape
from tl_ext.gemm.heuristics import tuning
from tl_ext.nn.hf.hub import Source
from tl_ext.ops.linear import forget_choices
from tl_ext.weights.configs import importer_for, settings_of

RELEASED = Path(__file__).parents[1] / "released"
fuzz = settings(max_examples=150, suppress_health_check=list(HealthCheck))

NUMBERS = st.integers(-2, 300) | st.sampled_from([2**e + d for e in (7, 10, 16, 31, 32, 63, 64, 200) for d in (0, -1)])
LEAVES = st.none() | st.booleans() | NUMBERS | st.floats() | st.text(max_size=4) | st.just("\ud800")
JSON = st.recursive(
    LEAVES, lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=2), x, max_size=2), max_leaves=3
)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def changed_json(draw, *documents):
    """Values are dropped, or become anything, or another value of these documents."""
    box = json.loads(json.dumps([draw(st.sampled_from(documents))]))
    keys, values = zip(*((key, json.dumps(holder[key])) for holder, key in places(list(documents))), strict=True)
    for _ in range(draw(st.integers(1, 2))):
        holder, key = draw(st.sampled_from(list(places(box))))
        way = draw(st.sampled_from(["alike", "alike", "any", "drop", "add"]))
        if way == "drop" and holder is not box:
            del holder[key]
        else:
            key = str(draw(st.sampled_from(keys))) if way == "add" and isinstance(holder, dict) else key
            alike = (
                NUMBERS
                if isinstance(holder, list) or type(holder.get(key)) is int
                else st.sampled_from(values).map(json.loads)
            )
            holder[key] = draw(JSON if way == "any" else alike)
    return box[0]


@st.composite
def changed_bytes(draw, *contents):
    content = draw(st.sampled_from(contents))
    for _ in range(draw(st.integers(1, 3))):
        at, source = (draw(st.integers(0, len(content))) for _ in range(2))
        new = draw(st.binary(max_size=3) | st.just(content[source : source + 9]) | NUMBERS.map(lambda n: b"%d" % n))
        content = content[:at] + new + content[at + draw(st.integers(0, 4)) :]
    return content


@contextmanager
def result_or_error(naming, kinds=(ValueError,)):
    try:
        yield
    except kinds as error:
        assert type(error) in kinds and naming in str(error) and len(str(error)) < 1000


@fuzz
@given(changed_bytes(b'Title\n"layer";M;N;K\n"q, k";1;20;300,0\n# c\n;4;50;600\n', "N\tK\r\n8\t9\r\n".encode("utf-16")))
def test_lists_of_shapes(tmp_path, content):
    (path := tmp_path / "shapes.csv").write_bytes(content)
    with result_or_error("shapes.csv"):
        found = shapes.read(path)
        assert found and all(isinstance(shape, Shape) and min(shape) > 0 for shape in found)


def tuning_files():
    for version in 1, 2:
        content = (RELEASED / f"tuning-{version}.json").read_bytes()
        yield changed_json(json.loads(content)).map(lambda each: json.dumps(each).encode()) | changed_bytes(content)


@pytest.mark.exhaustive
@fuzz
@given(st.one_of(*tuning_files()))
def test_tuning_files(content):
    """One that is read is also used. One that is not must cost only speed."""
    tuning.location().write_bytes(content)
    with result_or_error("the tuning file"):
        tuning.read(tuning.location())
    tuning._stored.cache_clear()  # noqa: SLF001
    forget_choices()
    with tl_ext.emulation("sm_90a"), warnings.catch_warnings(action="ignore"):
        layer = PackedCase(1, 256, 4096, "bf16").layer
        assert all(0 < layer.choose(m).splits <= 4096 for m in (1, 64, 256))
    forget_choices()


def saved_weights():
    for version in 1, 2:
        with safe_open(RELEASED / f"weights-{version}.safetensors", "pt") as file:
            for key, header in sorted(file.metadata().items()):
                if key.startswith("tl_ext:"):
                    yield header, file.get_tensor(key.removeprefix("tl_ext:")).clone()


SAVED = list(saved_weights())


@fuzz
@given(st.data())
def test_saved_weights(tmp_path, data):
    text, tensor = data.draw(st.sampled_from(SAVED))
    texts = changed_json(json.loads(text)).map(json.dumps) | changed_bytes(text.encode()).map(
        lambda b: b.decode("latin")
    )
    path = tmp_path / "weights.safetensors"
    save_file({"w": tensor}, path, {"tl_ext:w": data.draw(texts)})
    if data.draw(st.booleans()):
        start = 8 + int.from_bytes((content := path.read_bytes())[:8], "little")
        path.write_bytes(data.draw(changed_bytes(content[:start])) + content[start:])
    with result_or_error("weights.safetensors"):
        for w in tl_ext.load(path).values():
            assert isinstance(w, torch.Tensor) or w.unpack().shape == w.shape


TENSORS = st.builds(
    lambda shape, dtype, value: torch.full(shape, value).to(dtype),
    st.lists(st.sampled_from([0, 1, 2, 16, 32, 256]), max_size=2),
    st.sampled_from(
        [
            torch.int32,
            torch.int64,
            torch.int8,
            torch.uint8,
            torch.float16,
            torch.float32,
            torch.float8_e4m3fn,
            torch.bool,
        ]
    ),
    st.sampled_from([0, 1, -1, 256, torch.nan, torch.inf]),
)


SIDE_FILE = {"w_bit": 4, "meta": {"quantizer": ["gptqmodel:7.7.0"]}, "dynamic": {"+:u": {"group_size": 32}, "-:d": {}}}


def written_layers():
    for path in sorted(RELEASED.parent.glob("checkpoints/models/*/config.json")):
        state, prefix = load_file(path.with_name("model.safetensors")), "model.layers.0.mlp.up_proj."
        tensors = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        yield json.loads(path.read_text())["quantization_config"], tensors


WRITTEN = list(written_layers())
SIDE_FILES = {"quantize_config.json": SIDE_FILE, "hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}


@settings(fuzz, max_examples=400)
@given(st.data())
def test_quantisation_configs_and_their_layers(data):
    torch.manual_seed(0)
    if (form := data.draw(st.sampled_from([*CONFIGS, *range(len(WRITTEN))]))) in CONFIGS:
        config, tensors = CONFIGS[form], quantised_layer(form, 16, 256, torch.float16)[0]
    else:
        config, tensors = map(dict, WRITTEN[form])
    files = {}
    match data.draw(st.sampled_from(["config", "side file", "tensor"])):
        case "config":
            others = data.draw(st.lists(st.sampled_from(list(CONFIGS.values())), max_size=1))
            config = data.draw(changed_json(config, *others))
        case "side file":
            name = data.draw(st.sampled_from(list(SIDE_FILES)))
            files[name] = data.draw(changed_json(SIDE_FILES[name]).filter(lambda x: isinstance(x, dict)))
        case "tensor":
            tensors[data.draw(st.sampled_from([*tensors, "target"]))] = data.draw(TENSORS)
    importer = None
    with result_or_error("quantization_config"):
        importer = importer_for(settings_of(config, files.get))
    if importer is not None:
        with result_or_error(naming="", kinds=(ValueError, TypeError)):
            assert importer("up", tensors, "sm_90a").unpack(torch.float32).isfinite().all()


@fuzz
@given(changed_json({"metadata": {}, "weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}))
def test_indexes_of_shards(tmp_path, index):
    for name in "one", "two":
        save_file({name: torch.ones(1)}, tmp_path / f"{name}.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with result_or_error(str(tmp_path)):
        assert {file.stem for file in Source(str(tmp_path)).weight_files()} <= {"one", "two"}


DUMPS = (
    "".join(f"lane {lane}: 0x3f80 -5\n" for lane in range(32)),
    "$1 = {0x1 <repeats 30 times>, 2,\n 3}\n(cuda-gdb) p\n$2 = {7 <repeats 32 times>}",
    "".join(f"[Switching focus to x thread ({lane},0,0), lane {lane}]\nR4 0x1 1\nR5 0x2 2\n" for lane in range(32)),
)


@fuzz
@given(changed_bytes(*map(str.encode, DUMPS)))
def test_register_dumps(content):
    with result_or_error("line "):
        decoded = tl_ext.decode_fragment(content.decode(errors="replace"), "mma.sync.m16n8k16.bf16.fp32", "B")
        assert decoded.matrix.shape == (8, 16) and str(decoded)
