"""Make lm-eval's cache of answers safe. It knows an answer by its request alone, whichever model gave it."""

from collections.abc import Iterable
from typing import Any

from onnxloss import notices
from onnxloss.errors import OnnxLossError
from onnxloss.notices import Notice
from onnxloss.scoring.model import Model
from onnxloss.store import cache, identity, model_config

_OWNER_KEY, _NOTICES_KEY = "onnxloss/owner", "onnxloss/notices"  # the harness's own keys are hexadecimal
_SAMPLED = "onnxloss/sampled/"  # before the key of an answer that was drawn at random


class StoredAnswers:
    def __init__(self, database: Any, model: Model, settings: object) -> None:
        """`database` is the harness's SqliteDict. Refuses one with the answers of another model, or other settings."""
        self._database, runner = database, model.engine.runner
        runner.ensure_same_model()
        where = (runner.backend.name, sorted(runner.options.provider_settings.items()), runner.options.tf32)
        for mark in [key for key in database if key.startswith(_SAMPLED)]:
            database.pop(mark.removeprefix(_SAMPLED), None)
            del database[mark]
        of_the_model = (
            sorted(identity.of_contents(model.folder).items()),
            model_config.generation_settings([model.folder]),
        )
        owner = cache.digest(of_the_model, where, settings)
        if database.get(_OWNER_KEY) != owner:
            if any(key not in (_OWNER_KEY, _NOTICES_KEY) for key in database):
                raise OnnxLossError(
                    f"{database.filename} holds the answers of another model, provider or backend, or of other model "
                    "arguments. Give --use-cache another path, or remove that file."
                )
            database.update({_OWNER_KEY: owner, _NOTICES_KEY: []})
        self.notices = [Notice(*notice) for notice in database[_NOTICES_KEY]]  # about the answers that it holds

    def add_notices(self, told: Iterable[Notice]) -> None:
        known = [Notice(notice.kind, notice.message) for notice in notices.about_figures(told)]
        if not set(known) <= set(self.notices):
            self.notices = list(dict.fromkeys(self.notices + known))
            self._database[_NOTICES_KEY] = [(notice.kind, notice.message) for notice in self.notices]

    def forget_next_time(self, key: str) -> None:
        """The harness would reuse a text that was sampled without do_sample, for every repeat and every seed."""
        self._database[_SAMPLED + key] = True

    def commit(self) -> None:
        """It writes on a thread of its own, which a kill would not wait for."""
        self._database.commit()
