"""What users would do without onnxloss. Each returns summed losses, so that the answers can be compared."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

WORK = Path("build/bench")
HEADS_OF_128 = "heads-of-128"


def stock_file(name):
    """`torch.onnx.export` of the model's own loss. Exported once, in a process of its own."""
    path = WORK / Path(name).name / "stock.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "benchmarks.peers", name, path], check=True, capture_output=True)
    return path


def export_stock(name, path):
    import torch
    import transformers

    class OwnLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

        def forward(self, input_ids, attention_mask, labels):
            return self.model(input_ids, attention_mask=attention_mask, labels=labels, use_cache=False).loss

    inputs = tuple(torch.ones(2, 9, dtype=torch.int64) for _ in range(3))
    shapes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}] * 3
    torch.onnx.export(OwnLoss().eval(), inputs, path, dynamic_shapes=shapes)


def stock(name):
    import onnxruntime

    session = onnxruntime.InferenceSession(stock_file(name))
    return lambda batch: float(session.run(None, batch)[0])


def pytorch(name):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def loss(batch):
        with torch.inference_mode():
            return model(**{key: torch.from_numpy(x) for key, x in batch.items()}, use_cache=False).loss.item()

    return loss


def padded(requests, batch_size):
    """(ids, first scored index) pairs as batches, sorted by length. Each comes with its number of targets."""
    requests = sorted(requests, key=lambda request: -len(request[0]))
    for start in range(0, len(requests), batch_size):
        group = requests[start : start + batch_size]
        ids, mask = (np.zeros((len(group), len(group[0][0])), np.int64) for _ in range(2))
        labels = np.full_like(ids, -100)
        for row, (tokens, first) in enumerate(group):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
            labels[row, first : len(tokens)] = tokens[first:]
        yield {"input_ids": ids, "attention_mask": mask, "labels": labels}, (labels != -100).sum()


def summed(mean_loss, requests, batch_size):
    """Run (ids, first scored index) pairs through a function from a batch to its mean loss."""
    return sum(mean_loss(batch) * count for batch, count in padded(requests, batch_size))


def summed_whole(mean_loss, texts, batch_size):
    """The same for arrays of ids that are scored from their second id on."""
    return summed(mean_loss, [(ids, 1) for ids in texts], batch_size)


def harness(backend, name):
    """lm-eval's own backend, as a function of (pairs, batch size)."""
    import lm_eval.models  # noqa: F401
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    if backend == "hf":
        model = get_model("hf")(pretrained=name, device="cpu", dtype="float32")
    else:
        model = get_model(backend)(pretrained=str(optimum_folder(name)))

    def run(pairs, batch_size):
        model.batch_size_per_gpu = batch_size  # the onnxruntime backend runs one request at a time
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        return -sum(logprob for logprob, _ in model.loglikelihood(requests, disable_tqdm=True))

    return run


def optimum_command(name, folder):
    """optimum-onnx pins transformers 4, so it has its own environment."""
    cli = Path(os.environ["OPTIMUM_PYTHON"]).with_name("optimum-cli")
    return [cli, "export", "onnx", "--model", name, "--task", "text-generation-with-past", folder]


def optimum_folder(name):
    folder = WORK / Path(name).name / "optimum"
    if not (folder / "model.onnx").exists():
        subprocess.run(optimum_command(name, folder), check=True, capture_output=True)
    return folder


def minicons(name):
    import torch
    from minicons import scorer

    model = scorer.IncrementalLMScorer(name, "cpu", dtype=torch.float32)

    def run(texts, batch_size):
        texts = sorted(texts, key=len)
        batches = (texts[start : start + batch_size] for start in range(0, len(texts), batch_size))
        return -sum(sum(model.sequence_score(batch, reduction=lambda x: x.sum().item())) for batch in batches)

    return run


if __name__ == "__main__":
    export_stock(*sys.argv[1:])


def source(name):
    """HEADS_OF_128 is a random Llama with four layers of width 1,536, and SmolLM2's tokenizer. It is made once."""
    import torch
    import transformers

    if name != HEADS_OF_128:
        return name
    if not (WORK / name / "config.json").exists():
        sizes = {"hidden_size": 1536, "intermediate_size": 4352, "num_hidden_layers": 4, "vocab_size": 49152}
        config = transformers.LlamaConfig(
            **sizes, num_attention_heads=12, num_key_value_heads=4, tie_word_embeddings=True
        )
        torch.manual_seed(0)
        transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(WORK / name)
        transformers.LlamaForCausalLM(config).save_pretrained(WORK / name)
    return str(WORK / name)
