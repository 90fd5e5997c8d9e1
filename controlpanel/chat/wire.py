"""The request that an answer is the answer to."""

import base64
import json
import re
import shlex
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from controlpanel.chat.models import Attachment, Message
from controlpanel.gateway.setups import KEY_VARIABLE

Json = dict[str, Any]


def request_for(answer: Message) -> Json:
    options = dict(answer.settings)
    system, tools = options.pop("system_prompt", ""), options.pop("tools", "")
    messages = [{"role": "system", "content": system}] * bool(system) + _history(answer)
    if begun := answer.continues:
        reasoning = {"reasoning_content": begun.reasoning} if begun.reasoning else {}
        messages.append({"role": "assistant", "content": begun.content} | reasoning)
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    return {"model": answer.model, "messages": messages} | options | ({"tools": json.loads(tools)} if tools else {})


def as_curl(answer: Message, url: str) -> str:
    """The body goes by standard input, as an argument can be only so long. No line of JSON can end that early."""
    body = json.dumps(request_for(answer), indent=2, ensure_ascii=False).encode(errors="replace").decode()
    headers = f"""-H "Authorization: Bearer ${{{KEY_VARIABLE}:?}}" -H 'Content-Type: application/json'"""
    return f"curl {shlex.quote(url)} \\\n  {headers} \\\n  --data-binary @- <<'END'\n{body}\nEND\n"


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.removesuffix(chr(10))}\n{fence}"


def _history(answer: Message) -> list[Json]:
    """Templates demand that roles alternate. So where an answer has nothing to say, its question is left out too."""
    line = answer.conversation.tree().ancestry(answer.parent_id)
    by_id = answer.conversation.messages.defer("settings").prefetch_related("attachments").in_bulk(line)
    turns: list[Json] = []
    for message, following in zip_longest(map(by_id.__getitem__, line), map(by_id.__getitem__, line[1:])):
        for turn in _turns(message, has_results=bool(following and following.role == Message.Role.TOOL)):
            while turn["role"] == "user" and turns and (turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]):
                turns.pop()
            turns.append(turn)
    return turns


def _turns(message: Message, *, has_results: bool) -> Iterator[Json]:
    if message.role == Message.Role.USER:
        yield {"role": "user", "content": _with_attachments(message)}
    elif message.role == Message.Role.TOOL:
        for call in message.tool_calls:
            yield {"role": "tool", "tool_call_id": call["id"], "content": call["result"]}
    elif message.content or has_results:
        calls = [
            {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in message.tool_calls * has_results
        ]
        more = {"reasoning_content": message.reasoning, "tool_calls": calls}  # the template keeps what it wants
        yield {"role": "assistant", "content": message.content} | {key: value for key, value in more.items() if value}


def _with_attachments(question: Message) -> str | list[Json]:
    files = list(question.attachments.all())
    texts = [f"File: {file.name}\n{fenced(file.text)}" for file in files if not file.is_image]
    text = "\n\n".join(filter(None, [*texts, question.content]))
    images = [{"type": "image_url", "image_url": {"url": data_url(file)}} for file in files if file.is_image]
    return [*images, {"type": "text", "text": text}] if images else text


def data_url(file: Attachment) -> str:
    return f"data:{file.media_type};base64,{base64.b64encode(file.content).decode()}"
