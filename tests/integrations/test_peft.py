"""PEFT's adapters over packed layers, beside the same adapters over their unpacked weights."""

import copy
import json
import pickle
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
import transformers
from calls import BF16, assert_product, on_one_target, random
from cases import one_in, sampled
from mixtures import mixture
from models import FP16, TOKENS, assert_as_close, assert_same_state, llama, tiny
from safetensors.torch import load_file, save_file
from schemes import assert_linear
from torch import nn

import tl_ext
from tl_ext.formats import FORMATS
from tl_ext.integrations.transformers import TlExtConfig
from tl_ext.nn import Experts, Linear, convert, from_pretrained

pytestmark = [pytest.mark.filterwarnings(f"ignore:{each}") for each in ("these linear layers are left", "fan_in_fan")]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 64}
Q = "model.layers.0.self_attn.q_proj"
small = partial(llama, **SIZES, attn_implementation="eager")
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def emulated(request):
    with nullcontext() if "place" in request.fixturenames else tl_ext.emulation("gfx942"):
        yield


def pair(scheme="w4a16", plain=None):
    """A packed model, and a plain one with its unpacked weights."""
    packed = convert(copy.deepcopy(plain := plain or small()), scheme)
    for name, layer in packed.named_modules():
        if isinstance(layer, Linear):
            old, new = plain.get_submodule(name), layer.weight.unpack()
            old.weight.data = new if isinstance(old, nn.Linear) else new.T.contiguous()
    return packed, plain


def lora(**options):
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def adapted(model, config=lora, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def tokens():
    return torch.tensor(TOKENS) % 64


@torch.no_grad()
def logits(model, **options):
    return model.eval()(tokens(), use_cache=False, **options).logits


def gradients(model):
    """Of the loss, by every trainable parameter."""
    torch.manual_seed(2)
    model.train().zero_grad()
    model(tokens(), labels=tokens(), use_cache=False).loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    assert found and all(each.any() for each in found.values())
    return found


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def assert_near(measure, model, twin):
    """`measure` gives a tensor, or a dict of them."""
    found = [measure(each) for each in (model, twin, copy.deepcopy(twin).double())]
    if isinstance(found[0], dict):
        assert found[0].keys() == found[1].keys()
        found = [torch.cat([x.flatten().double() for x in each.values()]) for each in found]
    assert_as_close(*found)


class Checked(torch.autograd.Function):
    """A plain layer's two products, rounded as a packed layer rounds them."""

    @staticmethod
    def forward(ctx, x, plain, packed):
        with torch.enable_grad():
            ctx.plain, ctx.x = plain, x.detach().requires_grad_()
            ctx.y = packed(ctx.x)
        assert_linear(ctx.y.detach(), x, packed.weight, plain.bias)
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, gradient):
        (of_x,) = torch.autograd.grad(ctx.y, ctx.x, gradient)
        assert_product(of_x, gradient, ctx.plain.weight)
        return of_x, None, None


SCHEMES = [None, *(scheme for scheme in FORMATS if scheme)]


@on_one_target
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    sampled([*((each, BF16) for each in SCHEMES), (None, FP16), ("w4a16", FP16)], [("w4a16", BF16)]),
)
def test_a_step_differs_from_the_unpacked_one_only_in_how_its_products_round(place, scheme, dtype):
    """Each product, forward and backward, is within its own bound. Given those roundings, not a bit differs."""
    packed, twin = pair(scheme, small(dtype))
    for name, layer in packed.named_modules():
        if isinstance(layer, Linear):
            plain = twin.get_submodule(name)
            plain.forward = lambda x, plain=plain, layer=layer: Checked.apply(x, plain, layer)
    got = gradients(adapted(packed, lora_dropout=0.25))
    assert len(got) == 14
    assert_equal(got, gradients(adapted(twin, lora_dropout=0.25)))


OPTIONS = {
    "plain": {},
    "dora": {"use_dora": True},
    "dora with dropout": {"use_dora": True, "lora_dropout": 0.25},
    "rslora": {"use_rslora": True, "rank_pattern": {"up_proj": 2}},
    "biases": {"lora_bias": True, "bias": "all", "target_modules": ["q_proj", "o_proj"]},
    "a pattern": {"target_modules": ".*(q|up)_proj.*"},
    "the head": {"target_modules": ["lm_head", "embed_tokens"]},
    "copies": {"modules_to_save": ["lm_head", "mlp"], "target_modules": ["v_proj"]},
    "replicated": {"layer_replication": [(0, 1), (0, 1)]},
}


@pytest.mark.parametrize("name", one_in(2, OPTIONS))
def test_gradients(name):
    assert_near(gradients, *(adapted(each, **OPTIONS[name]) for each in pair()))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("name", one_in(7, OPTIONS))
def test_an_adapter_goes_to_the_unpacked_model_and_back(name, tmp_path):
    packed, plain = pair()
    model = adapted(copy.deepcopy(packed), **OPTIONS[name])
    for x in filter(lambda x: x.requires_grad, model.parameters()):
        x.data += torch.randn_like(x) / 64
    model.save_pretrained(tmp_path / "ours")
    assert_near(logits, model, twin := peft.PeftModel.from_pretrained(plain, tmp_path / "ours"))
    twin.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    assert_equal(logits(peft.PeftModel.from_pretrained(packed, tmp_path / "theirs")), logits(model))


@pytest.mark.parametrize("name", ["dora", "copies"])
def test_loading_with_little_memory(name, tmp_path):
    """PEFT then makes every new parameter on the meta device."""
    adapted(pair()[0], **OPTIONS[name]).save_pretrained(tmp_path)
    assert_near(logits, *(peft.PeftModel.from_pretrained(each, tmp_path, low_cpu_mem_usage=True) for each in pair()))


@on_one_target
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(place, reentrant):
    wanted, calls = gradients(copy.deepcopy(model := adapted(pair()[0], lora_dropout=0.25))), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.get_base_model().get_submodule(Q).register_forward_hook(lambda *_: calls.append(None))
    assert_equal(gradients(model), wanted)
    assert len(calls) == 2


@pytest.mark.parametrize("is_compiled", one_in(2, [False, True]))
@pytest.mark.parametrize("name", ["plain", "dora with dropout"])
@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_the_backward_pass_keeps_only_the_packed_weight(scheme, name, is_compiled):
    layers = convert(nn.Sequential(nn.Linear(64, 128, dtype=BF16)), scheme)
    data, kept = layers[0].weight._data, []
    model = adapted(layers, **OPTIONS[name]).train()
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager") if is_compiled else model
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        run(random(5, 64).requires_grad_())
    assert any(x.data_ptr() == data.data_ptr() for x in kept)
    assert not [x.shape for x in kept if x.numel() >= 64 * 128 and x.data_ptr() != data.data_ptr()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["plain", "dora"])
@on_one_target
def test_a_compiled_step(place, compiled, name):
    packed, twin = (adapted(each, **OPTIONS[name]) for each in pair())
    layer = packed.get_base_model().model.layers[0].mlp
    layer.forward = compiled(layer.forward)
    assert_near(gradients, packed, twin)


@pytest.mark.parametrize("scheme", one_in(2, ["w4a16", None]))
def test_a_model_that_is_prepared_for_kbit_training(scheme):
    packed, twin = pair(scheme)
    options = OPTIONS["copies"] | {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    rounded = gradients(adapted(copy.deepcopy(twin), **options))
    model, exact = (adapted(peft.prepare_model_for_kbit_training(each), **options) for each in (packed, twin))
    got = gradients(model.to("cpu"))
    assert got.keys() == rounded.keys() and logits(model).dtype == torch.float32
    found = [torch.cat([x.flatten().double() for x in each.values()]) for each in (got, rounded, gradients(exact))]
    assert_as_close(*found)


def test_autocast_and_adapters_of_16_bits():
    def in_autocast(model):
        with torch.autocast("cpu", BF16, enabled=model.dtype != torch.float64):
            return gradients(model)

    assert_near(in_autocast, *(adapted(each) for each in pair()))
    torch.manual_seed(1)
    model = peft.get_peft_model(pair()[0], lora(), autocast_adapter_dtype=False)
    assert {x.dtype for x in gradients(model).values()} == {BF16}


def test_several_adapters():
    base = logits((models := pair())[0])
    model, twin = (adapted(each) for each in models)
    for each in model, twin:
        torch.manual_seed(3)
        each.add_adapter("other", lora(target_modules=["q_proj", "lm_head"]))
        each.add_weighted_adapter(["default", "other"], [0.5, 2.0], "both", "cat")
    for name in "default", "other", "both":
        assert_near(partial(logits, adapter_names=[name]), model, twin)
    with model.disable_adapter():
        assert_equal(logits(model), base)
    assert_equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    assert_equal(logits(unloaded := model.unload()), base)
    assert type(unloaded.get_submodule(Q)) is Linear


def gpt2():
    return tiny("gpt2", num_hidden_layers=1, num_attention_heads=2, bos_token_id=0, eos_token_id=0).eval()


def assert_packs(model, plain):
    assert_same_state(model, convert(copy.deepcopy(plain)))


@pytest.mark.parametrize("safe", one_in(2, [False, True]))
@pytest.mark.parametrize(
    ("make", "options"),
    [
        *((small, OPTIONS[name]) for name in ("plain", "dora", "biases")),
        *((small, {"init_lora_weights": start}) for start in ("pissa", "olora")),
        (gpt2, {}),
        (gpt2, {"use_dora": True}),
    ],
)
def test_merging_gives_the_bits_that_it_gives_a_plain_model(make, options, safe, tmp_path):
    model, twin = (adapted(each, **options) for each in pair(None, make()))
    for step in lambda each: each.merge_adapter(safe_merge=safe), lambda each: each.unmerge_adapter():
        step(model), step(twin)
        assert_packs(model, twin)
    model, twin = (each.merge_and_unload(safe_merge=safe) for each in (model, twin))
    assert_packs(model, twin)
    model.save_pretrained(tmp_path)
    assert_packs(from_pretrained(tmp_path), twin)


def test_merging_leaves_a_layer_that_shared_the_weight():
    layers = nn.Sequential(nn.Linear(64, 64, dtype=BF16), nn.Linear(64, 64, dtype=BF16))
    layers[1].weight = weight = layers[0].weight
    merged = adapted(convert(layers), target_modules=["0"]).merge_and_unload()
    assert [torch.equal(each.weight.unpack(), weight) for each in merged] == [False, True]


def test_merging_into_a_quantised_weight_is_refused_before_anything_changes():
    model = adapted(pair()[0], target_modules=["embed_tokens", "q_proj"])
    before = copy.deepcopy(model)
    for merge in model.merge_and_unload, model.merge_adapter, model.get_base_model().get_submodule(Q).merge:
        with pytest.raises(ValueError, match="cannot merge an adapter into a w4a16 weight"):
            merge()
    assert_same_state(model, before)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *((partial(lora, init_lora_weights=start), f"{start} rewrites") for start in ("pissa_niter_2", "olora")),
        (partial(lora, target_modules=["o_proj"], target_parameters=["q_proj.weight"]), "name the layer in target_m"),
        (partial(peft.IA3Config), "not IA3Config"),
        (partial(peft.LoHaConfig, target_modules="all-linear"), "not LoHaConfig"),
        (partial(peft.AdaLoraConfig, target_modules=["embed_tokens", "q_proj"], total_step=9), "not AdaLoraConfig"),
    ],
)
def test_what_a_packed_layer_cannot_take(config, message):
    before = copy.deepcopy(model := pair()[0])
    with pytest.raises(ValueError, match=f"cannot adapt model.layers.0.*{message}"):
        adapted(model, config)
    assert_same_state(model, before)
    assert type(model.get_submodule(Q)) is Linear


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Linear(64, 64, activation="silu"), "activation or gate is fused"),
        (lambda: Linear.from_packed(tl_ext.pack(random(64, 64), gated=True)), "activation or gate is fused"),
        (lambda: Linear(64, 64, dtype=torch.int8), "takes no 16-bit input"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"target_modules": ["0"], "modules_to_save": ["1"]}])
def test_layers_that_take_no_adapter(layer, message, options):
    with pytest.raises(ValueError, match=message):
        adapted(nn.Sequential(nn.Linear(64, 64), layer()), **options)


@pytest.mark.parametrize(
    "config",
    [partial(peft.PromptTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=3), peft.LNTuningConfig],
)
def test_methods_that_leave_the_packed_layers_alone(config):
    assert_near(gradients, *(adapted(each, config) for each in pair()))


def test_tokens_of_a_packed_head_are_refused():
    with pytest.raises(ValueError, match="cannot train tokens of lm_head"):
        adapted(pair()[0], trainable_token_indices={"lm_head": [3]})


def test_gpt2():
    assert_near(logits, *(adapted(each, use_dora=True, modules_to_save=["c_fc"]) for each in pair("w4a16", gpt2())))


def test_a_classifiers_head_is_trained_plain():
    plain = transformers.LlamaForSequenceClassification(small(pad_token_id=0).config).to(BF16)
    model = adapted(pair("w4a16", plain)[0], task_type="SEQ_CLS")
    head = model.get_base_model().score.modules_to_save["default"]
    assert type(head) is nn.Linear and head.weight.requires_grad and torch.equal(head.weight, plain.score.weight)


@pytest.mark.parametrize("name", one_in(3, ["dora", "plain", "copies"]))
def test_converting_a_model_that_has_an_adapter(name):
    packed, plain = pair(None)
    model, wanted = (adapted(each, **OPTIONS[name]).bfloat16() for each in (plain, packed))
    with pytest.warns(UserWarning, match="it is an adapter's"):
        convert(model)
    assert_equal(gradients(model), gradients(wanted))
    assert_same_state(model.merge_and_unload(), wanted.merge_and_unload())


def test_converting_leaves_what_another_method_adapts():
    with pytest.warns(UserWarning, match="q_proj.base_layer: .*loha.* adapts it"):
        model = convert(adapted(small(), peft.LoHaConfig, target_modules=["q_proj"])).get_base_model()
    assert type(model.get_submodule(Q).base_layer) is nn.Linear and type(model.lm_head) is Linear


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_all_linear_leaves_out_packed_experts(family, tmp_path):
    packed = convert(mixture(family))
    with pytest.warns(UserWarning, match="leaves out the packed experts"):
        model = adapted(copy.deepcopy(packed))
    model.save_pretrained(tmp_path)
    assert_same_state(peft.PeftModel.from_pretrained(packed, tmp_path), model)
    assert type(packed.model.layers[-1].mlp.experts) is Experts
    assert not any("experts." in name for name in model.targeted_parameter_names)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.down_proj"]},
        {"target_modules": ["o_proj", "down_proj"]},
        {"target_modules": r".*\.(o|down)_proj"},
    ],
)
def test_an_adapter_on_experts_needs_them_plain(family, options):
    with pytest.raises(ValueError, match=r"cannot adapt .*experts: its experts are packed"):
        adapted(convert(mixture(family)), **options)
    with pytest.warns(UserWarning, match="experts.base_layer: .*ParamWrapper adapts it"):
        convert(adapted(mixture(family), **options))


@pytest.mark.exhaustive
@on_one_target
def test_gradients_pass_through_packed_experts(place):
    assert_near(
        gradients,
        *(adapted(each, target_modules=["q_proj", "v_proj"]) for each in pair(None, mixture("mixtral", vocab_size=64))),
    )


LOADERS = {
    "ours": lambda folder: from_pretrained(folder, "w4a16"),
    "transformers'": lambda folder: load(folder, quantization_config=TlExtConfig("w4a16")),
}


@pytest.fixture
def saved(tmp_path):
    """A plain model in "base", and its adapter in "adapter"."""
    small().save_pretrained(tmp_path / "base")
    adapted(load(tmp_path / "base"), modules_to_save=["lm_head"]).save_pretrained(tmp_path / "adapter")
    return tmp_path / "base", tmp_path / "adapter"


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("where", one_in(2, ["alone", "beside packed weights", "beside plain weights"]))
def test_a_folder_with_an_adapter(saved, loader, where):
    base, adapter = saved
    wanted = peft.PeftModel.from_pretrained(from_pretrained(base, "w4a16"), adapter, autocast_adapter_dtype=False)
    if where != "alone":
        (load(base) if "plain" in where else from_pretrained(base, "w4a16")).save_pretrained(adapter)
        (base / "model.safetensors").unlink()
    model = LOADERS[loader](adapter)
    assert model.get_submodule(Q).base_layer.weight.scheme == "w4a16"
    assert_equal(logits(model), logits(wanted))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_head_that_was_saved_with_its_adapter_replaces_a_quantised_one(saved):
    adapted(plain := load(saved[0]), target_modules=["lm_head"]).save_pretrained(saved[1])
    with pytest.raises(TypeError, match="saved with its lm_head"):
        LOADERS["transformers'"](saved[1])
    head = LOADERS["ours"](saved[1]).lm_head
    assert torch.equal(head.base_layer.weight.unpack(), plain.lm_head.base_layer.weight)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", ["biases", "dora"])
def test_every_trained_tensor_is_read(loader, name, tmp_path):
    (plain := small()).save_pretrained(tmp_path)
    twin = adapted(plain, **OPTIONS[name])
    trained = {key: x for key, x in plain.named_parameters() if x.requires_grad}
    for x in trained.values():
        x.data = random(*x.shape)
    twin.save_pretrained(tmp_path)
    model = LOADERS[loader](tmp_path)
    assert_equal({key: model.get_parameter(key).to(BF16) for key in trained}, trained)


A = f"base_model.model.{Q}.lora_A.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {A: None}, "lacks .*q_proj.lora_A"),
        ({}, {A: torch.ones(3, 64)}, "(?s)does not fit.*q_proj.lora_A"),
        ({}, {A.replace(".0.", ".7."): torch.ones(4, 64)}, r"no place for: .*layers\.7"),
        ({"peft_type": "IA3"}, {}, "is IA3, not LORA"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, {}, "names code to import"),
        ({"base_model_name_or_path": None}, {}, "names no base model"),
    ],
)
def test_adapters_that_our_loader_refuses(saved, config, tensors, message):
    path, weights = saved[1] / "adapter_config.json", saved[1] / "adapter_model.safetensors"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    save_file({key: x.clone() for key, x in (load_file(weights) | tensors).items() if x is not None}, weights)
    with pytest.raises(ValueError, match=message):
        from_pretrained(saved[1])


@pytest.mark.parametrize("loader", LOADERS)
def test_an_adapter_is_not_skipped_without_peft(saved, loader, monkeypatch):
    load(saved[0]).save_pretrained(saved[1])
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ValueError, match="pip install peft"):
        LOADERS[loader](saved[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("loader", LOADERS)
def test_transformers_own_adapters_and_trainer(saved, loader, tmp_path):
    (model := LOADERS[loader](saved[0])).add_adapter(lora(init_lora_weights=True))
    before = model(tokens(), labels=tokens()).loss
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=1e-2, use_cpu=True, gradient_checkpointing=True, save_steps=2
    )
    data = [{"input_ids": tokens()[0], "labels": tokens()[0]}]
    transformers.Trainer(model, settings, train_dataset=data).train()
    assert model.eval()(tokens(), labels=tokens()).loss < before
    (again := LOADERS[loader](saved[0])).load_adapter(str(tmp_path / "checkpoint-2"))
    assert_equal(logits(again), logits(model))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "imports",
    [
        "import tl_ext; assert 'peft' not in sys.modules; import peft",
        "import peft, tl_ext",
        "pickle.load(sys.stdin.buffer); import peft, tl_ext",
    ],
)
def test_any_order_of_imports(imports):
    script = f"""if True:
        import pickle, sys, torch
        {imports}
        model = torch.nn.Sequential(tl_ext.nn.Linear(64, 64, target="sm_90a"))
        assert peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).targeted_module_names == ["0"]
    """
    layer = adapted(nn.Sequential(Linear(64, 64))).get_base_model()[0]
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(layer), check=True)
