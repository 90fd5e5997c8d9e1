import functools
import json

from django.test import Client


class Script:
    """Calls the JSON API in this process. Like a real one, it has no cookie and no CSRF token."""

    def __init__(self, key):
        self.key = key
        self.client = Client(enforce_csrf_checks=True, headers={"Authorization": f"Bearer {key}"})

    def call(self, method, path, body=None):
        content = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body)
        return self.client.generic(method, f"/api/v1{path}", content, "application/json")

    get, post, put, patch, delete = (
        functools.partialmethod(lambda self, *args: self.call(*args), method)
        for method in ("GET", "POST", "PUT", "PATCH", "DELETE")
    )
