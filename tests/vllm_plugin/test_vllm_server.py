"""`vllm serve MODEL --quantization tl_ext`, against transformers' tokens."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import pytest
import torch

PROMPTS = [[3, 17, 60, 41, 8, 22, 5], [9, 33]]
LENGTH = 6
_SMALL = "--skip-tokenizer-init --max-model-len 32 --max-num-seqs 4 --max-num-batched-tokens 32"
_OPTIONS = {
    "cpu": "--worker-cls emulating_worker.EmulatingWorker --kernel-config.enable_jit_warmup false "
    "--compilation-config.custom_ops+ none --kv-cache-memory-bytes 8388608",
    "cuda": "--attention-backend TRITON_ATTN --kv-cache-memory-bytes 8388608 --gpu-memory-utilization 0.05",
}


@contextmanager
def server(path, options, environment, log):
    """Gives a connection to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", path, "--quantization", "tl_ext"]
    command += f"--host 127.0.0.1 --port {port} {_SMALL} {options}".split()
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-9000:]
            time.sleep(0.5)
        with closing(HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
            yield connection
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_transformers_tokens(folder, device, options, environment, log):
    request = {"prompt": PROMPTS, "max_tokens": LENGTH, "temperature": 0, "return_token_ids": True}
    with server(folder.path, f"{_OPTIONS[device]} {options}", environment(device), log) as connection:
        connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        answer = json.load(connection.getresponse())
    assert "choices" in answer, log.read_text()[-9000:]
    for prompt, choice in zip(PROMPTS, answer["choices"], strict=True):
        wanted = folder.model.generate(torch.tensor([prompt]), max_new_tokens=LENGTH, do_sample=False)[0, len(prompt) :]
        assert choice["token_ids"] == wanted.tolist()
    assert "linear layers are packed" in log.read_text()


@pytest.mark.parametrize(
    ("kind", "family", "options"),
    [
        ("gptq-1", "llama", ""),
        ("plain", "llama", "--pipeline-parallel-size 2 --enforce-eager"),
        ("awq", "qwen3_moe", "--tensor-parallel-size 2 --enforce-eager"),
        ("modelopt nvfp4", "qwen3_moe", "--tensor-parallel-size 2 --enable-expert-parallel --enforce-eager"),
        ("plain", "qwen3_moe", "--model-impl transformers --enforce-eager"),
        ("mxfp4", "gpt_oss", "--tensor-parallel-size 2 --enforce-eager"),
        ("compressed", "qwen3_moe", "-dp 2 --api-server-count 1 --enable-expert-parallel --enforce-eager"),
    ],
)
def test_emulated(kind, family, options, folder_of, environment, tmp_path):
    assert_transformers_tokens(folder_of(kind, family), "cpu", options, environment, tmp_path / "log")


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "family"), [("plain", "llama"), ("compressed", "qwen3_moe")])
def test_on_a_gpu_with_vllms_compiler_and_graphs(kind, family, folder_of, environment, tmp_path):
    assert_transformers_tokens(folder_of(kind, family), "cuda", "", environment, log := tmp_path / "log")
    assert "Compiling a graph" in log.read_text() and "Graph capturing finished" in log.read_text()
