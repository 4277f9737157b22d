"""Real chat templates, generated conversations, and what transformers makes of the two.

The templates are read from the files of the installed trl. One that is called NAME_training
has `{% generation %}` marks.
"""

import datetime
import json
import re
from importlib import metadata
from unittest import mock

from transformers.utils.chat_template_utils import render_jinja_template

_FOLDER = metadata.distribution("trl").locate_file("trl/chat_templates")
TEMPLATES = {file.stem: file.read_text(encoding="utf-8") for file in sorted(_FOLDER.glob("*.jinja"))}
DATE = datetime.datetime(2024, 7, 26)
_TEXTS = ["the cat", "the cat", " sat ", "a\nb", "é 猫", "it ran.", "assistant: a", "a \"b\" 'c'"]
_ARGUMENTS = {"rain": {"where": "park"}, "add": {"a": 1, "b": [2, 3]}, "find": {"query": {"text": "é", "exact": True}}}


def tool(name):
    kinds = {str: "string", int: "integer", list: "array", dict: "object"}
    properties = {key: {"type": kinds[type(value)], "description": key} for key, value in _ARGUMENTS[name].items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": f"to {name}", "parameters": parameters}}


def call(name, number=0):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS[name]}}


def result(of_call, content):
    return {"role": "tool", "tool_call_id": of_call["id"], "name": of_call["function"]["name"], "content": content}


def random_row(rng, results=_TEXTS):
    """`rng` is a random.Random. Half of the rows are orderly, and the others have their roles in any order."""
    has_tools, has_reasoning, has_weights, is_orderly = (rng.random() < chance for chance in (0.5, 0.3, 0.3, 0.5))

    def said(role):
        return {"role": role, "content": "" if rng.random() < 0.08 else rng.choice(_TEXTS)}

    def reply(message):
        reasoning = {"reasoning_content": "let me see"} if has_reasoning and rng.random() < 0.7 else {}
        return message | reasoning | ({"weight": rng.choice([0, 1])} if has_weights else {})

    messages = [said("system")] if rng.random() < 0.3 else []
    for step in range(rng.randint(2, 6)):
        role = (
            ("user", "assistant")[step % 2]
            if is_orderly
            else rng.choices(["user", "assistant", "system"], [4, 5, 1])[0]
        )
        while role == "assistant" and has_tools and rng.random() < 0.4:
            calls = [call(rng.choice(list(_ARGUMENTS)), len(messages) * 2 + n) for n in range(rng.choice([1, 1, 2]))]
            content = rng.choice([{"content": ""}, {"content": None}, {}, {"content": "one moment"}])
            messages.append(reply({"role": role, **content, "tool_calls": calls}))
            messages += [result(one, rng.choice(results)) for one in calls if is_orderly or rng.random() < 0.8]
        messages.append(reply(said(role)) if role == "assistant" else said(role))
    row = {"messages": messages}
    if has_tools:
        row["tools"] = [tool(name) for name in rng.sample(list(_ARGUMENTS), rng.randint(1, 2))]
    if rng.random() < 0.3:
        row["chat_template_kwargs"] = {"enable_thinking": rng.random() < 0.5}
    return row


def with_text_arguments(row):
    """As OpenAI's files have them."""
    row = json.loads(json.dumps(row))
    for message in row["messages"]:
        for one in message.get("tool_calls", []):
            one["function"]["arguments"] = json.dumps(one["function"]["arguments"], ensure_ascii=False)
    return row


def without_marks(template):
    """The same text, with no sign of where the turns are."""
    opened = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", template)
    return re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", opened)


@mock.patch("transformers.utils.chat_template_utils.datetime", mock.Mock(now=lambda: DATE))
def rendered(words, template, row):
    """transformers' text, and the spans of its generation marks. None if it cannot render the row."""
    messages = [{key: value for key, value in message.items() if value is not None} for message in row["messages"]]
    variables = {**words.special_tokens_map, **row.get("chat_template_kwargs", {})}
    has_marks = without_marks(template) != template
    try:
        (text,), spans = render_jinja_template(
            [messages], row.get("tools"), chat_template=template, return_assistant_tokens_mask=has_marks, **variables
        )
    except Exception:  # a template can raise anything
        return None
    return text, spans[0] if has_marks else None
