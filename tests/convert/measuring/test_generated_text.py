import itertools
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

from hf2gguf import Error, calibrate, convert
from hf2gguf.measuring import generated
from hf2gguf.measuring.prepared import prepare
from hf2gguf.measuring.prompts import prompts_for
from hf2gguf.opening.mapped import open_model
from hf2gguf.running import stepping
from hf2gguf.running.devices import open_device
from hf2gguf.running.parameters import Parameter
from hf2gguf.running.runner import LayerRunner
from hf2gguf.running.sampling import sample
from tests.support import families, tiny

BOS, EOS = 381, 383
PROMPTS = [tiny.TOKENS[:1], tiny.TOKENS[1:6], tiny.TOKENS[6:9]]
DRAWS = torch.rand((3, 20), generator=torch.Generator().manual_seed(0))
# Full and sliding attention, shared keys, experts, latent attention, two kinds of recurrence, and no count of tokens.
USUAL = ("llama", "gemma4_text moe", "deepseek_v3", "qwen3_5_text", "nemotron_h moe", "bamba")
GENERATING = [name for name, row in families.ROWS.items() if not row.is_encoder and not row.expected]


@pytest.fixture
def short(folder, monkeypatch):
    """Sequences of 64 tokens, which the tiny vocabulary's long prompts would otherwise lengthen."""
    monkeypatch.setattr(generated, "_sequence_length", lambda _prompts: 64)
    return folder


def runner_of(folder):
    return LayerRunner(open_model(folder).source, open_device("cpu"))


def chunks_of(folder, context, chunks):
    prepared = prepare(open_model(folder), Path("self"), "cpu", context, chunks, 1)
    return [batch[0].tolist() for batch in prepared.batches]


def in_transformers(model, prompt, draws):
    """`generate` on one sequence, where each draw leaves it only one token."""

    def drawn(tokens, scores):
        token = (scores.double().softmax(-1).cumsum(-1) < 1 - draws[tokens.shape[1] - 1]).sum()
        return torch.nn.functional.one_hot(token[None], scores.shape[-1]).float()

    given = torch.tensor([[BOS, *prompt]])
    options = {"do_sample": False, "eos_token_id": None, "max_length": len(draws) + 1, "logits_processor": [drawn]}
    found = model.generate(given, attention_mask=torch.ones_like(given), no_repeat_ngram_size=10, **options)
    return found[0, 1:].tolist()


@pytest.mark.parametrize("name", families.sample(*USUAL, among=GENERATING))
def test_it_samples_what_transformers_generates(name, tmp_path, monkeypatch):
    folder = families.build(name, tmp_path)
    model, runner = tiny.load(folder), runner_of(folder)
    expected = [in_transformers(model, prompt, draws) for prompt, draws in zip(PROMPTS, DRAWS, strict=True)]
    assert sample(runner, BOS, iter(PROMPTS), (), DRAWS) == expected
    monkeypatch.setattr(stepping, "_CACHE_IN_MEMORY", 0)
    assert sample(runner, BOS, iter(PROMPTS), (), DRAWS) == expected


@pytest.mark.parametrize(("budget", "expected"), [(0, [0, 0, 0, 0]), (10_000, [1, 0, 0, 0]), (1 << 20, [1, 1, 1, 1])])
def test_the_cache_beyond_its_budget_waits_on_disk(budget, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(stepping, "_CACHE_IN_MEMORY", budget)
    runner, caches = runner_of(families.build("smollm3", tmp_path)), []
    runner.model.module.register_forward_hook(lambda _model, _inputs, result: caches.append(result.cache))
    sample(runner, BOS, iter(PROMPTS), (), DRAWS[:, :4])  # a layer then has 6144 bytes
    in_memory = [not layer.keys.is_meta for layer in caches[-1].layers]
    assert sorted(in_memory, reverse=True) == expected


@pytest.mark.parametrize(("memory", "is_kept"), [(1 << 30, True), (1 << 10, False)])
def test_a_model_that_fits_in_memory_is_read_once(memory, is_kept, folder, monkeypatch):
    runner, reads, read = runner_of(folder), Counter(), Parameter.read
    monkeypatch.setattr("hf2gguf.running.residency._host_bytes", lambda: memory)
    monkeypatch.setattr(Parameter, "read", lambda self: reads.update([id(self)]) or read(self))
    for _ in range(2):  # it is let go of in between
        sample(runner, BOS, iter(PROMPTS), (), DRAWS)
    assert set(reads.values()) == {2 if is_kept else 2 * DRAWS.shape[1]}


def test_a_row_that_stops_goes_on_with_the_next_prompt(folder):
    runner, draws = runner_of(folder), DRAWS[:1]
    (unstopped,) = sample(runner, BOS, iter([[7, 8]]), (), draws)
    (stopped,) = sample(runner, BOS, itertools.cycle([[7, 8], [9, 10, 11]]), {unstopped[4], 8}, draws)
    assert stopped[:8] == [*unstopped[:5], 9, 10, 11]


def test_a_model_that_loops_is_made_to_leave_the_loop(folder):
    tiny.edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].zero_())
    (row,) = sample(runner_of(folder), BOS, iter([[7]]), (), torch.full((1, 40), 0.499))  # equal draws, equal logits
    runs = [tuple(row[start : start + 10]) for start in range(31)]
    assert len(set(row[1:11])) == 1
    assert len(set(runs)) == len(runs)


def test_chunks_are_whole_sequences_from_different_prompts(short, monkeypatch):
    monkeypatch.setattr(generated, "_MOST_SEQUENCES_AT_ONCE", 2)
    chunks = chunks_of(short, 128, 2)
    sequences = [chunk[start : start + 64] for chunk in chunks for start in (0, 64)]
    assert [len(chunk) for chunk in chunks] == [128, 128]
    assert all(each[0] == BOS != each[1] and each[-1] == EOS for each in sequences)
    assert len({tuple(each) for each in sequences}) == 4
    first_prompt = prompts_for(open_model(short).metadata)[0]
    assert first_prompt.removeprefix("<|begin|>")[:30] in tiny.tokenizer().decode(sequences[0])


@pytest.mark.sweep
def test_the_commands_take_it_and_repeat_their_bytes(short, out):
    files = [out.with_name(f"{name}.gguf") for name in ("first", "second")]
    for file in files:
        torch.rand(1)  # torch's own generator plays no part
        assert calibrate(short, file, text="self", context=8).chunks == 64
    assert files[0].read_bytes() == files[1].read_bytes()
    convert(short, files[0], outtype="q4_0")
    convert(short, files[1], outtype="q4_0", calibrate="self", chunks=2)
    assert files[0].read_bytes() != files[1].read_bytes()


def test_prompts_are_in_the_template_or_open_a_document(folder):
    prompts = prompts_for(open_model(folder).metadata)
    request = [{"role": "user", "content": "Implement a hash table in C."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template(request, tokenize=False, add_generation_prompt=True) in prompts
    assert "CREATE TABLE" in prompts
    assert len(set(prompts)) == len(prompts)


def test_a_long_default_system_prompt_gives_way_to_a_short_one(folder):
    default = "{% if messages[0].role != 'system' %}{{ 'Many rules. ' * 99 }}{% endif %}"
    (folder / "chat_template.jinja").write_text(default + "{% for each in messages %}{{ each.content }}{% endfor %}")
    assert max(map(len, prompts_for(open_model(folder).metadata))) < 100


@pytest.mark.parametrize("template", [None, "{{ raise_exception('No.') }}", "Nothing of the messages"])
def test_with_no_usable_template_requests_are_headings(template, folder, caplog):
    (folder / "chat_template.jinja").unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template)
    assert "Implement a hash table in C.\n\n" in prompts_for(open_model(folder).metadata)
    assert ("is generated without it" in caplog.text) == bool(template)


def test_an_encoder_is_refused(tmp_path):
    with pytest.raises(Error, match=r"cannot generate its own calibration text.*Give a text file"):
        chunks_of(families.build("bert", tmp_path), None, None)


def test_a_model_that_gives_nan_is_refused(short):
    tiny.edit_tensors(short, lambda tensors: tensors["model.norm.weight"].fill_(3e38))
    with pytest.raises(Error, match="gives NaN or infinity"):
        chunks_of(short, 64, 1)
