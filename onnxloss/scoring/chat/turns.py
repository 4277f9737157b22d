"""Find the assistant's turns in the rendering of a whole conversation. The first rule that applies decides.

1. If the template has `{% generation %}` blocks, they are the turns.
2. A turn is what the template adds for it after the generation prompt. So the conversation is rendered twice more:
   up to the turn, with a generation prompt, and through the turn. If the whole rendering begins with both, the turn
   lies between their ends.
3. Otherwise the template rewrites a conversation as it grows: it drops earlier reasoning, moves the system prompt, or
   ends the last turn in another way. The turn is then looked for in the gap between the messages on its two sides.
   It starts after as much of the generation prompt as stands there, and ends after the last end marker in the gap.
4. If that gap or that marker cannot be found, the conversation is refused.
"""

import functools
import itertools
import re
from dataclasses import dataclass

from onnxloss.scoring.chat.conversations import ASSISTANT, BadConversationError, Conversation, Message
from onnxloss.scoring.chat.template import MARK, ChatTemplate

Span = tuple[int, int]  # a start and a stop, in characters

_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # such as <|end|> or [/INST]
_PIECE = re.compile(rf"{_MARKER.pattern}|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]  # the parts that count, in order


def render(template: ChatTemplate, conversation: Conversation, turns: str) -> Rendered:
    """`turns` is "assistant", "last" or "all"."""
    messages, prompt_length = conversation.messages, conversation.prompt_length
    if not messages:
        return Rendered("", [])
    template.warn_of_dropped_parts(messages, conversation.variables)
    finder = _Finder(template, conversation)
    if turns == "all" and not prompt_length:
        return Rendered(finder.text, [(0, len(finder.text))])
    counted = [index for index in range(prompt_length, len(messages)) if messages[index]["role"] == ASSISTANT]
    if not counted:
        return Rendered(finder.text, [])
    if turns == "last":
        counted = counted[-1:]
    if template.has_generation_marks(conversation.variables):
        spans = finder.generation_blocks(from_message=counted[0])
    else:
        spans = [finder.turn(index) for index in counted]
    return Rendered(finder.text, [(spans[0][0], len(finder.text))] if turns == "all" and spans else spans)


class _Finder:
    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template, self._messages, self._variables = template, conversation.messages, conversation.variables
        self.text = self._render(self._messages)

    def generation_blocks(self, from_message: int) -> list[Span]:
        """Rule 1."""
        places = _places_of_marks(self._template.render_with_marks(self._messages, self._variables), self.text)
        if places is None:
            raise BadConversationError("the chat template changes the text of its own generation blocks")
        blocks = list(zip(places[::2], places[1::2], strict=False))
        if not any(message["role"] == ASSISTANT for message in self._messages[:from_message]):
            return blocks
        earlier = self._render(self._messages[:from_message])
        start = len(earlier) if self.text.startswith(earlier) else self._gap(from_message)[0]
        return [block for block in blocks if block[1] > start]

    def turn(self, index: int) -> Span:
        """Rules 2 and 3."""
        through = self._render(self._messages[: index + 1]).removesuffix(self._unasked_prompt)
        if not any(message["role"] != "system" for message in self._messages[:index]):
            return self._opening_turn(through)
        before = self._render(self._messages[:index], generation_prompt=True)
        if self.text.startswith(through) and through.startswith(before):
            return len(before), len(through)
        return self._rewritten_turn(index)

    @functools.cached_property
    def _ending(self) -> str:
        """What the template writes after the text of a last turn."""
        exchange = [{"role": "user", "content": "a"}, {"role": ASSISTANT, "content": MARK}]
        return self._render(exchange).partition(MARK)[2]

    @functools.cached_property
    def _unasked_prompt(self) -> str:
        """Some templates end every rendering with the header of a next turn. That is no part of the last one."""
        end_marker = _MARKER.search(self._ending)
        rest = self._ending[end_marker.end() :].lstrip() if end_marker else ""
        return rest if ASSISTANT in rest.lower() else ""

    def _opening_turn(self, through: str) -> Span:
        """The assistant speaks first. Few templates can render what comes before, so look for the prompt's text."""
        question = [{"role": "user", "content": "a"}]
        unanswered, prompted = self._render(question), self._render(question, generation_prompt=True)
        prompt = prompted[_common_length(prompted, unanswered) :]
        if not prompt or through.count(prompt) != 1 or not self.text.startswith(through):
            raise BadConversationError(
                "the assistant speaks first, and the chat template does not show where that turn starts. "
                "Put a message of the user's before it"
            )
        return through.index(prompt) + len(prompt), len(through)

    def _rewritten_turn(self, index: int) -> Span:
        """Rule 3. With Qwen 3, the gap for a turn "Yes" between two messages of the user's is

            <|im_end|> <|im_start|>assistant Yes<|im_end|> <|im_start|>user
                                            ^start       ^stop

        The start comes from what a generation prompt would write after the message before. For the stop we try, in
        order: the turn as it is written when it is the last; the end of its text, if the template has no end marker;
        the last end marker in the gap.
        """
        gap_start, gap_stop = self._gap(index)
        gap = self.text[gap_start:gap_stop]
        earlier = [*self._messages[: index - 1], _with_mark(self._messages[index - 1], at_end=True)]
        start = _common_length(self._after_mark(earlier, index, generation_prompt=True), gap)

        as_last_turn = self._after_mark([*earlier, self._messages[index]], index).removesuffix(self._unasked_prompt)
        if gap.startswith(as_last_turn):  # only other turns were rewritten
            return gap_start + start, gap_start + len(as_last_turn)
        if not self._ending and not self._messages[index].get("tool_calls"):  # the next header is its only end marker
            return gap_start + start, self._places({index: "end"}, index)[0]
        # A turn in the middle may end as the last one does, or as the message before it does.
        for ending in (self._ending, self._after_mark(earlier, index)):
            marker = _MARKER.search(ending)
            if marker and (place := gap.rfind(marker[0], start)) >= 0:
                from_marker = ending[marker.start() :].removesuffix(self._unasked_prompt)
                return gap_start + start, gap_start + place + _common_length(from_marker, gap[place:])
        raise self._cannot_find(index)

    def _gap(self, index: int) -> Span:
        """From the end of the text of the message before this one to the start of the text of the next."""
        is_last = index + 1 == len(self._messages)
        neighbours = {index - 1: "end"} if is_last else {index - 1: "end", index + 1: "start"}
        if any(self._messages[neighbour]["role"] == ASSISTANT for neighbour in neighbours):
            raise self._cannot_find(index)
        places = self._places(neighbours, index)
        return places[0], len(self.text) if is_last else places[1]

    def _places(self, edge_by_message: dict[int, str], wanted_turn: int) -> list[int]:
        """Where in the rendering the text of each of these messages has its "start" or its "end"."""
        marked = list(self._messages)
        for index, edge in edge_by_message.items():
            marked[index] = _with_mark(marked[index], at_end=edge == "end")
        places = _places_of_marks(self._render(marked), self.text)
        if places is None or len(places) != len(edge_by_message):
            raise self._cannot_find(wanted_turn)
        return places

    def _after_mark(self, messages: list[Message], wanted_turn: int, generation_prompt: bool = False) -> str:
        _, found, rest = self._render(messages, generation_prompt).partition(MARK)
        if not found:
            raise self._cannot_find(wanted_turn)
        return rest

    def _cannot_find(self, index: int) -> BadConversationError:
        flags = "--turns all" if index + 1 == len(self._messages) else "--turns last or --turns all"
        return BadConversationError(
            f"the chat template rewrites earlier turns, and message {index + 1} cannot be found in the result. "
            f"Pass {flags}, or put {{% generation %}} marks into the template"
        )

    def _render(self, messages: list[Message], generation_prompt: bool = False) -> str:
        return self._template.render(messages, self._variables, generation_prompt)


def _with_mark(message: Message, at_end: bool) -> Message:
    """The mark goes inside any whitespace, which the template may trim."""

    def marked(text: str) -> str:
        place = len(text.rstrip()) if at_end else len(text) - len(text.lstrip())
        return text[:place] + MARK + text[place:]

    content = message.get("content")
    if isinstance(content, list) and content:
        parts, end = list(content), -1 if at_end else 0
        parts[end] = {**parts[end], "text": marked(parts[end]["text"])}
        return {**message, "content": parts}
    return {**message, "content": marked(content)} if isinstance(content, str) else message


def _places_of_marks(marked: str, text: str) -> list[int] | None:
    """Where in `text` each mark of `marked` stands. None if the two differ in more than the marks."""
    parts = marked.split(MARK)
    return list(itertools.accumulate(map(len, parts[:-1]))) if "".join(parts) == text else None


def _common_length(one: str, other: str) -> int:
    """Of the beginning that both have, in whole pieces: <|end|> and <|user|> have nothing in common."""
    pieces = zip(_PIECE.findall(one), _PIECE.findall(other), strict=False)
    return sum(len(piece) for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pieces))
