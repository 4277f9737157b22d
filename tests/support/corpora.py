"""Made-up text."""

import json
import random

_WORDS = ["the", "cat", "sat", "on", "mat", "and", "dog", "ran", "in", "park", "while", "it", "was", "raining"]


def texts(count, seed=0):
    chooser = random.Random(seed)
    return [" ".join(chooser.choices(_WORDS, k=chooser.randint(3, 40))) for _ in range(count)]


def write(path, count):
    path.write_text("".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(texts(count))))
    return path


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rolling_task(data):
    """Write t.yaml beside the JSON Lines file `data`: an lm-eval task, `t`, that scores each row's text."""
    task = {"task": "t", "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood_rolling"}
    task |= {"doc_to_text": "", "doc_to_target": "text"}
    task["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(data.with_name("cache"))}
    (path := data.with_name("t.yaml")).write_text(json.dumps(task))
    return path
