from datetime import datetime
from typing import Any

from ninja import Router, Schema
from ninja.pagination import paginate
from pydantic import Field

from controlpanel.accounts import models
from controlpanel.accounts.access import Request
from controlpanel.api.base import VIEWER, Pages
from controlpanel.api.shapes import Named

router = Router(tags=["Team"])


class Person(Schema):
    username: str
    role: models.Role


@router.get("/me", response=Person, **VIEWER)
def get_me(request: Request) -> models.User:
    """Whose key this is."""
    return request.user


class Activity(Schema):
    id: int
    at: datetime
    user: Named | None
    via: str = Field(description="Empty: a page")
    verb: str
    subject: str
    detail: str


@router.get("/activity", response=list[Activity], **VIEWER)
@paginate(Pages)
def list_activity(request: Request) -> Any:
    """Who changed, started or stopped what. The newest come first."""
    return models.Activity.objects.select_related("user")
