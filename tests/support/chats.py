"""Chat templates in the styles that real models have, and the turns that transformers finds in them.

In each, ⟦ and ⟧ stand around what the assistant writes. transformers gets them as `{% generation %}` marks, so its
mask is the truth for the same template without marks.
"""

import shutil

import numpy as np

import onnxloss
from support import truth

_PROMPT = "{% if add_generation_prompt %}<s>assistant: {% endif %}"
TEMPLATES = {
    "headers": (
        "{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<s>{{ m.role }}: {% if m.role == 'assistant' %}⟦{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{{ '\\n' }}⟧"
        "{% else %}{{ m.content }}</s>{{ '\\n' }}{% endif %}{% endfor %}" + _PROMPT
    ),
    "drops earlier reasoning": (
        "{% for m in messages %}<s>{{ m.role }}: {% if m.role == 'assistant' %}⟦"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>⟧"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}" + _PROMPT
    ),
    "moves the system prompt to the last question": (
        "{{ bos_token }}{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in messages %}{% if m.role == 'user' %}[INST]"
        "{% if m is sameas asked[-1] and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}⟦ {{ m.content | trim }}{{ eos_token }}⟧{% endif %}"
        "{% endfor %}"
    ),
    "ends the last turn in its own way": (
        "{% for m in messages %}<s>{{ m.role }}: {% if m.role == 'assistant' %}⟦{{ m.content }}"
        "{{ '<unk>' if loop.last else '</s>' }}⟧{% else %}{{ m.content }}</s>{% endif %}{% endfor %}" + _PROMPT
    ),
}
HEADERS = TEMPLATES["headers"]


def conversation(*contents, system=None):
    """The user speaks first, and the two take turns."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def with_template(made, template, parent, **options):
    """The model, after a user has put another template into a copy of its folder."""
    folder = shutil.copytree(made.folder, parent / "model")
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return onnxloss.load(folder, **options)


def unmarked(template):
    return template.replace("⟦", "").replace("⟧", "")


def marked(template):
    return template.replace("⟦", "{% generation %}").replace("⟧", "{% endgeneration %}")


def ids_and_mask(tokenizer, messages, template=HEADERS, **variables):
    encoded = tokenizer.apply_chat_template(
        messages, chat_template=marked(template), return_dict=True, return_assistant_tokens_mask=True, **variables
    )
    return np.array(encoded["input_ids"]), np.array(encoded["assistant_masks"], bool)


def turn_losses(made, messages, template=HEADERS, **variables):
    """PyTorch's losses: an array for each of the assistant's turns."""
    ids, mask = ids_and_mask(made.words, messages, template, **variables)
    counted = np.flatnonzero(mask[1:])
    return np.split(truth.losses(made.torch, ids)[counted], np.flatnonzero(np.diff(counted) > 1) + 1)


def losses(made, messages, template=HEADERS, **variables):
    return np.concatenate(turn_losses(made, messages, template, **variables))
