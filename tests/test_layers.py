"""Imports run one way."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = [
    {"version", "errors", "progress", "columns", "grouping", "patching", "strict_json", "row_answer"},
    {"notices", "kernels"},
    {"options"},
    {"store"},
    {"graph"},
    {"runtime"},
    {"scoring"},
    {"exporters", "checks", "corpus", "training", "serving"},
    {"jobs"},
    {"cli", "testing", "ray", "lm_eval", "__init__"},
    {"__main__"},
]


def sources():
    for path in [*(ROOT / "onnxloss").rglob("*.py"), *(ROOT / "exporters").rglob("*.py")]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        yield path, parts[0] if parts[0] == "exporters" else parts[1]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_each_layer_imports_only_those_below():
    level = {name: index for index, names in enumerate(ORDER) for name in names}
    upward = {
        (str(path.relative_to(ROOT)), name[1])
        for path, layer in sources()
        for name in imports(path)
        if name[0] == "onnxloss" and name[1] != layer and level[name[1]] >= level[layer]
    }
    assert upward == set()


def test_only_exporters_import_torch_or_transformers():
    users = {layer for path, layer in sources() for name in imports(path) if name[0] in ("torch", "transformers")}
    assert users == {"exporters"}


def test_no_test_tool_is_part_of_the_product():
    assert {name[0] for path, _ in sources() for name in imports(path)} & {"unittest", "pytest", "mock"} == set()


def test_scoring_needs_neither(gpt2, python):
    code = "import onnxloss; print(onnxloss.load(sys.argv[1]).perplexity('the cat sat').tokens)"
    result = python(code, gpt2.folder, without=["torch", "transformers", "onnxscript"])
    assert int(result.stdout) == len(gpt2.words("the cat sat").input_ids) - 1, result.stderr
