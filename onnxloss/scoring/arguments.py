"""Check the texts that a caller passes in Python."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnxloss.errors import BadRowError, OnnxLossError
from onnxloss.options.reading import MESSAGES_FIELD, ContentOptions
from onnxloss.scoring.chat import conversations
from onnxloss.scoring.chat.conversations import BadConversationError, Conversation, Document
from onnxloss.scoring.perplexity import documents
from onnxloss.scoring.rows.prepared import ContextAndText
from onnxloss.scoring.text import id_fields
from onnxloss.scoring.text.token_ids import TokenIds


def as_items(given: Any) -> Iterable[Any]:
    """One text as a list of one; any other collection as it is."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise OnnxLossError(f"Expected a text or a list of texts, and got {type(given).__name__}.")
    return given


def as_texts(given: Any, name: str = "texts") -> Iterator[str]:
    """`given` is checked at once, and each of its texts as it is read."""
    refuse_table(given)
    return (_checked(text, f"index {index} of {name}") for index, text in enumerate(as_items(given)))


def as_documents(given: Any, chat: bool, ids: bool = False) -> Iterator[Document | TokenIds]:
    """With `chat`, one conversation or several. Each is a list of messages, or a row that has them in `messages`."""
    if ids:
        return (_token_ids(row, None, index) for index, row in enumerate(_rows_of_ids(given)))
    if not chat:
        return as_texts(given)
    refuse_table(given, advice='Pass one column, such as table["messages"]')
    is_one = isinstance(given, Mapping) or conversations.looks_like_messages(given)
    return (_conversation(item, index) for index, item in enumerate([given] if is_one else as_items(given)))


def as_corpus(texts: Any, sources: Any, options: ContentOptions) -> Iterator[documents.AnyDocument]:
    """For one figure. With `sources`, each text is the target of its own."""
    if sources is None:
        return as_documents(texts, options.chat, options.ids)
    targets = list(as_texts(texts))
    return map(documents.Pair, as_texts(_one_context_each(sources, len(targets)), "contexts"), targets)


def with_contexts(texts: Any, contexts: Any, options: ContentOptions) -> list[ContextAndText]:
    """Each text with its own context, if there are any. A context of messages makes its text a reply, like `chat`."""
    if contexts is None:
        return [(None, document) for document in as_documents(texts, options.chat, options.ids)]
    refuse_table(texts)
    texts = list(_rows_of_ids(texts) if options.ids else as_items(texts))
    if options.ids:
        contexts = list(_rows_of_ids(contexts))
    pairs = zip(_one_context_each(contexts, len(texts)), texts, strict=True)
    return [_after_context(context, text, index, options) for index, (context, text) in enumerate(pairs)]


def with_labels(items: list[ContextAndText], labels: Any, kind: str | None) -> list[ContextAndText]:
    """Each item holds an `Example`."""
    refuse_table(labels, advice='Pass one column, such as table["label"]')
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str | bytes | Mapping)
    listed = list(labels) if is_list else []
    if not is_list or len(listed) != len(items):
        raise OnnxLossError(f"labels must be a list with one label for each of the {len(items)} texts.")
    examples: list[Any] = [example for _, example in items]
    pairs = zip(examples, listed, strict=True)
    return [(None, dataclasses.replace(example, label=label, label_kind=kind)) for example, label in pairs]


def as_choice_lists(choices: Any, contexts: Any, options: ContentOptions) -> list[list[ContextAndText]]:
    """Each list of texts that compete, with the context that they share."""
    refuse_table(choices, advice='Pass its columns, such as zip(table["chosen"], table["rejected"])')
    lists = []
    for index, own in enumerate(as_items(choices)):
        listed = [] if isinstance(own, str | Mapping) or not isinstance(own, Iterable) else list(own)
        if not listed:
            raise OnnxLossError(
                f'Expected lists of choices, as in [[" yes", " no"]], and index {index} is {own!r:.60}.'
            )
        lists.append(listed)
    if contexts is None:
        return [with_contexts(own, None, options) for own in lists]
    pairs = enumerate(zip(_one_context_each(contexts, len(lists)), lists, strict=True))
    return [[_after_context(context, text, index, options) for text in own] for index, (context, own) in pairs]


def _one_context_each(contexts: Any, count: int) -> list[Any]:
    refuse_table(contexts)
    listed = list(as_items(contexts))
    if isinstance(contexts, str) or conversations.looks_like_messages(listed) or len(listed) != count:
        raise OnnxLossError(f"contexts must be a list with one text, or one list of messages, for each of the {count}.")
    return listed


def _after_context(context: Any, text: Any, index: int, options: ContentOptions) -> ContextAndText:
    if options.ids:
        return None, _token_ids(text, context, index)
    if options.chat or conversations.looks_like_messages(context):
        return None, _conversation(context, index, text)
    return _checked(context, f"index {index} of contexts"), _checked(text, f"index {index} of texts")


def _rows_of_ids(given: Any) -> Iterator[Any]:
    if hasattr(type(given), "columns"):
        refuse_table(given, advice='Pass its rows, as table.to_dict("records")')
    return id_fields.rows_of(given)


def _token_ids(row: Any, context: Any, index: int) -> TokenIds:
    try:
        return id_fields.of_python(row, context)
    except BadRowError as error:
        raise OnnxLossError(f"At index {index}, {error}.") from None


def _conversation(item: Any, index: int, *reply: Any) -> Conversation:
    """With a `reply`, `item` is its prompt."""
    if isinstance(item, Conversation):
        return item
    row = item if isinstance(item, Mapping) else None
    messages = item if row is None else row.get(MESSAGES_FIELD, row.get(conversations.SHAREGPT_FIELD, row))
    try:
        return conversations.reply_to(messages, reply[0], row) if reply else conversations.read(messages, row)
    except BadConversationError as error:
        raise OnnxLossError(f"At index {index}, {error}.") from None


def as_pairs(given: Any) -> list[tuple[str, str]]:
    refuse_table(given, advice='Pass two columns, such as zip(table["context"], table["text"])')
    pairs = []
    for index, pair in enumerate(as_items(given)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise OnnxLossError(f"Expected a list of (context, continuation) pairs, and index {index} is {pair!r:.60}.")
        context, continuation = (_checked(text, f"index {index} of pairs") for text in pair)
        pairs.append((context, continuation))
    return pairs


def refuse_table(given: Any, advice: str = 'Pass one column, such as table["text"]') -> None:
    """To go through a pandas DataFrame gives the names of its columns, which would be scored."""
    if hasattr(type(given), "columns") or hasattr(type(given), "column_names"):
        raise OnnxLossError(f"This {type(given).__name__} is a whole table. {advice}.")


def _checked(text: object, place: str) -> str:
    if conversations.looks_like_messages(text) or conversations.looks_like_messages([text]):
        raise OnnxLossError(f"Expected text at {place}, and got messages. To score conversations, pass chat=True.")
    if isinstance(text, list) and text and isinstance(text[0], int):
        raise OnnxLossError(f"Expected text at {place}, and got numbers. To score token ids, pass ids=True.")
    if not isinstance(text, str):
        raise OnnxLossError(
            f"Expected text at {place}, and got {type(text).__name__}: {text!r:.60}. Drop or fill missing values first."
        )
    return text
