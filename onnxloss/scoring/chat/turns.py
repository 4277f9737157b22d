"""Find the assistant's turns in the rendering of a whole conversation. The first rule that applies decides.

1. If the template has `{% generation %}` blocks, they are the turns.
2. A turn is what the template writes while its loop is at that message (see passes.py), less as much of the generation
   prompt as stands at its start. The last message also has what follows the loop.
3. A template may write a message outside its loop. The conversation is then rendered up to the turn, with a
   generation prompt, and through the turn. If the whole rendering begins with both, the turn lies between their ends.
4. Otherwise the conversation is refused.

Only the third rule renders the conversation again for each turn.
"""

import bisect
import functools
import itertools
import re
from dataclasses import dataclass

from onnxloss.options.reading import ASSISTANT
from onnxloss.scoring.chat.conversations import BadConversationError, Conversation, Message
from onnxloss.scoring.chat.dropped import refuse_dropped_parts
from onnxloss.scoring.chat.forms import MARK, QUESTION
from onnxloss.scoring.chat.template import ChatTemplate

Span = tuple[int, int]  # a start and a stop, in characters

_PIECE = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)  # a marker such as <|end|> or [/INST] is one


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]  # the parts that count, in order


def render(template: ChatTemplate, conversation: Conversation, turns: str) -> Rendered:
    """`turns` is "assistant", "last" or "all"."""
    messages, prompt_length = conversation.messages, conversation.prompt_length
    if not messages:
        return Rendered("", [])
    template.refuse_unknown_roles(messages, conversation.variables)
    finder = _Finder(template, conversation)
    replies = [index for index in range(prompt_length, len(messages)) if messages[index]["role"] == ASSISTANT]
    counted = [index for index in replies if messages[index].get("weight") != 0]
    refuse_dropped_parts(template, conversation, counted)
    if turns != "all":
        return Rendered(finder.text, finder.spans(finder.last_turn(counted) if turns == "last" else counted))
    start = min(finder.spans(replies), default=(len(finder.text),))[0] if prompt_length else 0
    left_out = finder.spans(sorted({*replies} - {*counted}))
    return Rendered(finder.text, _without((start, len(finder.text)), left_out))


class _Finder:
    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template, self._messages, self._variables = template, conversation.messages, conversation.variables
        self._replies = [index for index, message in enumerate(self._messages) if message["role"] == ASSISTANT]
        self._prompts: dict[tuple[str, bool], list[str]] = {}  # by the kind of message that they follow
        self._rendering = template.follow(self._messages, self._variables)
        self.text = self._rendering.text
        self._own_passes = [one for one in self._rendering.passes if one.message["role"] == ASSISTANT]
        self._loop_end = self._rendering.loop_end
        self._stops = {one.stop for one in self._own_passes}
        self._index_by_id = {id(message): index for index, message in enumerate(self._rendering.messages)}

    def last_turn(self, indices: list[int]) -> list[int]:
        """The last of these messages, with those that the template joins to it."""
        joined = self._turn_of.get(indices[-1], indices[-1:]) if indices else []
        return [index for index in indices if index in joined]

    def spans(self, indices: list[int]) -> list[Span]:
        """Of these messages of the assistant's."""
        if not indices:
            return []
        wanted = set(indices)
        for run in self._joined_runs:
            if 0 < len(wanted.intersection(run)) < len(run):
                raise BadConversationError(
                    f"the chat template joins messages {run[0] + 1} to {run[-1] + 1} into one turn, and only some "
                    "of them count. Join them in the row"
                )
        if self._template.has_generation_marks(self._variables):
            return self._generation_blocks(indices)
        return sorted(span for index in indices for span in self._turn(index))

    def _generation_blocks(self, indices: list[int]) -> list[Span]:
        """Rule 1. A block belongs to the last turn that starts before it."""
        parts = self._template.render_with_marks(self._messages, self._variables).split(MARK)
        if "".join(parts) != self.text:
            raise BadConversationError("the chat template changes the text of its own generation blocks")
        places = list(itertools.accumulate(map(len, parts[:-1])))
        blocks = list(zip(places[::2], places[1::2], strict=False))
        if indices == self._replies:
            return blocks
        if unseen := list(filter(self._is_outside_loop, self._replies)):
            if len(blocks) != len(self._replies):
                raise self._cannot_find(unseen[0])
            return [blocks[bisect.bisect_left(self._replies, index)] for index in indices]
        wanted = set(indices)
        starts = sorted((spans[0][0], index) for index, spans in self._written.items())
        owners = (starts[max(bisect.bisect_left(starts, (start + 1,)) - 1, 0)][1] for start, _ in blocks)
        return [block for block, owner in zip(blocks, owners, strict=True) if owner in wanted]

    def _turn(self, index: int) -> list[Span]:
        """Rules 2 and 3."""
        if self._is_outside_loop(index):
            return [self._between_renderings(index)]
        if index not in self._written:
            return []
        (start, stop), *others = self._written[index]
        spans = [(start + self._prompt_length(index, start, stop), stop), *others]
        if stop not in self._stops:  # a tool's result breaks in, and the model may stop at its first marker
            marker = _PIECE.findall(self._template.render([QUESTION, self._messages[index]], self._variables))[-1]
            spans[0] = (spans[0][0], stop + _common_length(marker, self.text[stop : stop + len(marker)]))
        if spans[-1][1] == self._loop_end and len(self._messages) - 1 in self._turn_of.get(index, [index]):
            # Some templates end every rendering with the header of a next turn. That is no part of this one.
            ending = self._rendering.ending.removesuffix(self._usual_prompts[0])
            spans[-1] = (spans[-1][0], spans[-1][1] + len(ending))
        return [(start, stop) for start, stop in spans if start < stop]

    def _is_outside_loop(self, index: int) -> bool:
        """Whether the loop writes nothing for this message, though it says something."""
        message, first_of_turn = self._messages[index], self._turn_of.get(index, [index])[0]
        says_something = message.get("tool_calls") or str(message.get("content", "")).strip()
        return first_of_turn not in self._written and bool(says_something or not self._written)

    @functools.cached_property
    def _turn_of(self) -> dict[int, list[int]]:
        return {index: run for run in self._joined_runs for index in run}

    @functools.cached_property
    def _written(self) -> dict[int, list[Span]]:
        """What the template's loop writes for each message of the assistant's. Empty if that cannot be told."""
        passes, own = self._rendering.passes, self._own_passes
        if all(id(one.message) in self._index_by_id for one in own):
            indices = [self._index_by_id[id(one.message)] for one in own]
        else:  # the template has made messages of its own, from each of ours or from each run of them
            indices = [run[0] for run in self._joined_runs] or self._replies
            if len(own) != len(indices):
                return {}
        # A tool's result may be written in the middle of the turn that asked for it.
        others = sorted((one.start, one.stop) for one in passes if one.message["role"] != ASSISTANT)
        written: dict[int, list[Span]] = {}
        for index, one in zip(indices, own, strict=True):
            inside = others[bisect.bisect_left(others, (one.start,)) : bisect.bisect_left(others, (one.stop,))]
            if spans := _without((one.start, one.stop), inside):
                written.setdefault(index, []).extend(spans)
        return written

    @functools.cached_property
    def _joined_runs(self) -> list[list[int]]:
        """The assistant's messages, if the template makes one turn of those that have no other between them."""
        groups = itertools.groupby(range(len(self._messages)), lambda index: self._messages[index]["role"])
        runs = [list(run) for role, run in groups if role == ASSISTANT]
        makes_its_own = any(id(one.message) not in self._index_by_id for one in self._own_passes)
        return runs if makes_its_own and len(self._own_passes) == len(runs) else []

    def _prompt_length(self, index: int, start: int, stop: int) -> int:
        """How much of this text of a message stands before its turn."""
        if all(self._messages[earlier]["role"] == "system" for earlier in range(index)):
            return self._opening_length(start, stop)
        previous = self._messages[index - 1]
        kind = (previous["role"], bool(previous.get("tool_calls")))
        if kind not in self._prompts:
            try:
                self._prompts[kind] = self._generation_prompts(self._messages[:index], self.text[:start])
            except BadConversationError:  # it will not prompt after such a message
                self._prompts[kind] = []
        return max(
            _common_length(prompt, self.text[start:stop]) for prompt in self._prompts[kind] + self._usual_prompts
        )

    def _opening_length(self, start: int, stop: int) -> int:
        """The assistant speaks first. The template may put BOS or a system prompt of its own before the header."""
        written = self.text[start:stop]
        beginnings = [part for prompt in self._usual_prompts for part in itertools.accumulate(_PIECE.findall(prompt))]
        longest = max((beginning for beginning in beginnings if beginning in written), key=len, default="")
        preamble = _common_length(self.text[:stop], self._template.render([QUESTION], self._variables)) - start
        return max(written.index(longest) + len(longest), preamble)

    @functools.cached_property
    def _usual_prompts(self) -> list[str]:
        return self._generation_prompts([QUESTION])

    def _generation_prompts(self, earlier: list[Message], text_before: str | None = None) -> list[str]:
        """The ways to read off what follows these messages, as a template may write it inside its loop or after it."""
        prompted = self._template.follow(earlier, self._variables, generation_prompt=True)
        if text_before is not None and prompted.text.startswith(text_before):
            return [prompted.text[len(text_before) :]]
        unprompted = self._template.render(earlier, self._variables)
        return [prompted.ending, prompted.text[_common_length(prompted.text, unprompted) :]]

    def _between_renderings(self, index: int) -> Span:
        """Rule 3."""
        through = self._template.render(self._messages[: index + 1], self._variables)
        if self.text.startswith(through):
            if not index:
                return self._opening_length(0, len(through)), len(through)
            before = self._template.render(self._messages[:index], self._variables, generation_prompt=True)
            if through.startswith(before):
                return len(before), len(through)
        raise self._cannot_find(index)

    def _cannot_find(self, index: int) -> BadConversationError:
        return BadConversationError(
            f"message {index + 1} cannot be found in what the chat template writes. "
            "Pass --turns all, or put {% generation %} marks into the template"
        )


def _without(whole: Span, holes: list[Span]) -> list[Span]:
    """`holes` are in order."""
    edges = [whole[0], *itertools.chain.from_iterable(holes), whole[1]]
    return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


def _common_length(one: str, other: str) -> int:
    """Of the beginning that both have, in whole pieces: <|end|> and <|user|> have nothing in common."""
    pieces = zip(_PIECE.finditer(one), _PIECE.finditer(other), strict=False)
    return sum(len(piece[0]) for piece, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pieces))
