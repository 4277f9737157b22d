"""Find where the texts of --group-by begin and end."""

import dataclasses

from onnxloss import strict_json
from onnxloss.corpus.read.formats import ROW_LIMIT
from onnxloss.corpus.read.records import Record
from onnxloss.errors import OnnxLossError
from onnxloss.notices import refuse_unless_allowed


class Groups:
    """Call `placed` for every record in order."""

    def __init__(self) -> None:
        self._current: str | None = None
        self._characters = 0
        self._hashes: set[int] = set()  # of the groups so far
        self._may_split = False

    def begin_file(self) -> None:
        self._current = None

    def placed(self, record: Record, where: str) -> Record:
        """The record, which now knows whether it goes on from the one before it."""
        group = strict_json.dumps(record.group)  # as JSON, NaN equals NaN
        continues = group == self._current
        if not continues:
            self._begin(group, where)
        self._characters += record.characters
        if self._characters > ROW_LIMIT:
            raise OnnxLossError(
                f"{where}: the rows of one group pass the limit of {ROW_LIMIT:,} characters. "
                "Give --group-by fields that tell the texts apart."
            )
        return dataclasses.replace(record, continues_group=continues)

    def _begin(self, group: str, where: str) -> None:
        """In a table that is sorted by region, each region would be scored alone."""
        if hash(group) in self._hashes and not self._may_split:
            how = "from an earlier file" if self._current is None else "after other rows"
            refuse_unless_allowed(
                "split-groups",
                f"{where}: the group {group:.100} comes back {how}, so it would be scored as a new text there.",
                "If its rows are one text, sort the input so that they follow one another in one file.",
            )
            self._may_split = True
        self._hashes.add(hash(group))
        self._current, self._characters = group, 0
