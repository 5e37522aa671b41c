"""Streams, graphs, dependent launch and warm-up: what a server does with linear."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from calls import BF16, K, N, assert_product, checked_linear, layer, on_gpus, poisoned, random, sampled_on

import tl_ext
from tl_ext.runtime._tilelang import lowering

ROWS = 1, 16, 64, 300
NARROW = 256, 16384  # Its K is split.


@on_gpus
@pytest.mark.parametrize("m", ROWS)
def test_two_streams_at_once(place, m):
    _, w = layer(*NARROW)
    inputs, streams = [random(m, NARROW[1]) for _ in range(2)], [torch.cuda.Stream() for _ in range(2)]
    expected, late = [tl_ext.linear(x, w) for x in inputs], [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    for stream, x, copy in zip(streams, inputs, late, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # A launch on any other stream would read zeros.
            copy.copy_(x)
    results = []
    for turn in range(100):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(tl_ext.linear(late[turn % 2], w))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[turn % 2]) for turn, y in enumerate(results))


@on_gpus
def test_a_new_thread(place):
    (weight, w), x, out = layer(), random(150, K), poisoned(150, N)
    tl_ext.linear(x, w)
    (thread := threading.Thread(target=tl_ext.linear, args=(x, w), kwargs={"out": out})).start()
    thread.join()
    assert_product(out, x, weight.T)


@on_gpus
def test_another_gpu(place):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    weight, w = layer()
    y = tl_ext.linear((x := random(150, K)).to("cuda:1"), w.to("cuda:1"))
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    assert_product(y.to(x.device), x, weight.T)


@on_gpus
@pytest.mark.parametrize("shape", [(N, K), NARROW])
def test_a_graph_replays_with_new_inputs_and_weights(place, shape):
    (_, w), bias, graph = layer(*shape), random(shape[0]), torch.cuda.CUDAGraph()
    inputs = [random(m, shape[1]) for m in ROWS]
    tl_ext.warmup(w)
    with torch.cuda.graph(graph):
        results = [tl_ext.linear(x, w, bias, activation="relu") for x in inputs]
    for _ in range(2):
        weight, other = layer(*shape)
        w.load_state_dict(other.state_dict())
        for x in (*inputs, bias):
            x.normal_()
        graph.replay()
        for x, y in zip(inputs, results, strict=True):
            assert_product(y, x, weight.T, bias, "relu")


@on_gpus
@pytest.mark.parametrize("size", [1024, 4096])
@pytest.mark.parametrize("m", ROWS)
def test_each_launch_sees_what_the_one_before_wrote(place, m, size):
    """Each product permutes the columns of the last, by a weight that is packed just before it, in recycled memory."""
    orders = [torch.randperm(size) for _ in range(6)]
    weights = [torch.eye(size, dtype=BF16)[order] for order in orders]
    x, graph = random(m, size), torch.cuda.CUDAGraph()

    def chain(y):
        for weight in weights:
            w = tl_ext.pack(weight)
            y = tl_ext.linear(tl_ext.linear(tl_ext.linear(y, w), w), w)
        return y

    chain(x)
    with torch.cuda.graph(graph):
        y = chain(x)
    for _ in range(3):
        expected = x.normal_()
        graph.replay()
        for order in orders:
            expected = expected[:, order[order][order]]
        assert torch.equal(y, expected)


@on_gpus
@pytest.mark.parametrize("m", [1, 2**16 + 8])
def test_offsets_past_2_to_the_31(place, m, whole_gpu):
    n, k = (2**16 + 8, 2**15) if m == 1 else (2**15, 2**15)
    with whole_gpu():
        weight, x = random(n, k, dtype=torch.int8), random(m, k, dtype=torch.int8)
        y = tl_ext.linear(x, tl_ext.pack(weight))
        assert_product(y[-64:, -64:], x[-64:], weight[-64:].T)
        del weight, x, y


@on_gpus
def test_a_weight_from_another_target_is_not_repacked_in_a_capture(place):
    w, x = tl_ext.pack(random(N, K), target="gfx1100" if place == "cuda" else "sm_80"), random(2, K)
    with pytest.raises(RuntimeError, match="warmup"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tl_ext.linear(x + 1, w)


@sampled_on("gfx942")
def test_nothing_compiles_after_warmup(place, monkeypatch):
    weight, w = layer()
    tl_ext.warmup({"weight": w, "bias": random(N)})
    monkeypatch.delattr(lowering, "_artifact")
    for m in (1, 16, 17, 64, 100, 300, 1100):
        checked_linear(random(m, K + 8)[:, :K], weight, w)
        checked_linear(random(m, K), weight, w, random(N), "gelu")


@pytest.mark.parametrize(
    ("weights", "options", "error", "message"),
    [
        (lambda: [random(N, K)], {}, TypeError, "tl_ext.pack"),
        (lambda: torch.nn.Linear(2, 2), {}, ValueError, "holds no packed weight"),
        (lambda: layer()[1], {"x_dtype": "fp16"}, TypeError, "takes x of that dtype"),
        (lambda: layer()[1], {"out_dtype": "int32"}, ValueError, "out_dtype must be"),
    ],
)
def test_warmup_refuses(weights, options, error, message):
    with tl_ext.emulation("sm_80"), pytest.raises(error, match=message):
        tl_ext.warmup(weights(), **options)


SERVER = """
import sys, torch, tl_ext
from tl_ext.runtime._tilelang import lowering
if sys.argv[1] == "warm":
    del lowering.export
weight = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
assert (tl_ext.linear(weight[:1], tl_ext.pack(weight)) == 64).all()
"""


@pytest.mark.cuda
def test_a_second_process_compiles_nothing(tmp_path):
    environment = os.environ | {"TL_EXT_CACHE_DIR": str(tmp_path)}
    for state in ("cold", "warm"):
        assert subprocess.run([sys.executable, "-c", SERVER, state], env=environment, check=False).returncode == 0
