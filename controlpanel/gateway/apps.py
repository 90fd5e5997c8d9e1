from django.apps import AppConfig
from django.db.models.signals import post_delete, post_save

from controlpanel import stamp


def _renew_stamp(**signal: object) -> None:
    stamp.renew()


class GatewayConfig(AppConfig):
    name = "controlpanel.gateway"

    def ready(self) -> None:
        for model in ("accounts.User", "accounts.ApiKey", "servers.Profile", "servers.Link"):
            post_save.connect(_renew_stamp, model)
            post_delete.connect(_renew_stamp, model)
