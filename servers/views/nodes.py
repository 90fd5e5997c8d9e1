from uuid import UUID

from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST, require_safe

from controlpanel.accounts.access import Request, requires
from controlpanel.accounts.models import Role
from servers.gauges import Gauges
from servers.models import Node, Run


@require_safe
def nodes(request: Request) -> HttpResponse:
    return render(request, "servers/nodes.html", {"machines": Gauges.of(Node.objects.select_related("status"))})


@require_safe
def node(request: Request, name: str) -> HttpResponse:
    found = get_object_or_404(Node.objects.select_related("status"), name=name)
    context = {"node": found, "machine": Gauges.of([found], history=True)[0], "runs": found.runs.for_display()[:10]}
    return render(request, "servers/node.html", context)


@require_POST
@requires(Role.ADMIN)
def stop_stray(request: Request, name: str, pk: UUID) -> HttpResponse:
    found = get_object_or_404(Node, name=name)
    if (stray := found.stray(pk)) is None:
        raise Http404("The node no longer reports that run.")
    Run.objects.stop_stray(found, stray, request.user)
    return redirect(found)
