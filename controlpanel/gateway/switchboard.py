"""The gateway's state. There is one web process, and so one of each."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from django.utils import timezone

from controlpanel.gateway import bulletin
from controlpanel.gateway.allowances import Allowances
from controlpanel.gateway.database import in_background
from controlpanel.gateway.directory import Directory
from controlpanel.gateway.dispatcher import Dispatcher
from controlpanel.gateway.ledger import Ledger
from controlpanel.gateway.links import Links
from controlpanel.gateway.lookout import Lookout
from controlpanel.gateway.models import Use
from controlpanel.gateway.steward import Steward
from controlpanel.gateway.upstream import Upstream


def _learn(directory: Directory) -> None:
    links.learn(directory)
    dispatcher.learn(directory)


dispatcher = Dispatcher()
lookout = Lookout(_learn)
links = Links(lookout)
upstream = Upstream(links)
allowances = Allowances()
ledger = Ledger()


@asynccontextmanager
async def running() -> AsyncIterator[None]:
    allowances.recall(await in_background(lambda: list(Use.objects.spent_on(timezone.now().date()))))
    duties = (Steward(dispatcher, lookout).run(), ledger.run(), bulletin.keep_posting(dispatcher))
    chores = list(map(asyncio.create_task, duties))
    try:
        yield
    finally:
        for chore in chores:
            chore.cancel()
        links.close()
        await upstream.close()
        await ledger.write()
