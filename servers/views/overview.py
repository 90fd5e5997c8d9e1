from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST, require_safe

from controlpanel.accounts.access import Request, requires
from controlpanel.accounts.models import Role
from controlpanel.errors import Refused
from models_catalog.models import Quant
from servers import attention, demo
from servers.gauges import Gauges
from servers.models import Build, Node, Profile, Run

MOST_RESTING = 5


@require_safe
def overview(request: Request) -> HttpResponse:
    profiles, machines = list(Profile.objects.for_display()), Gauges.of(Node.objects.select_related("status"))
    resting = [profile for profile in profiles if not (profile.run and profile.run.is_live)]
    resting.sort(
        key=lambda profile: profile.run.created_at if profile.run else profile.revision.created_at, reverse=True
    )
    context = {
        "profiles": profiles,
        "attention": attention.items(profiles, machines),
        "live": [profile for profile in profiles if profile.run and profile.run.is_live],
        "resting": resting[:MOST_RESTING],
        "more_resting": len(resting[MOST_RESTING:]),
        "jobs": Run.objects.jobs().live().for_display()[:20],
        "machines": machines,
        "has_build": Build.objects.usable().exists,
        "has_quant": Quant.objects.exists,
    }
    return render(request, "servers/overview.html", context)


@require_POST
@requires(Role.ADMIN)
def start_demo(request: Request, name: str) -> HttpResponse:
    try:
        run = demo.start(get_object_or_404(Node, name=name), request.user)
    except Refused as refusal:
        messages.error(request, str(refusal))
        return redirect("servers:overview")
    return redirect(run.profile or run)
