"""The events of a streamed answer, as far as the chat reads them. A server may be a stranger's, so all is bounded."""

import json
from typing import Annotated, Any

from pydantic import Field

from controlpanel import protocol
from controlpanel.protocol.base import Amount, Count, clipped

LONGEST_ANSWER = 1_000_000  # characters
MOST_CALLS = 64

Text = Annotated[str, clipped(LONGEST_ANSWER)]
Name = Annotated[str, clipped(200)]


class Function(protocol.Message):
    name: Name | None = None
    arguments: Text | None = None


class Call(protocol.Message):
    index: Annotated[int, Field(ge=0, lt=MOST_CALLS)] = 0
    id: Name | None = None
    function: Function = Field(default_factory=Function)


class Delta(protocol.Message):
    content: Text | None = None
    reasoning_content: Text | None = None
    tool_calls: tuple[Call, ...] | None = None


class Choice(protocol.Message):
    delta: Delta = Field(default_factory=Delta)
    finish_reason: str | None = None


class Timings(protocol.Message):
    cache_n: Count | None = None
    prompt_n: Count | None = None
    predicted_n: Count | None = None
    prompt_per_second: Amount | None = None
    predicted_per_second: Amount | None = None


class Progress(protocol.Message):
    total: Count
    processed: Count  # with what was cached
    cache: Count = 0
    time_ms: Amount = 0


class Chunk(protocol.Message):
    choices: tuple[Choice, ...] = ()
    timings: Timings | None = None
    prompt_progress: Progress | None = None


def explain(body: bytes, status: int) -> str:
    """A server's refusal, for a person."""
    try:
        error: Any = json.loads(body)["error"]
        message = Delta(content=str(error["message"])[:1000]).content
        too_long = error.get("type") == "exceed_context_size_error"
    except (ValueError, LookupError, TypeError, RecursionError):
        return f"The server answered with status {status}."
    advice = " Start a new chat, or give the profile more context." if too_long else ""
    return f"The server refused: {str(message).rstrip('.')}.{advice}"
