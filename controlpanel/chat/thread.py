"""What one reader sees of a chat: one branch of it, and of a long one only a stretch."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from django.template.loader import get_template
from django.utils.safestring import SafeString

from controlpanel.chat.models import Conversation, Message
from controlpanel.chat.tree import Cell, Row

ROWS_AT_FIRST = 40


@dataclass(frozen=True)
class Shown:
    """A message, with its place among its versions."""

    message: Message
    cell: Cell

    @property
    def number(self) -> int:
        return self.cell.versions.index(self.cell.pk) + 1

    @property
    def earlier(self) -> int | None:
        return self.cell.versions[self.number - 2] if self.number > 1 else None

    @property
    def later(self) -> int | None:
        return next(iter(self.cell.versions[self.number :]), None)


class Thread:
    def __init__(
        self,
        conversation: Conversation,
        at: int | None = None,
        skipped: int | None = None,
        until: int | None = None,
        newest: int | None = None,
    ) -> None:
        """It draws `rows[skipped:until]`. If a message is newer than `newest`, the reader is taken to its branch."""
        self.conversation, self.tree = conversation, conversation.tree()
        self.newest = self.tree.newest.get(None, 0)
        has_news = newest is not None and self.newest > newest
        self.at = at if at in self.tree.parents and not has_news else None
        self.rows = self.tree.rows(self.at)
        if skipped is None:  # from the row above the one that was asked for
            skipped = next((n - 1 for n, row in enumerate(self.rows) if self.at in _ids([row])), len(self.rows))
            until = skipped + ROWS_AT_FIRST
        self.skipped = max(0, min(skipped, len(self.rows) - ROWS_AT_FIRST))
        self.until = until if until is not None and self.skipped < until < len(self.rows) else None

    @property
    def is_being_written(self) -> bool:
        return Message.State.WRITING in self.tree.states.values()

    @cached_property
    def last_row(self) -> list[Message]:
        return list(self.conversation.messages.filter(pk__in=_ids(self.rows[-1:])).order_by("place"))

    @property
    def facts(self) -> dict[str, object]:
        """For the page's script."""
        followed = [cell.pk for row in self.rows for cell in row if cell.is_followed][-20:]
        counted = self.conversation.messages.filter(pk__in=followed).exclude(prompt_tokens=None).last()
        return {
            "at": self.at,
            "newest": self.newest,
            "skipped": self.skipped,
            "until": self.until,
            "rowCount": len(self.rows),
            "tip": self.tree.tip(self.at),
            "used": counted.context_used if counted else 0,
            "isWriting": self.is_being_written,
        }

    def drawn(self, known: Collection[str] = ()) -> list[tuple[str, SafeString | None]]:
        """Each row's key, and its HTML unless the reader has it. A row looks the same as long as its key is."""
        rows = {_key(row): row for row in self.rows[self.skipped : self.until]}
        lacking = {key: row for key, row in rows.items() if key not in known}
        messages = self.conversation.messages.for_display().in_bulk(_ids(lacking.values()))
        template, url = get_template("chat/_row.html"), self.conversation.get_absolute_url()

        def draw(key: str, row: Row) -> SafeString:
            shown = [Shown(messages[cell.pk], cell) for cell in row if cell.pk in messages]  # or just deleted
            return SafeString(template.render({"key": key, "row": shown, "url": url}))

        return [(key, draw(key, row) if key in lacking else None) for key, row in rows.items()]

    def messages(self) -> list[list[Message]]:
        """The whole branch, by rows."""
        found = self.conversation.messages.select_related("author").prefetch_related("attachments")
        by_id = found.in_bulk(_ids(self.rows))
        return [[by_id[cell.pk] for cell in row] for row in self.rows]


def _key(row: Row) -> str:
    return f"{row[0].pk}-{zlib.crc32(repr(row).encode()):x}"


def _ids(rows: Collection[Row]) -> list[int]:
    return [cell.pk for row in rows for cell in row]
