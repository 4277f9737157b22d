import functools
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from filelock import FileLock
from hypothesis import settings
from typer.testing import CliRunner

import onnxloss
from onnxloss.cli.main import app
from support import chats, tiny
from support.local_hub import LocalHub

pytest_plugins = ["support.skips"]
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1000)
settings.load_profile("quick")  # --hypothesis-profile chooses another
CHANGES = {"phi3": tiny.LONGROPE}


@pytest.fixture(scope="session", autouse=True)
def shared(tmp_path_factory):
    """One folder for all workers, which also holds the cache."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["ONNXLOSS_CACHE"] = str(base / "cache")
    return base


@pytest.fixture(scope="session")
def exported(shared):
    """A tiny model, saved as `source` and exported to `folder`. Each is made once, so do not change them."""

    @functools.cache
    def make(model_type="gpt2", add_bos=False, chat=False, task="causal", head=None, **options):
        settings = [model_type, task, head, add_bos, chat, *(f"{k}{v}" for k, v in sorted(options.items()))]
        name = "-".join(map(str, settings))
        changes = {"max_position_embeddings": 512} if chat else CHANGES.get(model_type, {})
        model = tiny.of_task(task, model_type, **changes, **tiny.HEADS.get(head, {}))
        words = tiny.tokenizer(add_bos) if task == "causal" else tiny.tokenizer_for(task)
        words.chat_template = chats.unmarked(chats.HEADERS) if chat else None
        source, folder = shared / f"{name}-source", shared / name
        with FileLock(shared / f"{name}.lock"):
            if not folder.exists():
                model.save_pretrained(source)
                words.save_pretrained(source)
                onnxloss.export(source, folder, **options)
        return SimpleNamespace(torch=model, words=words, source=source, folder=folder, model=onnxloss.load(folder))

    return make


@pytest.fixture(scope="session")
def gpt2(exported):
    """A tiny GPT-2, whose tokenizer adds nothing."""
    return exported("gpt2")


@pytest.fixture(scope="session")
def mistral(exported):
    """A tiny Mistral: rotary, grouped heads, a sliding window, and a tokenizer that adds BOS."""
    return exported("mistral", add_bos=True)


@pytest.fixture(scope="session")
def longrope(exported):
    """A tiny Phi-3, whose rotary scaling switches for rows longer than 16."""
    return exported("phi3")


@pytest.fixture(scope="session")
def chat(exported):
    """A tiny Llama with a chat template, a context of 512, and a tokenizer that adds BOS to plain text."""
    return exported("llama", add_bos=True, chat=True)


@pytest.fixture(scope="session")
def bert(exported):
    """A tiny BERT, whose model.onnx takes token types."""
    return exported("bert", task="masked", token_type_ids=True)


@pytest.fixture(scope="session")
def t5(exported):
    return exported("t5", task="seq2seq")


@pytest.fixture(scope="session")
def classifier(exported):
    """A tiny BERT that gives a text one of three classes."""
    return exported("bert", task="classification")


@pytest.fixture(scope="session")
def tagger(exported):
    """A tiny DistilBERT that gives each token one of three classes."""
    return exported("distilbert", task="token-classification")


@pytest.fixture(scope="session")
def reward(exported):
    """A tiny Llama with a chat template, that gives a text one number."""
    return exported("llama", task="classification", head="reward", chat=True)


@pytest.fixture
def copy(gpt2, tmp_path):
    """The tiny GPT-2's folder, free to damage."""
    return shutil.copytree(gpt2.folder, tmp_path / "copy")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub in place of the real one, with an empty cache."""
    hub = LocalHub(tmp_path / "hub")
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(
        "transformers.utils.hub._hf_api", None, raising=False
    )  # it keeps the endpoint that it first saw
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    yield hub
    hub.close()


@pytest.fixture
def cli():
    def run(*arguments, status=0, input=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        rows = functools.partial(map, json.loads)
        return SimpleNamespace(
            out=result.stdout,
            err=result.stderr,
            json=lambda: json.loads(result.stdout),
            rows=lambda: list(rows(result.stdout.splitlines())),
        )

    return run


@pytest.fixture
def python():
    """Run code in a new process in which some modules are not installed."""

    def run(code, *arguments, without=()):
        hide = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
        return subprocess.run([sys.executable, "-c", hide + code, *map(str, arguments)], capture_output=True, text=True)

    return run
