from typing import Any
from uuid import UUID

from django.forms import model_to_dict, modelform_factory
from django.http import Http404
from django.shortcuts import get_object_or_404
from ninja import Router, Status
from ninja.pagination import paginate

from controlpanel.accounts.access import Request
from controlpanel.accounts.models import Activity
from controlpanel.api import shapes
from controlpanel.api.base import ADMIN, VIEWER, Input, NodeName, Pages, valid
from servers import demo
from servers.forms import ScanForm
from servers.models import Node, Run

DESCRIBED = ["address", "notes"]

router = Router(tags=["Nodes"])


def node_called(name: str) -> Node:
    return get_object_or_404(Node.objects.select_related("status"), name=name)


@router.get("/nodes", response=list[shapes.Node], **VIEWER)
@paginate(Pages)
def list_nodes(request: Request) -> Any:
    return Node.objects.select_related("status")


@router.get("/nodes/{node}", response=shapes.Node, **VIEWER)
def get_node(request: Request, node: NodeName) -> Node:
    return node_called(node)


class NodeChanges(Input):
    address: str = ""
    notes: str = ""
    is_trusted: bool = False


@router.patch("/nodes/{node}", response=shapes.Node, **ADMIN)
def change_node(request: Request, node: NodeName, changes: NodeChanges) -> Node:
    """Only the fields that are given."""
    found = node_called(node)
    form = valid(modelform_factory(Node, fields=DESCRIBED)(model_to_dict(found) | changes.given, instance=found))
    if form.changed_data:
        found.save(update_fields=form.changed_data)
        Activity.objects.record(request.user, "changed the node", found, f"Its {' and '.join(form.changed_data)}.")
    if "is_trusted" in changes.given:
        found.trust(changes.is_trusted, request.user)
    return node_called(node)


class Scan(Input):
    folder: str


@router.post("/nodes/{node}/scan", response={202: shapes.Run}, **ADMIN)
def scan_folder(request: Request, node: NodeName, scan: Scan) -> Any:
    """Put the GGUF models that are already on the node into the catalog."""
    return Status(202, valid(ScanForm({"node": node_called(node).pk, "folder": scan.folder})).start(request.user))


@router.post("/nodes/{node}/demo", response={202: shapes.Run}, **ADMIN)
def start_demo(request: Request, node: NodeName) -> Any:
    return Status(202, demo.start(node_called(node), request.user))


@router.post("/nodes/{node}/strays/{uuid:run_id}/stop", response={202: shapes.Run}, **ADMIN)
def stop_stray(request: Request, node: NodeName, run_id: UUID) -> Any:
    found = node_called(node)
    if (stray := found.stray(run_id)) is None:
        raise Http404("The node does not report that run.")
    Run.objects.stop_stray(found, stray, request.user)
    return Status(202, Run.objects.get(pk=run_id))
