"""Finds chats by their titles and by what was said in them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from django.db.models import Exists, OuterRef, Q, QuerySet

from controlpanel.chat.models import Conversation, Message

MOST_WORDS = 10
AROUND = 80  # characters


@dataclass(frozen=True)
class Hit:
    conversation: Conversation
    message: Message | None = None
    excerpt: tuple[str, str, str] | None = None  # the word, between what is before it and after it


def words_in(text: str) -> list[str]:
    return text.replace("\0", " ").replace("\ufeff", " ")[:200].split()[:MOST_WORDS]


def narrow(conversations: QuerySet[Conversation], words: Sequence[str]) -> QuerySet[Conversation]:
    """Those that have every word, in any branch."""
    for word in words:
        said = Message.objects.filter(_has("content", word), conversation=OuterRef("pk"))
        conversations = conversations.filter(_has("title", word) | Exists(said))
    return conversations


def hit(conversation: Conversation, words: Sequence[str]) -> Hit:
    for word in sorted(words, key=len, reverse=True):
        message = conversation.messages.filter(_has("content", word)).only("content", "conversation").last()
        if message and (found := re.search(re.escape(word), message.content, re.IGNORECASE)):
            text, (start, end) = message.content, found.span()
            before = "…" * (start > AROUND) + text[max(0, start - AROUND) : start]
            after = text[end : end + AROUND] + "…" * (len(text) > end + AROUND)
            return Hit(conversation, message, (before, found[0], after))
    return Hit(conversation)


def _has(field: str, word: str) -> Q:
    """SQLite's LIKE knows the capitals of ASCII alone."""
    return Q(**{f"{field}__icontains": word} if word.isascii() else {f"{field}__iregex": re.escape(word)})
