"""Small tokenizers, trained by the `tokenizers` library."""

import io
import json
import random

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from hf2gguf import convert

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
AWKWARD = [
    "Hello world, it's 2024 and we'll count 1234567 or 3.14159!",
    "  two leading spaces,\ttabs\t\tand trailing   ",
    "lines\n\n\nand\r\nreturns \n \n end",
    "café naïve Ångström Straße İstanbul ǅ",
    "你好，世界。こんにちは カタカナ 안녕하세요 мир مرحبا नमस्ते",
    "emoji 🦙🚀 👩‍👩‍👧 ½ ²³ ٣٤٥",
    "def f(x):\n    return x**2 // 10  # comment\n\nif a<=b: print(f'{x!r}/path/')",
    "CamelCaseWords and HTTPServer DON'T They'Re ... ?!?! ((x)) $100 #1",
    " ",
    "a",
]
# llama.cpp's own limits: its WordPiece drops the vowels of Hangul, and its Kimi pre-tokenizer knows no case or marks.
WITHOUT_HANGUL = [text.replace("안녕하세요", "") for text in AWKWARD]
WITHOUT_CASE_OR_MARKS = [text.replace("नमस्ते", "").lower() for text in AWKWARD]
LLAMA = {
    **{"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"},
    **{"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "character_coverage": 0.98},
}


def corpus():
    chooser = random.Random(1)
    pieces = [text[at : at + 12] for text in AWKWARD for at in range(0, len(text), 3)]
    return AWKWARD * 20 + ["".join(chooser.choices(pieces, k=5)) for _ in range(300)]


def split(*patterns):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def byte_level(pre_tokenizer=None, *, size=381, ignore_merges=True, normalizer=None, texts=()):
    """Merges are learned across word boundaries, so that a wrong pre-tokenizer gives other tokens."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = split()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False, max_token_length=7)
    tokenizer.train_from_iterator([*corpus(), *texts], trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer or split(LLAMA3), decoders.ByteLevel()
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.add_special_tokens(["<|begin|>", "<|start|>", "<|stop|>"])
    begin = ("<|begin|>", tokenizer.token_to_id("<|begin|>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[begin])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|begin|>", eos_token="<|stop|>", chat_template=TEMPLATE
    )


def trained(folder, name="tokenizer.model", *, by_line=True, **options):
    model = io.BytesIO()
    lines = iter("\n".join(corpus()).split("\n") if by_line else corpus())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=600, hard_vocab_limit=False, minloglevel=2, **options
    )
    (folder / name).write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def warnings_of(folder, rows=1000, **options):
    """Convert the tokenizer files in `folder` to its vocab.gguf, as those of a Llama."""
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"], "vocab_size": rows}))
    return convert(folder, folder / "vocab.gguf", vocab_only=True, **options).warnings


def vocabulary_file(folder, rows=1000, **options):
    warnings_of(folder, rows, **options)
    return folder / "vocab.gguf"
