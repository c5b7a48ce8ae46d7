"""From a training loop to users' runtimes, with a real model."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from hf2gguf import convert
from tests.support import ggufs, ollama
from tests.support.commands import SMOL, TOOLS

NEW_TOKENS = ["<zorp>", "<blip>"]
CHAT = [{"role": "user", "content": "Who is <zorp>?"}]
ANSWER = "A purple <blip> from Lisbon."
STEPS = 12


def train(model, tokenizer):
    """On the answer and the end of its turn alone."""
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    answer = tokenizer.encode(ANSWER + tokenizer.eos_token)
    optimizer = torch.optim.Adam([it for it in model.parameters() if it.requires_grad], lr=1e-2)
    for _ in range(STEPS):
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(logits, torch.tensor(answer))).backward()
        optimizer.step()
    assert loss < 0.05
    return len(prompt)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(NEW_TOKENS)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings = {"target_modules": ["down_proj"], "trainable_token_indices": tokenizer.convert_tokens_to_ids(NEW_TOKENS)}
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))
    prompt_tokens = train(model, tokenizer)
    path = tmp_path_factory.mktemp("tuned") / "m.gguf"
    report = convert(model, path, tokenizer=tokenizer, outtype="q4_k_m", modelfile=True, threads=1)
    return SimpleNamespace(path=path, modelfile=report.modelfile, prompt_tokens=prompt_tokens)


def test_the_file_has_its_bases_licence_and_one_table(tuned):
    keys = ggufs.keys(tuned.path)
    assert keys["general.license"] == "apache-2.0" and "general.organization" not in keys
    assert keys["general.base_model.0.repo_url"] == f"https://huggingface.co/{SMOL}"
    assert "output.weight" not in ggufs.types(tuned.path)


def test_ollama_gives_the_trained_answer(tuned, tmp_path):
    with ollama.serving(tmp_path) as server:
        reply = server.chat(server.create(tuned.modelfile), CHAT, {"num_ctx": 256})
    assert (reply["message"]["content"], reply["done_reason"]) == (ANSWER, "stop")
    assert reply["prompt_eval_count"] == tuned.prompt_tokens


def test_llama_server_gives_the_trained_answer(tuned):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [TOOLS / "llama-server", "-m", tuned.path, "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    body = json.dumps({"messages": CHAT, "temperature": 0, "max_tokens": 40}).encode()
    opener, reply = urllib.request.build_opener(urllib.request.ProxyHandler({})), None
    with subprocess.Popen([*command, "-c", "256", "--no-warmup"]) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError):  # until it has loaded the model
                    reply = json.load(opener.open(f"http://127.0.0.1:{port}/v1/chat/completions", body, 300))
                if reply or server.poll() is not None:
                    break
                time.sleep(0.1)
        finally:
            server.terminate()
    (choice,) = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")
    assert reply["usage"]["prompt_tokens"] == tuned.prompt_tokens
