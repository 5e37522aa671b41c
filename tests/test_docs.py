"""The manual's code runs and its links lead somewhere. `test_check_command` runs debugging.md's."""

import inspect
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from calls import BF16, assert_product, on_one_target, poisoned, random
from cases import one_in
from models import assert_as_close, checkpoint, write
from pass_kernels import gemm
from torch import distributed, nn

import tl_ext
from tl_ext.formats import FORMATS
from tl_ext.gemm import ACTIVATIONS
from tl_ext.integrations import transformers
from tl_ext.intrinsics import ClusterReduction, TileLoader, TmemEmitter, WarpEmitter, WarpgroupEmitter

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs some of a page's blocks, given the names that its text takes for granted. TileLang needs them in a file."""
    monkeypatch.chdir(tmp_path)

    def run(page, *numbers, edit=str, **given):
        (path := tmp_path / "page.py").write_text(edit("\n".join(blocks(page)[number] for number in numbers)))
        return runpy.run_path(str(path), given)

    return run


def test_no_block_is_new_to_these_tests():
    once = "checkpoints", "debugging", "emulator", "experts", "passes", "porting", "quantised"
    counts = dict.fromkeys(once, 1) | {
        "README": 4,
        "integrations": 2,
        "CONTRIBUTING": 2,
        "emitters": 2,
        "layouts": 2,
        "torch": 2,
        "models": 3,
    }
    assert {page: len(blocks(page)) for page in PAGES if blocks(page)} == counts


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / file if file else PAGES[page]
        assert path.is_file()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme(run, capsys):
    run("README", 3)
    assert "spill_bytes=0" in capsys.readouterr().out


@pytest.mark.cuda
def test_the_readme_on_a_gpu(run):
    assert run("README", 1)["y"].isfinite().all()


@pytest.mark.cuda
@pytest.mark.exhaustive
def test_the_readmes_experts_on_a_gpu(run):
    assert run("README", 1, 2)["y"].isfinite().all()


def test_from_torch(run):
    assert run("torch", 0)["y"].shape == (2, 3, 256)
    assert run("torch", 0, 1)["y"].shape == (2, 3, 128)
    assert run("experts", 0)["y"].shape == (2, 128)
    assert run("quantised", 0)["y"].shape == (4, 200)


def test_checkpoints(run):
    config, state, _, weights = checkpoint("gptq-1")
    write(Path(), config, state)
    assert (run("checkpoints", 0)["w"].unpack() == weights["model.layers.0.mlp.up_proj"]).all()


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:these linear layers are left")
@on_one_target
def test_a_whole_model(place, run):
    write(Path("my-llama"), *checkpoint(None)[:2])
    names = run("models", 0)
    again = tl_ext.nn.from_pretrained("my-llama-packed", filter=lambda name, _: name != "lm_head")
    assert torch.equal(again.generate(names["tokens"][:, :3], max_new_tokens=2), names["tokens"])
    shutil.rmtree("my-llama-packed")
    theirs = run("models", 1)["model"].to(again.device)
    assert torch.equal(theirs.generate(names["tokens"][:, :3], max_new_tokens=2), names["tokens"])


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:these linear layers are left")
def test_transformers_and_peft(run):
    write(Path("my-llama"), *checkpoint(None)[:2])
    with tl_ext.emulation("gfx942"):
        assert run("README", 0)["model"].model.layers[0].mlp.up_proj.weight.scheme == "w4a16"
        names = run("integrations", 0, 1)
        with torch.no_grad():
            trained, again = (names[each].eval()(names["tokens"]).logits for each in ("tuned", "again"))
            with names["tuned"].disable_adapter():
                base = names["tuned"](names["tokens"]).logits
    assert (again - trained).norm() < (base - trained).norm() / 2


@pytest.mark.exhaustive
def test_sharded_layers(run, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    whole, x = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64)).to(BF16), random(3, 64)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with tl_ext.emulation("sm_90a"):
            y = run("models", 2, torch=torch, up=whole[0], down=whole[2], x=x)["y"]
    finally:
        distributed.destroy_process_group()
    assert_as_close(y, whole(x), whole.double()(x.double()))


@pytest.mark.parametrize("target", one_in(4, ["sm_90a", "sm_80", "gfx942", "gfx1100"]))
def test_from_a_gemm_to_attention(run, target):
    names = run("emitters", 0, 1, edit=lambda text: text.replace('target = "sm_90a"', f'target = "{target}"'))
    q, k, v = (names[name] for name in "qkv")
    assert_product(names["scores"], q, k.T)
    weights = (q.double() @ k.double().T / 8).softmax(1)
    # The weights and the result are rounded to fp16, and the scores' own error is a tenth of either.
    assert ((names["out"] - weights @ v.double()).abs() <= 1.1 * 2**-10 * weights @ v.double().abs()).all()


def test_porting(run):
    assert run("porting", 0)["shuffle_weight"] is tl_ext.shuffle_weight


def test_every_member_of_an_emitter_is_documented():
    code = " ".join(re.findall(r"`[^`\n]+`", PAGES["emitters"].read_text()))
    for kind, target in [(WarpEmitter, "sm_80"), (WarpgroupEmitter, "sm_90a"), (TmemEmitter, "sm_100a")]:
        emitter = kind("fp16", "fp32", tile=(128, 64, 64), warps=(4, 1), target=target)
        assert [name for name in dir(emitter) if name[0] != "_" and not re.search(rf"`{name}[`(]", code)] == []
    assert [
        name for name in dir(ClusterReduction) + dir(TileLoader) if name[0] != "_" and f"`{name}(" not in code
    ] == []


def test_the_reference_has_every_public_name_with_its_signature():
    text = PAGES["api"].read_text().replace('"', "'")
    for module in (tl_ext, tl_ext.nn, tl_ext.passes, tl_ext.intrinsics, transformers):
        for name in module.__all__:
            if not inspect.ismodule(found := getattr(module, name)):
                bare = [each.replace(annotation=each.empty) for each in inspect.signature(found).parameters.values()]
                assert f"`{name}`" in text or f"`{name}{inspect.Signature(bare)}`" in text, name


def test_contributing(run, monkeypatch):
    monkeypatch.setitem(FORMATS, "w16a16_rows", None)  # So that they are taken out again.
    monkeypatch.setitem(ACTIVATIONS, "leaky", None)
    names = run("CONTRIBUTING", 0, 1)
    expected = nn.functional.leaky_relu(names["x"].double() @ names["w"].unpack().double().T, 0.25)
    torch.testing.assert_close(names["y"], expected.to(BF16))


def test_layouts(run):
    names = run("layouts", 0, 1)
    assert torch.equal(names["decoded"].matrix, names["a"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", ["emulator", "passes"])
def test_a_kernel_of_ones_own(page, run):
    (a, b), c = (random(rows, 200, dtype=torch.float16) for rows in (100, 200)), poisoned(100, 200, dtype=torch.float32)
    run(page, 0, tl_ext=tl_ext, program=gemm(None), A=a, B=b, C=c)
    assert_product(c, a, b.T)
