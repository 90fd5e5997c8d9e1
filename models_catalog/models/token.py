import base64
from typing import TYPE_CHECKING

from django.db import models
from django.utils.crypto import salted_hmac

from controlpanel import environment
from controlpanel.accounts.models import Activity, User

if TYPE_CHECKING:
    from cryptography.fernet import Fernet


def _cipher() -> "Fernet":
    """Its key comes from the panel's secret key, so a copy of the database alone gives nothing away."""
    from cryptography.fernet import Fernet

    return Fernet(base64.urlsafe_b64encode(salted_hmac("llamayard.hub-token", "", algorithm="sha256").digest()))


class HubToken(models.Model):
    """The one row with the team's Hugging Face token."""

    encrypted = models.TextField(editable=False)
    saved_by = models.ForeignKey(User, models.PROTECT, related_name="+")
    saved_at = models.DateTimeField(auto_now=True)

    def __str__(self) -> str:
        return f"the token that {self.saved_by} saved"

    @classmethod
    def keep(cls, token: str, by: User) -> None:
        encrypted = _cipher().encrypt(token.encode()).decode()
        cls.objects.update_or_create(pk=1, defaults={"encrypted": encrypted, "saved_by": by})
        Activity.objects.record(by, "saved the Hub token")

    @classmethod
    def discard(cls, by: User) -> None:
        if cls.objects.all().delete()[0]:
            Activity.objects.record(by, "removed the Hub token")

    @classmethod
    def current(cls) -> str:
        """The saved one, or else the environment's. Empty if there is neither."""
        saved = cls.objects.first()
        return (saved and saved.decrypt()) or cls.from_environment()

    @staticmethod
    def from_environment() -> str:
        return environment.hub_token()

    def decrypt(self) -> str:
        """Empty if the panel's secret key has changed since."""
        from cryptography.fernet import InvalidToken

        try:
            return _cipher().decrypt(self.encrypted).decode()
        except InvalidToken:
            return ""
