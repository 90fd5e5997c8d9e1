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


@router.get("/nodes/{name}", response=shapes.Node, **VIEWER)
def get_node(request: Request, name: NodeName) -> Node:
    return node_called(name)


class NodeChanges(Input):
    address: str = ""
    notes: str = ""
    is_trusted: bool = False


@router.patch("/nodes/{name}", response=shapes.Node, **ADMIN)
def change_node(request: Request, name: NodeName, changes: NodeChanges) -> Node:
    """Only the fields that are given."""
    node = node_called(name)
    form = valid(modelform_factory(Node, fields=DESCRIBED)(model_to_dict(node) | changes.given, instance=node))
    if form.changed_data:
        node.save(update_fields=form.changed_data)
        Activity.objects.record(request.user, "changed the node", node, f"Its {' and '.join(form.changed_data)}.")
    if "is_trusted" in changes.given:
        node.trust(changes.is_trusted, request.user)
    return node_called(name)


class Scan(Input):
    folder: str


@router.post("/nodes/{name}/scan", response={202: shapes.Run}, **ADMIN)
def scan_folder(request: Request, name: NodeName, scan: Scan) -> Any:
    """Put the GGUF models that are already on the node into the catalog."""
    return Status(202, valid(ScanForm({"node": node_called(name).pk, "folder": scan.folder})).start(request.user))


@router.post("/nodes/{name}/demo", response={202: shapes.Run}, **ADMIN)
def start_demo(request: Request, name: NodeName) -> Any:
    return Status(202, demo.start(node_called(name), request.user))


@router.post("/nodes/{name}/strays/{uuid:run}/stop", response={202: shapes.Run}, **ADMIN)
def stop_stray(request: Request, name: NodeName, run: UUID) -> Any:
    node = node_called(name)
    if (stray := node.stray(run)) is None:
        raise Http404("The node does not report that run.")
    Run.objects.stop_stray(node, stray, request.user)
    return Status(202, Run.objects.get(pk=run))
