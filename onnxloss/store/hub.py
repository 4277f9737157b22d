"""Files from a local folder or the Hugging Face Hub, with errors that say which of the two failed."""

import re
from http import HTTPStatus
from pathlib import Path

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.progress import is_verbose
from onnxloss.store.manifest import CONFIG_FILE, TOKENIZER_CONFIG_FILE

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # gpt2, or owner/model


def fetch(
    name: str, file: str, revision: str | None = None, repo_type: str | None = None, optional: bool = False
) -> Path | None:
    """The local path of `file` in the folder or repository `name`, or None if it has no such file.

    A mirror's 404 does not say whether the file or the repository is missing. It is an error unless `optional`.
    """
    if Path(name).is_dir():
        path = Path(name) / file
        return path if path.is_file() else None
    if Path(name).exists():
        raise OnnxLossError(f"{name} is a file. Give the model's folder, or its name on the Hub.")
    if not _HUB_NAME.fullmatch(name) or name.endswith(".onnx"):
        raise OnnxLossError(f"{name} does not exist, and is not a name on the Hub. Check the path.")

    import huggingface_hub
    from huggingface_hub import errors, utils

    if not is_verbose():
        utils.logging.set_verbosity_error()
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision, repo_type=repo_type))
    except errors.LocalEntryNotFoundError as error:
        answer = getattr(error.__cause__, "response", None)
        is_not_found = getattr(answer, "status_code", None) == HTTPStatus.NOT_FOUND
        if (optional and is_not_found) or is_known_to_lack(name, file, revision):
            return None
        raise OnnxLossError(
            f"{name} is not a local folder and is not cached, and the Hub did not serve it "
            f"({first_line(error.__cause__ or error)}). Check the name, the network and HF_HUB_OFFLINE."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise OnnxLossError(f"{name} has no branch, tag or commit {revision}. Check --revision.") from error
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # HTTP errors, and those of whichever client huggingface_hub uses
        raise OnnxLossError(
            f"{name} is not a local folder, and the Hub did not serve it ({first_line(error)}). Check the "
            "name; for a private or gated repository, run `hf auth login`."
        ) from error


def is_local(model: object) -> bool:
    """Whether a model is in memory or on this machine, and so has no revisions."""
    return not isinstance(model, str) or Path(model).exists()


def already_here(name: str, file: str, revision: str | None = None) -> Path | None:
    """`fetch` for a file that needs no download."""
    if Path(name).exists():
        return fetch(name, file)
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision) if _HUB_NAME.fullmatch(name) else None
    return Path(path) if isinstance(path, str) else None


def out_of_reach(name: str) -> bool:
    """Whether `name` is on a Hub that does not answer. transformers would retry each file for half a minute."""
    if Path(name).exists():
        return False
    import huggingface_hub

    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, CONFIG_FILE))
    except (huggingface_hub.errors.HfHubHTTPError, ValueError):  # an answer, or a name that its reader will refuse
        return False
    except Exception:  # those of whichever client huggingface_hub uses
        return True
    return False


def tokenizer_commit(name: str) -> str | None:
    """`commit` for a repository that may hold only a tokenizer. None if it has no config, or cannot be reached."""
    path = already_here(name, TOKENIZER_CONFIG_FILE) if out_of_reach(name) else fetch(name, TOKENIZER_CONFIG_FILE)
    return None if path is None else path.parent.name


def is_known_to_lack(name: str, file: str, revision: str | None = None) -> bool:
    """Whether the Hub has said before that this repository has no such file."""
    import huggingface_hub

    return huggingface_hub.try_to_load_from_cache(name, file, revision=revision) is huggingface_hub._CACHED_NO_EXIST
