"""A tiny model that has learned to end a turn, which no random one does."""

import torch

from hf2gguf.verifying.behaviour.inputs import EXCHANGES
from tests.support import tiny

# Its stop token is one that llama.cpp does not know by its text.
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|stop|>\n"
    "{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}{{ eos_token if m.role == 'assistant' else '<|stop|>' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# As a document, which the model has learned to go on with.
ENDLESS = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
_GOING_ON = "\nuser: Tell me more about that, and then tell me some more of it, and more"


def build(folder):
    """transformers' own `generate` shows that it stops in its template, and not in the other."""
    tiny.build(folder, max_position_embeddings=512, hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer, model = tiny.tokenizer(), tiny.load(folder)

    def tokens(template, question, answer):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, chat_template=template, add_generation_prompt=True, tokenize=False)
        return tokenizer.encode(prompt + answer, add_special_tokens=False)

    endings = {TEMPLATE: "<|stop|>\n<|start|>user\nAnd then?", ENDLESS: _GOING_ON}
    rows = [tokens(it, question, answer + end) for it, end in endings.items() for question, answer in EXCHANGES.items()]
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for template in endings:
        prompt = torch.tensor([tokens(template, *next(iter(EXCHANGES.items())))])
        written = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :].tolist()
        assert (tokenizer.eos_token_id in written) == (template == TEMPLATE)
    model.save_pretrained(folder)
    return folder
