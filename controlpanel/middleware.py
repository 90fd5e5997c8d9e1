from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.utils.deprecation import MiddlewareMixin

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


class PageHeaders(MiddlewareMixin):
    """Pages show text from models, logs and nodes: none of it may run. And no cache may show an old state."""

    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        response.headers.setdefault("Content-Security-Policy", POLICY)
        response.headers.setdefault("Cache-Control", "no-store")
        return response


class ApiUrls(MiddlewareMixin):
    """With a URLconf of its own, the JSON API has errors in JSON, and costs nothing until it is first used."""

    def process_request(self, request: HttpRequest) -> None:
        if request.path_info.startswith("/api/"):
            request.urlconf = "controlpanel.api.urls"

    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        if response.status_code == 405 and request.path_info.startswith("/api/"):
            said = {"detail": f"This route takes {response['Allow']}.", "errors": []}
            return JsonResponse(said, status=405, headers={"Allow": response["Allow"]})
        return response
