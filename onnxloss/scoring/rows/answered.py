"""A text with the head's values for its targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.text.row_notices import RowNotice
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.scoring.text.unread import Unread


@dataclass(frozen=True)
class AnsweredText:
    """A text, or a part of one, with the values for its targets."""

    text: str
    tokens: Tokens
    is_target: np.ndarray  # bool [tokens]
    values: TargetValues
    unread: Unread
    other_notices: list[RowNotice]
    has_markers: bool = False  # these two are as in a `PreparedText`
    asked: Any = None

    @property
    def notices(self) -> list[RowNotice]:
        return self.unread.notices + self.other_notices
