"""The routes that do not run the model: vLLM's three for the tokenizer, and OpenAI's list of models."""

from typing import Any

from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.serving import limits
from onnxloss.serving.errors import HttpError
from onnxloss.serving.routes import bodies, prompts
from onnxloss.serving.service import Service, Visit
from onnxloss.store import chat_files


def tokenize(visit: Visit, body: bodies.Tokenize) -> dict[str, Any]:
    """The ids of a prompt, or of messages in the chat template."""
    tokenizer = visit.tokenizer
    if (body.prompt is None) == (body.messages is None):
        raise HttpError("Give either prompt or messages.", "prompt")
    for name in ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"):
        if body.prompt is not None and getattr(body, name):
            raise HttpError(f"{name} is for messages. Leave it out.", name)
    text = prompts.render(tokenizer, body) if body.prompt is None else body.prompt
    if limits.has_more_tokens(limits.TOKENS, tokenizer, text):
        limits.refuse_past(limits.TOKENS, limits.TOKENS + 1, "tokens")
    adds = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    ids = prompts.encode(tokenizer, text, adds).ids
    names = list(map(tokenizer.name_of, ids.tolist())) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": visit.service.max_length, "tokens": ids, "token_strs": names}


def detokenize(visit: Visit, body: bodies.Detokenize) -> dict[str, Any]:
    """The text of some ids."""
    tokenizer = visit.tokenizer
    tokenizer.ensure_reads_text()
    limits.refuse_past(limits.TOKENS, len(body.tokens), "tokens")
    ids = prompts.checked_ids(body.tokens, max(tokenizer.size, tokenizer.facts.vocab_size), "tokens")
    return {"prompt": tokenizer.decode(ids)}


def tokenizer_info(service: Service) -> dict[str, Any]:
    """The tokenizer's special tokens and its chat template."""
    tokenizer = service.model.tokenizer
    return {
        "bos_token": _name(tokenizer, tokenizer.facts.bos_token_id),
        "eos_token": _name(tokenizer, tokenizer.facts.eos_token_id),
        "chat_template": chat_files.read(service.model.folder).get(chat_files.DEFAULT),
        "model_max_length": service.max_length,
    }


def models(service: Service) -> dict[str, Any]:
    """The one model that is served."""
    model = {"id": service.name, "object": "model", "created": service.started, "owned_by": "onnxloss"}
    facts = {
        "max_model_len": service.max_length,
        "task": service.model.task,
        "precision": service.model.manifest.precision,
    }
    return {"object": "list", "data": [model | facts]}


def _name(tokenizer: Tokenizer, token_id: int | None) -> str | None:
    return None if token_id is None else tokenizer.name_of(token_id) or None
