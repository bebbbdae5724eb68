"""Conversations, and their tokens with labels on what the assistant says."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any

import datasets
import jinja2
from common import log
from data_sources import SourceArguments, Table, hold_out, load_splits
from examples import conversations

Turns = list[dict[str, Any]]

_CONVERSATIONS = ("messages", "conversations", "conversation", "chat")
PROMPTS = ("prompt", "question", "instruction", "input")
ANSWERS = ("completion", "response", "answer", "output")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_PLACEHOLDER = "\ue000"  # of Unicode's private use area


@dataclass
class ConversationArguments(SourceArguments):
    messages_column: str | None = field(default=None, metadata={"help": "Lists of turns, each a role and content."})
    prompt_column: str | None = field(default=None, metadata={"help": "Without those: what the user says."})
    completion_column: str | None = field(default=None, metadata={"help": "Without those: what the assistant says."})


@dataclass
class ChatArguments(ConversationArguments):
    max_length: int = field(default=1024, metadata={"help": "Longer conversations lose their end."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length < 2:
            raise ValueError("--max_length must be at least 2.")


def load_conversations(data: ChatArguments, tokenizer: Any, seed: int) -> tuple[datasets.Dataset, datasets.Dataset]:
    if not tokenizer.chat_template:
        raise ValueError("The tokenizer has no chat template. Choose a chat model, or give its --tokenizer_name.")

    def encoded(rows: datasets.Dataset) -> datasets.Dataset:
        samples = rows.map(lambda row: encode(row["messages"], tokenizer, data.max_length), remove_columns="messages")
        kept = samples.filter(lambda labels: any(label >= 0 for label in labels[1:]), input_columns="labels")
        cause = f"have no turn of the assistant within --max_length {data.max_length}"
        if len(kept) == 0:
            raise ValueError(f"The conversations {cause}.")
        if len(kept) < len(samples):
            log.warning("Left out %d of %d conversations, which %s.", len(samples) - len(kept), len(samples), cause)
        return kept

    training, held_out = load_splits(data, lambda table: select_conversations(table, data), conversations)
    return hold_out(encoded(training), held_out and encoded(held_out), data, seed)


def conversation_columns(table: Table, data: ConversationArguments) -> list[str]:
    """That of the turns, or those of the prompt and the answer."""
    has_pairs = data.prompt_column or data.completion_column or table.named(*PROMPTS, *ANSWERS)
    if data.messages_column or not has_pairs or (table.named(*_CONVERSATIONS) and not data.prompt_column):
        flags = "--messages_column, or --prompt_column and --completion_column"
        return [table.column(flags, data.messages_column, _CONVERSATIONS)]
    answer = table.column("--completion_column", data.completion_column, ANSWERS, table.named(*PROMPTS))
    return [table.column("--prompt_column", data.prompt_column, PROMPTS, [answer]), answer]


def select_conversations(table: Table, data: ChatArguments) -> datasets.Dataset:
    column, *answer = conversation_columns(table, data)
    if not answer:
        rows = table.rows.select_columns(column).filter(bool, input_columns=column)
        try:
            turns = [read_turns(value) for value in rows[column]]
        except ValueError as error:
            raise ValueError(f"In {table.source!r}, {error}") from None
    else:
        pairs = table.texts(user=column, assistant=answer[0])
        turns = [[{"role": role, "content": pair[role]} for role in ("user", "assistant")] for pair in pairs]
    if not turns:
        raise ValueError(f"{table.source!r} holds no conversation.")
    return datasets.Dataset.from_dict({"messages": turns})


def read_turns(value: Any, contents: tuple[type, ...] = (str,)) -> Turns:
    with suppress(TypeError, ValueError):
        value = json.loads(value)  # as a CSV file holds it
    turns = []
    for turn in value if isinstance(value, list) else [value]:
        parts = {key.strip().lower(): turn[key] for key in turn} if isinstance(turn, dict) else {}
        role = _ROLES.get(str(parts.get("role") or parts.get("from")).strip().lower())
        content = parts.get("content", parts.get("value"))
        if role is None or not isinstance(content, contents) or parts.get("tool_calls"):
            raise ValueError(
                f'{turn!r:.120} is not a turn like {{"role": "user", "content": "some text"}}. '
                f"The roles are {', '.join(_ROLES)}; tool calls are not read, and images only by image_chat.py."
            )
        turns.append({"role": role, "content": content})
    return turns


def encode(turns: Turns, tokenizer: Any, max_length: int) -> dict[str, list[int]]:
    text = render(turns, tokenizer)
    tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, answers = tokens["input_ids"], find_answers(turns, text, tokenizer)
    labels = label_answers(ids, tokens["offset_mapping"], text, answers, tokenizer)
    return {"input_ids": ids[:max_length], "labels": labels[:max_length]}


def label_answers(
    ids: list[int], places: Sequence[Sequence[int]], text: str, answers: Iterable[tuple[int, int]], tokenizer: Any
) -> list[int]:
    """The labels cover each answer, and the special token that ends it, so that the model learns to stop."""
    labels, special = [-100] * len(ids), tokenizer.added_tokens_decoder
    for start, stop in answers:
        inside = [number for number, (first, last) in enumerate(places) if last > start and first < stop]
        later = (number for number, (first, last) in enumerate(places) if first >= stop and text[first:last].strip())
        if inside and (end := next(later, None)) and ids[end] in special:
            inside += range(inside[-1] + 1, end + 1)
        for number in inside:
            labels[number] = ids[number]
    return labels


def find_answers(turns: Turns, text: str, tokenizer: Any) -> Iterator[tuple[int, int]]:
    """Where each answer lies in `text`: in what changes when it is swapped. Few templates mark it themselves."""
    for number, turn in enumerate(turns):
        if turn["role"] == "assistant":
            content = _PLACEHOLDER if isinstance(turn["content"], str) else [{"type": "text", "text": _PLACEHOLDER}]
            other = render([*turns[:number], {**turn, "content": content}, *turns[number + 1 :]], tokenizer)
            yield _common_length(text, other), len(text) - _common_length(text[::-1], other[::-1])


def _common_length(first: str, second: str) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def render(turns: Turns, tokenizer: Any) -> str:
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False)
    except jinja2.TemplateError as error:
        raise ValueError(f"The model's chat template refuses the conversation {turns!r:.120}: {error}") from None
