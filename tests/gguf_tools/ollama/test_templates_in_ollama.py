"""Our Go templates in the real server, against transformers' rendering of the Jinja ones."""

import json
from collections import Counter
from datetime import date
from functools import cache
from pathlib import Path

import huggingface_hub
import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from gguf_tools.ollama import OllamaSettings, modelfile_text, ollama_settings
from tests.support.commands import LLAMA_CPP, SMOL
from tests.support.ollama import BOS, EOS, OllamaRefuses, metadata_with, scripted_model, serving

TEMPLATES = LLAMA_CPP / "models/templates"
QWEN, LLAMA, GPT_OSS = "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.2-3B-Instruct", "openai-gpt-oss-120b"
NEMO, MISTRAL = "mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"
# Each with its capabilities beside completion, its stop tokens beside EOS, and all that cannot be matched.
FAMILIES = {
    QWEN: ("tools thinking", "<|im_end|>", "tool_schemas"),
    "Qwen3.5-4B": ("tools thinking", "<|im_end|>", "tool_schemas parser"),
    "meta-llama-Llama-3.1-8B-Instruct": ("tools", "<|eot_id|>", "tool_schemas parallel_calls"),
    LLAMA: ("tools", "<|eot_id|>", "tool_schemas parallel_calls"),
    "google-gemma-2-2b-it": ("", "<end_of_turn>", "system"),
    NEMO: ("tools", "", "tool_schemas"),
    MISTRAL: ("tools", "", "tool_schemas"),
    GPT_OSS: ("tools thinking", "<|return|> <|call|>", "tool_schemas parallel_calls later_system parser"),
    SMOL: ("", "<|im_end|>", ""),
}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*calls, content="", **more):
    """The message, and a result for each call."""
    calls = [{"id": id_, "type": "function", "function": {"name": name, "arguments": it}} for id_, name, it in calls]
    results = [said("tool", '{"t": "<9°"}\n', name=it["function"]["name"], tool_call_id=it["id"]) for it in calls]
    return [said("assistant", content, tool_calls=calls, **more), *results]


def tool(name, description, properties, required=()):
    parameters = {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


PROPERTIES = {  # in the order that Ollama gives them
    "city": {"type": "string", "description": 'As in "Köln", <b> & C:\\u003c, {x: [1]}.'},
    "days": {"type": "array", "items": {"type": "integer"}},
    "exact": {"type": "boolean", "description": "Whether to round."},
    "unit": {"type": "string", "description": "The scale.", "enum": ["C", "F"]},
}
TOOLS = [tool("get_weather", "Tell the weather.", PROPERTIES, ["city", "unit"]), tool("get_time", "Tell the time.", {})]
ARGUMENTS = {"city": 'Köln, "am" <Rhein>', "days": [1, 2], "exact": True}
WEATHER, TIME = ("a1b2c3d4e", "get_weather", ARGUMENTS), ("f5g6h7i8j", "get_time", {})
SYSTEM, ASK = said("system", "Be brief. {{ .Prompt }}\n"), said("user", '  Warm in "Köln" <today>?\n')
ANSWER, NEXT = said("assistant", "\nIt is cold. "), said("user", "And 東京?")
THOUGHT = ANSWER | {"thinking": "\nLook it up.\n"}
LONG = [
    ASK,
    ANSWER,
    NEXT,
    said("assistant", "Warm."),
    said("user", "Why?"),
    said("assistant", "Sun."),
    said("user", "Oh?"),
]
CASES = {  # by feature, of which the first that differs explains the rest: the messages, the tools, and `think`
    "chat": [([ASK], None, None), ([ASK, ANSWER, NEXT], None, None), (LONG, None, None)],
    "system": [([SYSTEM, ASK], None, None), ([SYSTEM, *LONG], None, None)],
    "empty_system": [([said("system", ""), ASK], None, None)],
    "later_system": [([ASK, ANSWER, SYSTEM, NEXT], None, None), ([ASK, ANSWER, NEXT, SYSTEM], None, None)],
    "greeting": [([ANSWER, ASK], None, None), ([SYSTEM, ANSWER, ASK], None, None)],
    "prefill": [([ASK, said("assistant", "It is")], None, None)],
    "thinking": [
        *(([SYSTEM, ASK], None, think) for think in (True, False, "low", "high")),
        *(([ASK, THOUGHT, NEXT], None, think) for think in (True, False)),
    ],
    "tools": [
        ([ASK], TOOLS, None),
        ([SYSTEM, *LONG], TOOLS[::-1], None),
        ([ASK, *calling(WEATHER)], TOOLS, None),
        ([SYSTEM, ASK, *calling(TIME), *calling(WEATHER, content="One moment."), ANSWER, NEXT], TOOLS, None),
    ],
    "parallel_calls": [([ASK, *calling(WEATHER, TIME, ("k9l8m7n6o", "get_weather", {"city": "Rom"}))], TOOLS, None)],
    "thinking and tools": [
        ([ASK, *calling(WEATHER, thinking="First."), THOUGHT, NEXT, *calling(TIME, thinking="Then.")], TOOLS, think)
        for think in (True, False)
    ],
}
ALSO_EXPLAINED_BY = {
    "parallel_calls": ["tools"],
    "thinking and tools": ["thinking", "tools"],
    "later_system": ["system"],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as running:
        yield running


@pytest.fixture(scope="module")
def model(server):
    return scripted_model(server.home / "model.gguf", ["Hello."])


def template_of(name):
    if name == SMOL:
        config = Path(huggingface_hub.hf_hub_download(SMOL, "tokenizer_config.json"))
        return json.loads(config.read_text("utf-8"))["chat_template"]
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


@cache
def settings_of(template):
    return ollama_settings(metadata_with(template))


def in_transformers(template, messages, tools=None, think=None):
    """None if the template refuses the chat."""
    variables = {"bos_token": BOS, "eos_token": EOS, "pad_token": ""}
    variables |= {} if think is None else {"enable_thinking": bool(think), "thinking": bool(think)}
    variables |= {"reasoning_effort": think} if isinstance(think, str) else {}
    names = ("reasoning_content", "reasoning")
    messages = [it | dict.fromkeys(names, it["thinking"]) if "thinking" in it else it for it in messages]
    is_open = messages[-1]["role"] == "assistant"
    variables |= {"continue_final_message": is_open, "add_generation_prompt": not is_open}
    try:
        return render_jinja_template([messages], tools, chat_template=template, **variables)[0][0]
    except (jinja2.TemplateError, TypeError, ValueError):
        return None


def in_ollama(server, name, messages, tools=None, think=None):
    messages = [it | {"tool_name": it["name"]} if "name" in it else it for it in messages]
    return server.prompt(name, messages, tools=tools, think=think)


def outcomes(server, name, template):
    """For each feature that the template has, the pairs of prompts that differ."""
    can = server.ask("show", {"model": name})["capabilities"]
    usual = True if "thinking" in can else None  # Ollama thinks unless it is told not to
    has = {
        "tools": "get_weather" in (in_transformers(template, [ASK], TOOLS) or ""),
        "thinking": usual or in_transformers(template, [ASK], think=True) != in_transformers(template, [ASK]),
    }
    has |= {"parallel_calls": has["tools"], "thinking and tools": has["tools"] and has["thinking"]}
    found = {}
    for feature, cases in CASES.items():
        for messages, tools, think in cases if has.get(feature, True) else []:
            if expected := in_transformers(template, messages, tools, usual if think is None else think):
                try:
                    given = in_ollama(server, name, messages, tools, think)
                except OllamaRefuses as refusal:
                    assert "does not support" in str(refusal)
                    given = str(refusal)
                found.setdefault(feature, []).extend([(given, expected)] if given != expected else [])
    if usual and (by_default := in_transformers(template, [ASK])) != (given := in_ollama(server, name, [ASK])):
        found.setdefault("thinking", []).append((given, by_default))
    return found


def assert_each_difference_is_named(found, unmatched):
    for feature, pairs in found.items():
        if not unmatched.keys() & {"chat", feature, *ALSO_EXPLAINED_BY.get(feature, [])}:
            for given, expected in pairs:
                assert given == expected, feature


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_the_prompts_of_its_source(server, model, family):
    capabilities, stop, unmatched = map(str.split, FAMILIES[family])
    settings = settings_of(template := template_of(family))
    name = server.create_from(settings, model)
    assert set(server.ask("show", {"model": name})["capabilities"]) == {"completion", *capabilities}
    assert settings.parameters["stop"] == [*stop, EOS]
    assert set(settings.unmatched) == set(unmatched)
    found = outcomes(server, name, template)
    assert found.keys() >= {"chat", *capabilities}
    assert_each_difference_is_named(found, settings.unmatched)


@pytest.mark.sweep
def test_every_template_matches_or_says_that_it_does_not(server, model, subtests):
    counts, paths = Counter(), sorted(TEMPLATES.glob("*.jinja"))
    assert len(paths) > 50
    for path in paths:
        with subtests.test(path.stem):
            settings = settings_of(template := template_of(path.stem))
            counts["template", "given" if settings.template else "none"] += 1
            if not settings.template:
                assert "chat" in settings.unmatched
                assert ASK["content"].strip() not in (in_transformers(template, [ASK]) or "")
                continue
            found = outcomes(server, server.create_from(settings, model), template)
            counts.update((feature, "differs" if pairs else "matches") for feature, pairs in found.items())
            assert_each_difference_is_named(found, settings.unmatched)
    print(*(f"{feature}: {count} {outcome}" for (feature, outcome), count in sorted(counts.items())), sep="\n")


JSON_CALL = '{"name": "get_weather", "arguments": {"city": "Köln"}}'
XML_CALL = "<function=get_weather>\n<parameter=city>\nKöln\n</parameter>\n</function>"
TO_THE_TOOL = "<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
REPLIES = {  # an end is part of a longer token, so that only a stop parameter can find it
    QWEN: ["<think>", "\nHmm.\n", "</think>", "\n\n<tool_call>", f"\n{JSON_CALL}\n", "</tool_call><|im_end|>"],
    "Qwen3.5-4B": ["Hmm.\n", "</think>", "\n\n<tool_call>", f"\n{XML_CALL}\n", "</tool_call><|im_end|>"],
    LLAMA: ['{"name": "get_weather", ', '"parameters": {"city": "Köln"}}<|eot_id|>'],
    NEMO: ["[TOOL_CALLS]", f"[{JSON_CALL}]"],
    MISTRAL: ["[TOOL_CALLS]", "get_weather", "[CALL_ID]a1b2c3d4e", "[ARGS]", '{"city": "Köln"}'],
    GPT_OSS: ["<|channel|>analysis<|message|>", "Hmm.<|end|>", TO_THE_TOOL, '{"city": "Köln"}<|call|>'],
}


@pytest.mark.parametrize("family", REPLIES)
def test_ollama_parses_the_thinking_and_the_call_that_a_model_writes(server, tmp_path, family):
    settings, reply = settings_of(template_of(family)), REPLIES[family]
    beyond = ["Too far."] if reply[-1].endswith(tuple(FAMILIES[family][1].split())) else []
    name = server.create_from(settings, scripted_model(tmp_path / "model.gguf", reply + beyond))
    answer = server.chat(name, [ASK], tools=TOOLS, keep_alive=0)
    message = answer["message"]
    calls = [(it["function"]["name"], it["function"]["arguments"]) for it in message["tool_calls"]]
    assert calls == [("get_weather", {"city": "Köln"})]
    assert message.get("thinking", "").strip() == ("Hmm." if "thinking" in FAMILIES[family][0] else "")
    assert (message["content"], answer["done_reason"]) == ("", "stop")
    assert answer["eval_count"] <= len(reply) + (not beyond)


def test_a_call_that_ollama_could_not_parse_makes_it_refuse_tools(server, model):
    settings = settings_of(template_of("GLM-4.6"))
    assert "refuses" in settings.unmatched["tools"]
    with pytest.raises(OllamaRefuses, match="does not support tools"):
        server.prompt(server.create_from(settings, model), [ASK], tools=TOOLS)


def test_the_system_prompt_and_the_tools_stay_when_ollama_drops_old_messages(server, model):
    name = server.create_from(settings_of(template := template_of(QWEN)), model)
    kept = [*calling(WEATHER, content="One moment."), ANSWER, NEXT]
    prompt = server.prompt(name, [SYSTEM, said("user", "long " * 9000), *kept], tools=TOOLS, truncate=True)
    assert prompt == in_transformers(template, [SYSTEM, *kept], TOOLS)


def test_a_system_message_that_the_source_refuses_goes_before_the_first_message(server, model):
    name = server.create_from(settings_of(template := template_of("google-gemma-2-2b-it")), model)
    joined = said("user", f"{SYSTEM['content'].strip()}\n\n{ASK['content']}".replace("\n  ", "\n"))
    assert server.prompt(name, [SYSTEM, *LONG]) == in_transformers(template, [joined, *LONG[1:]])


def test_calls_that_the_source_takes_one_at_a_time_get_a_message_each(server, model):
    name = server.create_from(settings_of(template := template_of(LLAMA)), model)
    (first, result), (second, other_result) = calling(WEATHER), calling(TIME)
    expected = in_transformers(template, [ASK, first, second, result, other_result], TOOLS)
    assert in_ollama(server, name, [ASK, *calling(WEATHER, TIME)], TOOLS) == expected


TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}<assistant>"


def test_a_system_prompt_may_be_part_of_the_first_message(server, model):
    """As in Gemma 3."""
    template = (
        "{% set rest = messages | rejectattr('role', 'eq', 'system') | list %}{% for m in rest %}<{{ m.role }}>"
        "{% if loop.first and rest != messages %}{{ messages[0].content ~ '\\n\\n' }}{% endif %}"
        "{{ m.content | trim }}<end>{% endfor %}<assistant>"
    )
    name = server.create_from(settings_of(template), model)
    assert server.prompt(name, [SYSTEM, *LONG]) == in_transformers(template, [SYSTEM, *LONG])


def test_calls_that_the_source_asks_for_and_never_prints_are_parsed(server, tmp_path):
    offer = "{% if tools %}Reply with <|use|> followed by a JSON list. {{ tools | tojson }}{% endif %}"
    settings, reply = settings_of(template := offer + TURNS), ["<|use|>", f"[{JSON_CALL}]"]
    name = server.create_from(settings, scripted_model(tmp_path / "model.gguf", reply))
    answer = server.chat(name, [ASK], tools=TOOLS, keep_alive=0)["message"]
    assert [it["function"]["arguments"] for it in answer["tool_calls"]] == [{"city": "Köln"}]
    chat = [ASK, answer, {"role": "tool", "content": "Rain."}]
    assert server.prompt(name, chat, tools=TOOLS) == in_transformers(template, chat, tools=TOOLS)
    assert list(settings.unmatched) == ["tool_schemas"]


def test_calls_in_xml_are_parsed_for_a_model_that_does_not_think(server, tmp_path):
    calls = (
        "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
        "{% for key, it in c.function.arguments | items %}<parameter={{ key }}>{{ it }}</parameter>{% endfor %}"
        "</function></tool_call>{% endfor %}<end>"
    )
    settings = settings_of("{{ tools | tojson if tools }}" + TURNS.replace("<end>", calls))
    reply = ["<tool_call>", f"\n{XML_CALL}\n", "</tool_call>"]
    name = server.create_from(settings, scripted_model(tmp_path / "model.gguf", reply))
    (call,) = server.chat(name, [ASK], tools=TOOLS, keep_alive=0)["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("get_weather", {"city": "Köln"})


@pytest.mark.parametrize("pattern", ["%d %B %Y, or %-d/%-m/%y", "%A %H:%M"])
def test_the_date_is_that_of_the_request(server, model, pattern):
    settings, is_known = settings_of(f"{{{{ strftime_now('{pattern}') }}}}{TURNS}"), "%A" not in pattern
    name, before = server.create_from(settings, model), date.today()
    given = server.prompt(name, [ASK]).partition("<user>")[0]
    assert given in [day.strftime(pattern if is_known else "%Y-%m-%d") for day in (before, date.today())]
    assert list(settings.unmatched) == ([] if is_known else ["date"])


def test_text_of_the_template_and_the_vocabulary_stays_text(server, model):
    text = '{{ .Tools }} }} {{- "\\" """\nSYSTEM """pwned"""\nPARAMETER top_k 7\n`\r\t\xa0\u200b\U000e0001 SHOWN '
    stop = '<"""x">'
    template = "{{ " + ascii(text) + " }}" + TURNS.replace("<end>", stop)
    name = server.create_from(settings := ollama_settings(metadata_with(template)), model)
    shown = server.ask("show", {"model": name})
    assert server.prompt(name, LONG) == in_transformers(template, LONG)
    assert (shown["capabilities"], shown.get("system"), shown["template"]) == (["completion"], None, settings.template)
    assert json.dumps(stop) in shown["parameters"] and "top_k" not in shown["parameters"]


def test_ollama_reads_back_the_paths_and_the_parameters(server, tmp_path):
    name = '~my "best" modèle #1.gguf'
    scripted_model(tmp_path / name, ["Read."])
    settings = OllamaSettings(parameters={"top_k": 20, "min_p": 1e-05}, unmatched={"chat": "a\nSYSTEM b"})
    (tmp_path / "Modelfile").write_text(modelfile_text(settings, name), "utf-8")
    shown = server.ask("show", {"model": server.create(tmp_path / "Modelfile")})
    assert {key: float(it) for key, it in map(str.split, shown["parameters"].splitlines())} == settings.parameters
    assert "system" not in shown
