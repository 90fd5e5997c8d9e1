"""Who has used which model, and how much."""

import csv
import time
from collections.abc import Iterable, Sequence

from django.http import HttpResponse
from django.shortcuts import render
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_safe

from controlpanel.accounts.access import Request
from controlpanel.gateway.forms import UsageForm
from controlpanel.gateway.models import Call, Use
from controlpanel.gateway.switchboard import dispatcher
from controlpanel.spreadsheets import as_text_cell

MOST_SHOWN = 50
WHO = {"person": "user__username", "key": "via", "model": "model"}
TIMES = ("waited_seconds", "first_token_seconds", "seconds", "generation_tps")


@require_safe
def usage(request: Request) -> HttpResponse:
    form = UsageForm(request.GET.dict())
    uses, tickets = form.narrow(Use.objects.all(), "day"), dispatcher.tickets()
    tables = {
        "Person": ("user__username", uses.totals("user__username")),
        "Model": ("model", uses.totals("model")[:MOST_SHOWN]),
        "Day": ("day", uses.totals("day").order_by("-day")[:366]),
    }
    context = {
        "form": form,
        "tables": [(title, [row | {"label": row[by]} for row in rows]) for title, (by, rows) in tables.items()],
        "calls": form.narrow(Call.objects.select_related("user"), "at")[:MOST_SHOWN],
        "now": [(ticket, time.monotonic() - ticket.arrived) for ticket in tickets[:MOST_SHOWN]],
        "more_now": max(0, len(tickets) - MOST_SHOWN),
    }
    return render(request, "gateway/usage.html", context)


@require_safe
def days_csv(request: Request) -> HttpResponse:
    uses = UsageForm(request.GET.dict()).narrow(Use.objects.order_by("day", "pk"), "day")
    return _csv(
        "use-by-day.csv",
        ["day", *WHO, *Use.SUMS, "node"],
        uses.values_list("day", *WHO.values(), *Use.SUMS, "node__name"),
    )


@require_safe
def calls_csv(request: Request) -> HttpResponse:
    calls = UsageForm(request.GET.dict()).narrow(Call.objects.order_by("pk"), "at")
    rest = ["route", "outcome", "status", "code", *Call.TOKENS, *TIMES]
    return _csv(
        "requests.csv",
        ["at", *WHO, *rest, "node"],
        calls.values_list("at", *WHO.values(), *rest, "node__name").iterator(),
    )


def _csv(name: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> HttpResponse:
    headers = {"Content-Disposition": content_disposition_header(True, name)}
    response = HttpResponse(content_type="text/csv; charset=utf-8", headers=headers)
    writer = csv.writer(response)
    writer.writerow(headings)
    writer.writerows(map(as_text_cell, row) for row in rows)
    return response
