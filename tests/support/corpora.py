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
