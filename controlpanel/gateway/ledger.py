"""Stores what each request came to, after it has ended, so that a slow or broken database costs no request anything."""

import asyncio
import logging
from collections import deque
from datetime import UTC, datetime
from typing import NamedTuple

from django.db import DataError
from django.db import Error as DatabaseError

from controlpanel.gateway.database import in_background
from controlpanel.gateway.models import Call

WRITE_EVERY = 0.5  # seconds
BATCH = 2000
MOST_UNWRITTEN = 50_000  # past this, the oldest are lost

logger = logging.getLogger(__name__)


class Line(NamedTuple):
    """A `Call`, at a twentieth of the cost."""

    at: float
    user_id: int | None
    key_id: int | None
    via: str
    model: str
    node_id: int | None
    route: str
    outcome: str
    status: int | None
    code: str
    cached_tokens: int
    new_tokens: int
    generated_tokens: int
    waited_seconds: float
    first_token_seconds: float | None
    seconds: float
    generation_tps: float | None


class Ledger:
    def __init__(self) -> None:
        self.unwritten: deque[Line] = deque(maxlen=MOST_UNWRITTEN)
        self.is_failing = False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(WRITE_EVERY)
            await self.write()

    async def write(self) -> None:
        while batch := [self.unwritten.popleft() for _ in range(min(BATCH, len(self.unwritten)))]:
            try:
                await in_background(_store, batch)
            except DataError:
                logger.exception("The database refused the record of %d requests.", len(batch))
            except DatabaseError as error:
                self.unwritten = deque([*batch, *self.unwritten], maxlen=MOST_UNWRITTEN)
                if not self.is_failing:
                    logger.warning("Requests cannot be recorded, and are kept in memory meanwhile: %s", error)
                self.is_failing = True
                return
            self.is_failing = False
            if len(batch) < BATCH:
                return


def _store(lines: list[Line]) -> None:
    Call.objects.store([Call(**line._asdict() | {"at": datetime.fromtimestamp(line.at, UTC)}) for line in lines])
