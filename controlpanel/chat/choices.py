"""The profiles as a chat offers them. There may be a thousand, so none is loaded whole."""

from typing import NamedTuple

from django.db.models import OuterRef, Subquery
from django.utils import timezone

from controlpanel.llama.settings import Settings
from controlpanel.protocol import State
from servers.models import LIVE, UNKNOWN, Node, Profile, Run


class Choice(NamedTuple):
    pk: int
    name: str
    state: str
    starts_on_demand: bool
    takes_requests: bool
    is_default: bool
    context: int | None

    def __str__(self) -> str:
        if self.state == State.RUNNING:
            return self.name
        is_on_call = self.starts_on_demand and self.state == State.STOPPED
        return f"{self.name} ({'starts on demand' if is_on_call else self.state})"


def choices(only: Profile | None = None) -> list[Choice]:
    online = set(Node.objects.filter(status__online_until__gt=timezone.now()).values_list("pk", flat=True))
    runs = Run.objects.live().filter(**{"profile": only} if only else {}).order_by("created_at")
    live = {row[0]: row[1:] for row in runs.values_list("profile", "node", "stop_requested_at", "context_per_request")}
    last_state = Subquery(Run.objects.filter(profile=OuterRef("pk")).values("state")[:1])
    profiles = Profile.objects.filter(**{"pk": only.pk} if only else {}).annotate(last_state=last_state)
    fields = ("pk", "name", "mode", "is_default", "last_state", "current__values", "current__quant__trained_context")
    found = []
    for pk, name, mode, is_default, state, values, trained in profiles.values_list(*fields):
        node, stopped_at, context = live.get(pk, (None, None, None))
        is_live, on_demand = state in LIVE, mode != Profile.Mode.MANUAL
        if is_live:
            state = UNKNOWN if node not in online else State.STOPPING if stopped_at else state
        context = context or Settings.model_validate(values or {}).context_per_request(trained)
        found.append(
            Choice(
                pk,
                name,
                state or State.STOPPED,
                on_demand,
                on_demand or (is_live and not stopped_at),
                is_default,
                context,
            )
        )
    return found
