"""Conversations as people store them, through real templates, against transformers and PyTorch."""

import datetime
import json
import random

import datasets
import jinja2
import numpy as np
import pandas
import pyarrow.parquet
import pytest

import onnxloss
from support import chats, corpora, real_chats, truth
from support.chats import conversation
from support.real_chats import TEMPLATES, call, result, tool, with_text_arguments

pytestmark = pytest.mark.filterwarnings("ignore::onnxloss.OnnxLossWarning")
QUESTION, ANSWER = conversation("rain?", "it was raining")
BOTH = [call("rain"), call("add", 1)]
BOTH_RESULTS = [result(one, "yes") for one in BOTH]


def calling(*calls, **more):
    return {"role": "assistant", "content": "", "tool_calls": list(calls), **more}


def using(name, content="yes", **more):
    """A row in which the assistant calls one tool."""
    return {"messages": [QUESTION, calling(call(name), **more), result(call(name), content), ANSWER]}


@pytest.fixture
def load(chat, tmp_path_factory):
    def with_template(template, **options):
        return chats.with_template(chat, TEMPLATES.get(template, template), tmp_path_factory.mktemp("chat"), **options)

    return with_template


def expected_tokens(chat, name, row, turns=slice(None)):
    """The ids of transformers' rendering, and which of them its marks cover."""
    text, spans = real_chats.rendered(chat.words, TEMPLATES[name], row)
    encoded = chat.words(text, add_special_tokens=False, return_offsets_mapping=True)
    mask = [any(end > start and begin < stop for start, stop in spans[turns]) for begin, end in encoded.offset_mapping]
    return encoded.input_ids, [False, *mask[1:]]


def found_tokens(model, row, **options):
    (score,) = model.score([row], chat=True, per_token=True, **options)
    return [token.id for token in score.per_token], [token.loss is not None for token in score.per_token]


def tokens_in(model, source):
    rows = [row["per_token"] for row in onnxloss.score(model, source, chat=True, per_token=True).results]
    return [([token["id"] for token in row], [token["loss"] is not None for token in row]) for row in rows]


def expected_nll(chat, name, row):
    ids, mask = expected_tokens(chat, name, row)
    return truth.losses(chat.torch, ids)[np.array(mask[1:])].sum()


def nlls(model, source, **options):
    return [row["nll"] for row in onnxloss.score(model, source, chat=True, **options).results]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
def test_a_message_of_weight_0_is_only_context(chat, load, name):
    messages = conversation("the cat?", "it sat", "and?", "it ran", "so?", "no")
    row = {"messages": [message | {"weight": int(n == 3)} for n, message in enumerate(messages)]}
    model, expected = load(name), expected_tokens(chat, "qwen2_5_training", row, turns=slice(1, 2))
    assert found_tokens(model, row) == found_tokens(model, row, turns="last") == expected
    unwanted = expected_tokens(chat, "qwen2_5_training", row, turns=slice(0, 3, 2))[1]
    assert not np.any(np.logical_and(found_tokens(model, row, turns="all")[1], unwanted))
    sharegpt = [{"from": one["role"], "value": one["content"], "weight": one["weight"]} for one in row["messages"]]
    assert found_tokens(model, {"conversations": sharegpt}) == expected


def test_the_nulls_that_pad_a_struct_are_not_rendered(chat, load, tmp_path):
    rows = [using("rain"), using("add")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    expected = [expected_nll(chat, "qwen2_5_training", row) for row in rows]
    assert nlls(load("qwen2_5"), tmp_path / "in.parquet") == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_null_that_was_meant_stays_also_in_arrows_json_type(chat, load, tmp_path, name):
    optional = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"default": None}}}}}
    with_null = {"type": "function", "function": {"name": "f", "arguments": {"a": None}}}
    row = {"messages": [QUESTION, calling(with_null)], "tools": [optional]}
    features = datasets.Features({key: datasets.List(datasets.Json()) for key in row})
    datasets.Dataset.from_list([row], features=features).to_parquet(tmp_path / "in.parquet")
    corpora.write_rows(tmp_path / "in.jsonl", [row])
    assert tokens_in(load("qwen2_5"), tmp_path / name) == [expected_tokens(chat, "qwen2_5_training", row)]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "deepseekv3_v5"])
def test_arguments_take_the_form_that_the_template_wants(chat, load, name):
    """trl's own version of each takes an object. DeepSeek's original takes only a text."""
    model, row = load(name), using("add")
    expected = expected_tokens(chat, f"{name}_training", row)
    assert found_tokens(model, with_text_arguments(row)) == found_tokens(model, row) == expected


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("gptoss", using("rain", thinking="let me see")["messages"]),
        ("gptoss", [QUESTION, ANSWER, ANSWER]),
        ("gptoss", using("rain", [{"mm": 3}, {"mm": 4}])["messages"]),
        ("qwen2_5", using("rain", ["wet", "cold"])["messages"]),
        ("gemma4_v5", [QUESTION, calling(*BOTH, thinking="hm"), *BOTH_RESULTS, ANSWER, QUESTION, ANSWER]),
    ],
    ids=["reasoning and a call", "two in a row", "list of objects", "list of texts", "parallel calls"],
)
def test_turns_are_found_where_trl_marks_them(chat, load, name, messages):
    row = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    assert found_tokens(load(name), row) == expected_tokens(chat, f"{name}_training", row)


@pytest.mark.parametrize("name", ["smolvlm", "llava_next"])
def test_a_template_that_takes_only_parts_gets_them(chat, load, name):
    in_parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in (QUESTION, ANSWER)]
    ids, _ = expected_tokens(chat, f"{name}_training", {"messages": in_parts})
    assert found_tokens(load(name), {"messages": [QUESTION, ANSWER]})[0] == ids


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_the_work_is_linear_in_the_number_of_exchanges(load, monkeypatch, name):
    model, counts, new_context = load(name), [], jinja2.Template.new_context

    def counting(self, variables, *rest, **keywords):
        counts[-1] += len(variables["messages"])
        return new_context(self, variables, *rest, **keywords)

    monkeypatch.setattr(jinja2.Template, "new_context", counting)
    for exchanges in (1, 10, 40):
        counts.append(0)
        model.score(conversation(*["a"] * 2 * exchanges), chat=True)
    assert 0 < counts[2] <= 4 * counts[1]


def test_the_date_is_fixed_unless_the_row_has_one(chat, load):
    model, row = load("llama3_2"), {"messages": [QUESTION, ANSWER]}
    for variables, printed in [({}, "26 Jul 2024"), ({"today": "2025-03-01"}, "01 Mar 2025")]:
        expected = expected_tokens(chat, "llama3_2_training", row | {"chat_template_kwargs": {"date_string": printed}})
        assert found_tokens(model, row | {"chat_template_kwargs": variables}) == expected
    assert found_tokens(model, row | {"chat_template_kwargs": {"today": datetime.date(2025, 3, 1)}}) == expected
    with pytest.raises(onnxloss.OnnxLossError, match="today must be a date"):
        found_tokens(model, row | {"chat_template_kwargs": {"today": "Monday"}})


@pytest.mark.parametrize(
    "roles", [("System", "User", "Assistant", "Tool"), ("developer", "human", "model", "function")], ids="-".join
)
def test_the_usual_spellings_of_roles_are_read(chat, load, roles):
    row = {"messages": [{"role": "system", "content": "be"}, *using("rain")["messages"]]}
    spelling = dict(zip(("system", "user", "assistant", "tool"), roles, strict=True))
    respelt = {"messages": [message | {"role": spelling[message["role"]]} for message in row["messages"]]}
    assert found_tokens(load("qwen2_5"), respelt) == expected_tokens(chat, "qwen2_5_training", row)


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("llama3", {"messages": [QUESTION, ANSWER], "tools": [tool("rain")]}, "leaves out the tools"),
        ("llama3", using("rain"), "leaves out a tool call"),
        ("llama3", {"messages": [QUESTION, ANSWER | {"reasoning_content": "hm"}]}, "leaves out the reasoning"),
        ("gptoss", {"messages": [QUESTION, calling(call("rain"), call("add"))]}, "leaves out a tool call"),
        ("phi3", {"messages": [QUESTION, result(call("rain"), "yes"), ANSWER]}, "with the role 'tool'"),
        ("llama3", {"messages": [QUESTION, {"role": "narrator", "content": "a"}, ANSWER]}, "'narrator' is unknown"),
    ],
)
def test_a_part_that_would_go_unscored_makes_a_bad_row(chat, load, name, row, cause):
    model, word = load(name), "unknown-role" if "unknown" in cause else "dropped-parts"
    with pytest.raises(onnxloss.OnnxLossError, match=f"{cause}.*--allow {word}"):
        nlls(model, [row])
    assert len(nlls(model, [row, {"messages": [QUESTION, ANSWER]}], skip_bad_rows=True)) == 1
    allowed = onnxloss.score(model, [row], chat=True, allow=[word])
    assert allowed.results[0]["tokens"] == sum(expected_tokens(chat, f"{name}_training", row)[1])
    assert word in [notice.kind for notice in allowed.notices]


def test_only_the_reasoning_of_earlier_turns_may_be_dropped(chat, load):
    messages = conversation("the cat?", "<think>hm</think>it sat", "and?", "it ran")
    with pytest.raises(onnxloss.OnnxLossError, match="leaves out the reasoning"):
        load("deepseek_r1_distill").score(messages, chat=True)
    ids, _ = found_tokens(load("qwen3"), {"messages": messages})
    assert chat.words.decode(ids) == real_chats.rendered(chat.words, TEMPLATES["qwen3"], {"messages": messages})[0]


def test_a_system_prompt_that_only_an_open_question_gets_is_a_notice(load):
    template = "{% for m in messages if m.role != 'system' %}{% if loop.last and m.role == 'user' %}"
    template += "{{ messages[0].content }}{% endif %}<s>{{ m.content }}</s>{% endfor %}"
    found = onnxloss.score(load(template), [{"messages": conversation("a", "b", system="be")}], chat=True)
    assert "dropped-parts" in [notice.kind for notice in found.notices]


# Some of each family. Where trl's marks are more than "after the generation prompt", only the marked one is here.
UNMARKED = ["deepseekv3_v2", "gemma3", "gptoss", "llama3_1", "mistral_medium_3_5", "phi3", "qwen2_5", "qwen3_coder"]
MARKED = ["gemma4_v10", "glm4_7", "nemotron_3_nano", "qwen3", "qwen3_6"]


@pytest.mark.parametrize(
    ("name", "has_marks"), [(name, False) for name in UNMARKED] + [(name, True) for name in MARKED]
)
def test_whatever_transformers_renders_is_scored_with_the_turns_of_its_marks(chat, load, name, has_marks):
    rng, name = random.Random(name), f"{name}_training"
    template = TEMPLATES[name] if has_marks else real_chats.without_marks(TEMPLATES[name])
    model = load(template, allow=["dropped-parts"])
    rows = (real_chats.random_row(rng) for _ in range(14))
    rendered = [row for row in rows if real_chats.rendered(chat.words, TEMPLATES[name], row)]
    assert len(rendered) >= 4
    for row in rendered:
        ids, mask = expected_tokens(chat, name, row)
        weights = [message.get("weight", 1) for message in row["messages"] if message["role"] == "assistant"]
        if 0 in weights:
            spans = real_chats.rendered(chat.words, TEMPLATES[name], row)[1]
            if len(spans) != len(weights):  # the marks do not say whose each is
                continue
            masks = [expected_tokens(chat, name, row, slice(n, n + 1))[1] for n, weight in enumerate(weights) if weight]
            mask = np.any([[False] * len(ids), *masks], axis=0).tolist()
        assert found_tokens(model, row) == (ids, mask), json.dumps(row)


def _through_parquet(dataset, path):
    dataset.to_parquet(path.with_suffix(".first"))
    return pandas.read_parquet(path.with_suffix(".first"))


WRITERS = {
    "datasets.jsonl": lambda dataset, path: dataset.to_json(path),
    "datasets.json": lambda dataset, path: dataset.to_json(path, lines=False),
    "datasets.parquet": lambda dataset, path: dataset.to_parquet(path),
    "datasets.csv": lambda dataset, path: dataset.to_csv(path),
    "datasets": lambda dataset, path: dataset.save_to_disk(path),
    "reread.jsonl": lambda dataset, path: _through_parquet(dataset, path).to_json(path, orient="records", lines=True),
    "reread.parquet": lambda dataset, path: _through_parquet(dataset, path).to_parquet(path),
}
FRAME_WRITERS = {
    "pandas.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "pandas.json": lambda frame, path: frame.to_json(path, orient="records"),
    "pandas.parquet": lambda frame, path: frame.to_parquet(path),
    "pandas.csv": lambda frame, path: frame.to_csv(path),
}


@pytest.mark.parametrize("seed", range(2))
def test_each_file_that_datasets_and_pandas_write_scores_alike(chat, load, tmp_path, seed):
    rng, model = random.Random(seed), load("qwen3_training")
    rows = [{"tools": None, "chat_template_kwargs": None} | real_chats.random_row(rng) for _ in range(3)]
    rows.append(rows[0] | using("rain") | {"tools": [tool("rain"), tool("add")]})
    given = [with_text_arguments(row) for row in rows] if seed % 2 else rows
    lines = corpora.write_rows(tmp_path / "plain.jsonl", given)
    tables = {
        "structs": datasets.Dataset.from_list(given),
        "loaded": datasets.Dataset.from_json(str(lines), cache_dir=str(tmp_path / "cache")),
    }
    sources = dict(tables)
    for name, write in FRAME_WRITERS.items():
        sources[name] = tmp_path / name
        write(pandas.DataFrame(given), sources[name])
    for kind, table in tables.items():
        for name, write in WRITERS.items():
            sources[kind, name] = tmp_path / f"{kind}-{name}"
            write(table, sources[kind, name])

    if given is rows:  # pandas turns whole numbers into floats where a struct has nulls
        del sources["structs", "reread.jsonl"], sources["structs", "reread.parquet"]

    expected = tokens_in(model, lines)
    present = [{key: value for key, value in row.items() if value} for row in rows]
    assert [ids for ids, _ in expected] == [expected_tokens(chat, "qwen3_training", row)[0] for row in present]
    assert [name for name, source in sources.items() if tokens_in(model, source) != expected] == []


def test_json_in_a_tools_result_or_schema_stays_as_it_is(chat, load):
    row = using("rain", [{"type": "file", "name": "a.txt"}, {"type": "dir", "name": "b"}]) | {"tools": [tool("rain")]}
    row["tools"][0]["function"]["parameters"]["title"] = "{ }"
    assert found_tokens(load("qwen2_5_training"), row) == expected_tokens(chat, "qwen2_5_training", row)


def test_replies_keep_the_same_part_of_a_long_prompt(chat):
    prompt, replies = conversation("0123456789" * 9), ["1", "1234567890"]
    (found,) = chat.model.choose([replies], contexts=[prompt], window=64)
    rows = [chats.ids_and_mask(chat.words, [*prompt, {"role": "assistant", "content": reply}]) for reply in replies]
    start = len(rows[1][0]) - 64 + 1  # the window's first id is BOS
    expected = [truth.losses(chat.torch, [1, *ids[start:]])[mask[start:]].sum() for ids, mask in rows]
    assert found.choice_nll == pytest.approx(expected, abs=1e-3)
