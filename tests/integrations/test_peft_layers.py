"""Which layers take an adapter, and what `convert` leaves to one."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import peft
import pytest
import torch
import transformers
from adapters import (
    MARKS,
    OPTIONS,
    Q,
    adapted,
    assert_equal,
    assert_near,
    gpt2,
    gradients,
    logits,
    lora,
    pair,
    small,
)
from calls import BF16, random
from cases import one_in
from mixtures import mixture
from models import assert_same_state
from torch import nn

import tl_ext
from tl_ext.nn import Experts, Linear, convert

pytestmark = MARKS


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
