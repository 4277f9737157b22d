"""Ways to break an exported folder."""

import itertools
import json

import onnx
from onnx import numpy_helper


def edit_graph(folder, change):
    """Load model.onnx, change it, and save it as a user would, which moves the weights in their file."""
    model = onnx.load(folder / "model.onnx")
    change(model.graph)
    (folder / "model.onnx.data").unlink()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")


def scale_weight(folder, name, factor):
    def change(graph):
        (weight,) = [tensor for tensor in graph.initializer if tensor.name == name]
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * factor, name))

    edit_graph(folder, change)


def reroute_input(folder, name, nodes):
    """Readers of the input `name` read `changed`, which `nodes` make."""

    def change(graph):
        for node in graph.node:
            node.input[:] = ["changed" if value == name else value for value in node.input]
        for node in reversed(nodes):
            graph.node.insert(0, node)

    edit_graph(folder, change)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def interrupt_after(monkeypatch, owner, name, calls):
    """As if the user pressed Ctrl-C once that method has been called so often."""
    method, count = getattr(owner, name), itertools.count(1)

    def interrupted(*arguments):
        if next(count) > calls:
            raise KeyboardInterrupt
        return method(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
