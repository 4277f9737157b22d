"""Our backend against the harness's own `hf`, on task files that point at local data."""

import json
from importlib import metadata

import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

import onnxloss.lm_eval
from onnxloss.jobs.harness import backend
from onnxloss.scoring.text.detokenize import detokenize_wikitext
from support import corpora, tiny

TEXTS = corpora.texts(12)
DOCUMENTS = [
    {"q": text, "choices": [" cat", "dog ran", " the park "], "gold": n % 3, "long": text * (n + 1)}
    for n, text in enumerate(TEXTS)
]
DOCUMENTS += [
    {"q": query, "choices": [" a", "<s>b", " c"], "gold": 0, "long": "a b"}
    for query in ("", "ends in space ", "x" * 400)
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{q}}",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "target_delimiter": "",
    },
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"},
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "a{{q}}",
        "doc_to_target": "q",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 5, "do_sample": False},
    },
}
BEGUN_ANSWER = {"output_type": "loglikelihood", "doc_to_text": "q", "doc_to_target": " cat", "gen_prefix": "it was the"}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    source = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in (TASKS | {"begun": BEGUN_ANSWER}).items():
        shared = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(shared | task))
    return folder


def evaluate(tasks, name, pretrained, names=TASKS, **options):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    arguments = {"pretrained": str(pretrained)}
    return lm_eval.simple_evaluate(
        name, arguments, list(names), task_manager=manager, device="cpu", bootstrap_iters=0, **options
    )


def responses(results, task):
    return [response for sample in results["samples"][task] for response in sample["filtered_resps"]]


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_each_request_equals_the_hf_backends(name, tasks, request):
    made = request.getfixturevalue(name)
    theirs, ours = evaluate(tasks, "hf", made.source), evaluate(tasks, "onnxloss", made.folder)
    for found, expected in zip(responses(ours, "choose"), responses(theirs, "choose"), strict=True):
        assert found == (pytest.approx(expected[0], abs=1e-3), expected[1])
    assert responses(ours, "roll") == pytest.approx(responses(theirs, "roll"), abs=1e-3, rel=1e-6)
    assert responses(ours, "write") == responses(theirs, "write")
    assert "cut-context" in [notice["kind"] for notice in ours["config"]["notices"]]
    assert ours["results"]["choose"]["acc,none"] == theirs["results"]["choose"]["acc,none"]

    direct = made.model.perplexity([document["long"] for document in DOCUMENTS], protocol="lm-eval")
    assert direct.window == tiny.CONTEXT
    assert direct.word_perplexity == pytest.approx(theirs["results"]["roll"]["word_perplexity,none"], 1e-4)
    assert direct.bits_per_byte == pytest.approx(theirs["results"]["roll"]["bits_per_byte,none"], 1e-5)


def test_the_command(gpt2, tasks, cli, capfd, monkeypatch):
    monkeypatch.chdir(tasks)
    result = cli("eval", gpt2.folder, "--tasks", "roll,choose", "--include_path", tasks, "--json")
    assert capfd.readouterr().err == ""  # nothing from the harness's own subprocesses
    expected = evaluate(tasks, "hf", gpt2.source)["results"]["roll"]["bits_per_byte,none"]
    assert result.json()["results"]["roll"]["bits_per_byte,none"] == pytest.approx(expected, 1e-5)
    notices = result.json()["notices"]
    assert "cut-context" in [notice["kind"] for notice in notices]
    assert result.err.splitlines() == [f"Warning: {notice['message']}" for notice in notices]


@pytest.mark.parametrize(
    "options",
    [
        {"num_fewshot": 0},
        {"num_fewshot": 2, "system_instruction": "be short"},
        {"num_fewshot": 2, "fewshot_as_multiturn": False},
    ],
    ids=str,
)
def test_each_request_in_a_chat_template_equals_the_hf_backends(chat, tasks, options):
    options = {"names": ["choose", "write", "begun"], "apply_chat_template": True, "limit": 5, **options}
    theirs, ours = evaluate(tasks, "hf", chat.source, **options), evaluate(tasks, "onnxloss", chat.folder, **options)
    for task in ("choose", "begun"):
        for found, expected in zip(responses(ours, task), responses(theirs, task), strict=True):
            assert found == (pytest.approx(expected[0], abs=1e-3), expected[1])
    assert responses(ours, "write") == responses(theirs, "write")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--system_instruction", "be short"], {"system_instruction": "be short"}),
        (["--fewshot_as_multiturn", "False"], {"fewshot_as_multiturn": False}),
        (["--fewshot_as_multiturn", "--seed", "7"], {"fewshot_random_seed": 7}),
    ],
    ids=str,
)
def test_the_command_takes_the_harnesss_spellings_and_a_tasks_path(chat, tasks, cli, monkeypatch, flags, options):
    theirs = evaluate(tasks, "hf", chat.source, ["begun"], apply_chat_template=True, num_fewshot=2, limit=3, **options)
    searches, start = [], TaskManager.__init__
    monkeypatch.setattr(TaskManager, "__init__", lambda self, **own: searches.append(own) or start(self, **own))
    shared = ("--tasks", tasks / "begun.yaml", "--apply_chat_template", "--num_fewshot", 2, "--limit", 3)
    found = cli("eval", chat.folder, *shared, *flags, "--json").json()["results"]["begun"]
    assert found["perplexity,none"] == pytest.approx(theirs["results"]["begun"]["perplexity,none"], rel=1e-3)
    assert [own.get("include_defaults") for own in searches] == [False]


def test_the_entry_point():
    assert metadata.entry_points(group="lm_eval.models")["onnxloss"].load() is onnxloss.lm_eval.OnnxLossLM


def test_wikitext_spacing_is_undone_as_the_harness_does():
    text = (
        " = = A = = \n \n It 's ( a ) \" b \" [ c ] { d } ' e ' , 1 @,@ 000 @.@ 5 ° N ; x @-@ y : cats ' z ? N . ! \n "
    )
    assert detokenize_wikitext(text) == wikitext_detokenizer({"page": text}) != text


def files_of(folder):
    (results,), (samples,) = folder.glob("*/results_*.json"), folder.glob("*/samples_write_*.jsonl")
    return json.loads(results.read_text()), [json.loads(line) for line in samples.read_text().splitlines()]


def test_the_results_and_the_samples_are_written(mistral, tasks, cli, tmp_path):
    settings = {"max_gen_toks": 9, "until": ["a,", "x"], "repetition_penalty": 1.2}
    theirs = evaluate(tasks, "hf", mistral.source, ["write"], gen_kwargs=settings)
    typed = ("--gen_kwargs", 'max_new_tokens=9,until=["a,","x"]', "repetition_penalty=1.2")
    cli("eval", mistral.folder, "-t", tasks / "write.yaml", *typed, "--output_path", tmp_path, "--log_samples")
    results, samples = files_of(tmp_path)
    assert [sample["filtered_resps"][0] for sample in samples] == responses(theirs, "write")
    assert results["results"]["write"]["exact_match,none"] == theirs["results"]["write"]["exact_match,none"]
    assert "cut-context" in [notice["kind"] for notice in results["config"]["notices"]]


def test_an_interrupted_run_keeps_its_generations(gpt2, mistral, tasks, cli, tmp_path, monkeypatch):
    generate, asked = backend.generate, []

    def interrupted(engine, texts):
        asked.append(len(texts))
        for count, index in enumerate(generate(engine, texts)):
            if count == 6 and len(asked) == 1:
                raise onnxloss.OnnxLossError("Interrupted")
            yield index

    monkeypatch.setattr(backend, "generate", interrupted)
    flags = ("-t", tasks / "write.yaml", "--use-cache", tmp_path / "answers", "-o", tmp_path, "--log-samples")
    cli("eval", gpt2.folder, *flags, status=2)
    cli("eval", gpt2.folder, *flags)
    assert asked == [len(DOCUMENTS), len(DOCUMENTS) - 6]
    expected = responses(evaluate(tasks, "hf", gpt2.source, ["write"]), "write")
    assert [sample["filtered_resps"][0] for sample in files_of(tmp_path)[1]] == expected
    assert "loses its beginning" in cli("eval", gpt2.folder, *flags[:4]).err
    for other in ([mistral.folder], [gpt2.folder, "--allow", "generation-settings"]):
        assert "holds the answers of another model" in cli("eval", *other, *flags, status=2).err
