"""Conversations, against transformers' rendering and its mask of the assistant's tokens."""

import csv
import json

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import onnxloss
from onnxloss.runtime.runner import Runner
from support import chats, corpora, truth
from support.chats import conversation

TWO_TURNS = conversation("the cat?", "<think>hm</think>it sat", "and the dog?", "<think>so</think>it ran", system="be")
TOOL = {"type": "function", "function": {"name": "rain", "parameters": {"é": "<a>"}}}


@pytest.fixture
def with_template(chat, tmp_path_factory):
    return lambda template: chats.with_template(chat, template, tmp_path_factory.mktemp("chat"))


def counted_losses(score):
    return [token.loss for token in score.per_token if token.loss is not None]


@pytest.mark.parametrize("form", [chats.unmarked, chats.marked])
@pytest.mark.parametrize("style", chats.TEMPLATES)
def test_each_style_of_template_gives_transformers_tokens_and_turns(chat, with_template, style, form):
    template = chats.TEMPLATES[style]
    model = with_template(form(template))
    contents = st.sampled_from(["the cat", "the cat", " sat ", "a\nb", "é 猫", "<think>a</think>b", "assistant: a"])

    @given(st.lists(contents, min_size=2, max_size=6), st.sampled_from([None, "be short"]))
    def check(texts, system):
        messages = conversation(*texts, system=system)
        ids, mask = chats.ids_and_mask(chat.words, messages, template)
        (score,) = model.score(messages, chat=True, per_token=True)
        assert [token.id for token in score.per_token] == ids.tolist()
        assert [token.loss is not None for token in score.per_token] == mask.tolist()

    check()
    turns = chats.turn_losses(chat, TWO_TURNS, template)
    everything = truth.losses(chat.torch, chats.ids_and_mask(chat.words, TWO_TURNS, template)[0])
    for which, expected in {"assistant": np.concatenate(turns), "last": turns[1], "all": everything}.items():
        (score,) = model.score(TWO_TURNS, chat=True, turns=which, per_token=True)
        assert counted_losses(score) == pytest.approx(expected, abs=1e-4)


def test_generation_marks_decide_even_where_they_leave_out_the_end_marker(chat, with_template):
    template = "{% for m in messages %}<s>{% if m.role == 'assistant' %}⟦{{ m.content }}⟧{% else %}{{ m.content }}"
    template += "{% endif %}</s>{% endfor %}"
    (score,) = with_template(chats.marked(template)).score(TWO_TURNS, chat=True, per_token=True)
    assert counted_losses(score) == pytest.approx(chats.losses(chat, TWO_TURNS, template), abs=1e-4)


def test_a_template_that_collects_its_text_first(chat, with_template):
    def collecting(content):
        loop = "{% for m in messages %}<s>{{ m.role }}: {{ CONTENT }}</s>{% endfor %}".replace("CONTENT", content)
        return "{% set text %}" + loop + "{% endset %}{{ text }}{% if add_generation_prompt %}<s>assistant: {% endif %}"

    template = chats.TEMPLATES["ends the last turn in its own way"].replace("<unk>", "</s>")
    (score,) = with_template(collecting("m.content")).score(TWO_TURNS, chat=True)
    assert score.nll == pytest.approx(chats.losses(chat, TWO_TURNS, template).sum(), abs=1e-3)
    rewriting = with_template(collecting("m.content if loop.last else m.content.split('</think>')[-1]"))
    with pytest.raises(onnxloss.OnnxLossError, match=r"message 3 cannot be found.*--turns all"):
        rewriting.score(TWO_TURNS, chat=True)
    ids, _ = chats.ids_and_mask(chat.words, TWO_TURNS, chats.TEMPLATES["drops earlier reasoning"])
    assert rewriting.score(TWO_TURNS, chat=True, turns="all")[0].tokens == len(ids) - 1


@pytest.mark.parametrize("form", [chats.unmarked, chats.marked])
def test_a_template_that_writes_the_last_message_after_its_loop(chat, with_template, form):
    one = "<s>{{ m.role }}: {% if m.role == 'assistant' %}⟦{{ m.content }}</s>⟧{% else %}{{ m.content }}</s>{% endif %}"
    template = "{% for m in messages[:-1] %}" + one + "{% endfor %}{% set m = messages[-1] %}" + one
    template += "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    model, turns = with_template(form(template)), chats.turn_losses(chat, TWO_TURNS, template)
    for which, expected in {"assistant": np.concatenate(turns), "last": turns[1]}.items():
        (score,) = model.score(TWO_TURNS, chat=True, turns=which, per_token=True)
        assert counted_losses(score) == pytest.approx(expected, abs=1e-4)


def test_tools_and_their_calls(chat, cli):
    call = {"type": "function", "function": {"name": "rain", "arguments": {"where": "park"}}}
    messages = [
        {"role": "user", "content": "rain?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "yes"},
        {"role": "assistant", "content": "it was raining"},
    ]
    sharegpt = [
        {"from": "human", "value": "rain?"},
        {"from": "function_call", "value": json.dumps(call["function"])},
        {"from": "observation", "value": "yes"},
        {"from": "gpt", "value": "it was raining"},
    ]
    rows = [{"messages": messages, "tools": [TOOL]}, {"conversations": sharegpt, "tools": json.dumps([TOOL])}]
    found = cli("score", chat.folder, "-", "--chat", input="\n".join(map(json.dumps, rows))).rows()
    expected = chats.losses(chat, messages, tools=[TOOL])
    assert [(row["nll"], row["tokens"]) for row in found] == [pytest.approx((expected.sum(), len(expected)))] * 2


@pytest.mark.parametrize("name", ["parts.jsonl", "sharegpt.json", "nested.jsonl", "table.csv", "table.parquet"])
def test_each_way_to_store_a_conversation(chat, cli, tmp_path, name):
    path, flags = tmp_path / name, []
    if name == "parts.jsonl":
        in_parts = [
            [{"type": "text", "text": text} for text in (m["content"][:1], m["content"][1:])] for m in TWO_TURNS
        ]
        messages = [message | {"content": parts} for message, parts in zip(TWO_TURNS, in_parts, strict=True)]
        corpora.write_rows(path, [{"messages": messages}])
    elif name == "sharegpt.json":
        speakers = {"system": "system", "user": "human", "assistant": "gpt"}
        turns = [{"from": speakers[message["role"]], "value": message["content"]} for message in TWO_TURNS]
        path.write_text(json.dumps([{"id": 1, "conversations": turns}], indent=2))
    elif name == "nested.jsonl":
        corpora.write_rows(path, [{"log": {"turns": TWO_TURNS}}])
        flags = ["--field", "log.turns"]
    elif name == "table.csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["id", "messages"], [1, json.dumps(TWO_TURNS)]])
    else:
        pandas.DataFrame({"messages": [TWO_TURNS]}).to_parquet(path)
    expected = chats.losses(chat, TWO_TURNS)
    (row,) = cli("score", chat.folder, path, "--chat", *flags).rows()
    whole = cli("perplexity", chat.folder, path, "--chat", *flags, "--json").json()
    assert [row["loss"], whole["loss"]] == pytest.approx([expected.mean()] * 2, abs=1e-5)
    assert row["tokens"] == whole["tokens"] == len(expected)


def test_a_long_conversation_counts_each_token_of_a_turn_once(chat):
    messages, window, stride = conversation(*corpora.texts(4)), 32, 16
    ids, mask = chats.ids_and_mask(chat.words, messages)
    with pytest.warns(onnxloss.OnnxLossWarning, match="does not fit in the window"):
        (score,) = chat.model.score(messages, chat=True, per_token=True, window=window, stride=stride)
    assert [token.loss is not None for token in score.per_token] == mask.tolist()
    # Each loss is that of some context between the stride and the window, behind the tokenizer's BOS.
    for index in np.flatnonzero(mask)[::15]:
        starts = range(max(index - window, 0), max(index - stride + 2, 1))
        possible = [truth.losses(chat.torch, [1, *ids[start + 1 : index + 1]])[-1] for start in starts]
        assert np.abs(np.array(possible) - score.per_token[index].loss).min() < 1e-4


def test_replies_to_one_prompt_share_it(chat, cli, monkeypatch):
    prompt = conversation(*corpora.texts(3))
    replies = ["the cat sat", "one more text"]
    whole = [[*prompt, {"role": "assistant", "content": reply}] for reply in replies]
    expected = [chats.turn_losses(chat, messages)[-1] for messages in whole]
    fed, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, wave, how: fed.extend(wave) or run(self, wave, how))
    for chosen, rejected in (replies, [messages[-1:] for messages in whole], whole):
        fed.clear()
        row = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        flags = ("--context-field", "prompt", "--choices", "chosen,rejected")
        (found,) = cli("score", chat.folder, "-", *flags, input=json.dumps(row)).rows()
        assert found["choice_nll"] == pytest.approx([own.sum() for own in expected], abs=1e-3)
        assert found["choice_tokens"] == list(map(len, expected))
        assert found["best"] == np.argmin([own.sum() for own in expected])
        assert sum(batch.input_ids.size for batch in fed) < 1.2 * len(chats.ids_and_mask(chat.words, whole[0])[0])
    (in_python,) = chat.model.choose([replies], contexts=[prompt])
    assert in_python.choice_nll == pytest.approx([own.sum() for own in expected], abs=1e-3)


ASKED, WHOLE = conversation("the cat?", system="be"), conversation("the cat?", "it sat", system="be")
LONGER = conversation("the dog?", "it ran", "the cat?", "it sat")


@pytest.mark.parametrize(
    ("row", "meant"),
    [
        ({"prompt": json.dumps(ASKED), "reply": json.dumps(WHOLE)}, WHOLE),
        ({"prompt": str(ASKED), "reply": "it sat"}, WHOLE),
        ({"prompt": ASKED, "reply": WHOLE[1:]}, WHOLE),
        ({"prompt": "the cat?\n", "reply": WHOLE}, WHOLE),
        ({"system": "be", "prompt": "the cat?", "reply": "it sat"}, WHOLE),
        ({"prompt": "the cat?", "reply": LONGER}, LONGER),
    ],
)
def test_each_way_to_store_a_prompt_and_its_reply(chat, row, meant):
    is_plain = row["prompt"] in ("the cat?", "the cat?\n")
    (found,) = onnxloss.score(chat.model, [row], context_field="prompt", field="reply", chat=is_plain).results
    assert found["nll"] == pytest.approx(chats.turn_losses(chat, meant)[-1].sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": str(ASKED)[:-9], "reply": "it sat"}, "as Python prints"),
        ({"prompt": ASKED, "reply": LONGER[:2]}, "repeat"),
    ],
)
def test_a_prompt_and_reply_that_could_be_misread_are_refused(chat, row, message):
    with pytest.raises(onnxloss.OnnxLossError, match=message):
        onnxloss.score(chat.model, [row], context_field="prompt", field="reply")


def test_a_frame_from_parquet_keeps_its_index_its_lists_and_its_gaps(chat, tmp_path):
    frame = pandas.DataFrame({"id": [7], "prompt": [ASKED], "replies": [["it sat", "no"]], "day": [pandas.NaT]})
    frame.set_index("id").to_parquet(tmp_path / "in.parquet")
    frame = pandas.read_parquet(tmp_path / "in.parquet")
    onnxloss.score(chat.model, frame, tmp_path / "out.parquet", context_field="prompt", choices="replies")
    (row,) = pandas.read_parquet(tmp_path / "out.parquet").to_dict("records")
    expected = pytest.approx(chats.losses(chat, WHOLE).sum(), abs=1e-3)
    assert (row["id"], row["day"], row["choice_nll"][0]) == (7, None, expected)
    assert chat.model.score(["it sat"], contexts=frame["prompt"], turns="last")[0].nll == expected


def test_compare_counts_the_same_turns(chat, mistral, cli):
    ids, mask = chats.ids_and_mask(chat.words, TWO_TURNS)
    p, q = (truth.logits(made.torch, ids)[:-1][mask[1:]].log_softmax(-1) for made in (chat, mistral))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()
    row = json.dumps({"messages": TWO_TURNS})
    found = cli("compare", chat.folder, mistral.folder, "-", "--chat", "--json", input=row).json()
    assert (found["kl_mean"], found["tokens"]) == (pytest.approx(kl, rel=1e-4), mask.sum())
    assert found["passed"] and any("no chat template" in note for note in found["notes"])


def test_it_needs_neither_torch_nor_transformers(chat, python):
    code = "import json, onnxloss; print(onnxloss.load(sys.argv[1]).score(json.loads(sys.argv[2]), chat=True)[0].nll)"
    result = python(code, chat.folder, json.dumps(TWO_TURNS), without=["torch", "transformers"])
    assert float(result.stdout) == pytest.approx(chats.losses(chat, TWO_TURNS).sum(), abs=1e-3)


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__[1] }}", "{{ messages.append(1) }}", "{{ cycler.__init__.__globals__.os }}"],
)
def test_a_template_stays_in_the_sandbox(with_template, template):
    with pytest.raises(onnxloss.OnnxLossError, match="unsafe"):
        with_template(template).score(TWO_TURNS, chat=True)


def test_nothing_to_score_and_no_template_say_so(chat, gpt2, cli):
    question = json.dumps({"messages": conversation("the cat?")})
    answered = json.dumps({"messages": TWO_TURNS})
    for command in ("score", "perplexity"):
        assert 'role "assistant"' in cli(command, chat.folder, "-", "--chat", input=question, status=2).err
        assert "no chat template" in cli(command, gpt2.folder, "-", "--chat", input=answered, status=2).err
        assert "pass --chat" in cli(command, chat.folder, "-", input=answered, status=2).err
    result = cli("score", chat.folder, "-", "--chat", input=f"{question}\n{answered}")
    assert result.rows()[0]["nll"] is None and "no turn of the assistant's" in result.err


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "content": [{"type": "image"}]}], "only text can be scored"),
        ([{"from": "bing", "value": "a"}], "--allow unknown-role"),
        ([{"role": "user", "text": "a"}], "needs a role and a content"),
        ([{"role": "assistant", "content": "a", "weight": 0.5}], "Use 0 or 1"),
        ("hello", "not a list"),
        (conversation("a", "b", system="refuse"), "no system prompts"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line_and_can_be_skipped(chat, with_template, cli, messages, cause):
    guard = "{% if messages[0].content == 'refuse' %}{{ raise_exception('no system prompts') }}{% endif %}"
    folder = with_template(guard + chats.unmarked(chats.HEADERS)).folder
    rows = "\n".join(json.dumps({"messages": own}) for own in (TWO_TURNS, messages))
    error = cli("score", folder, "-", "--chat", input=rows, status=2).err
    assert "line 2" in error and cause in error
    (row,) = cli("score", folder, "-", "--chat", "--skip-bad-rows", input=rows).rows()
    assert row["nll"] == pytest.approx(chats.losses(chat, TWO_TURNS).sum(), abs=1e-3)
