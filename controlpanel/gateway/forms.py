import re
from datetime import timedelta
from typing import Any

from django import forms
from django.db import transaction
from django.utils import timezone

from controlpanel.accounts.models import Activity, ApiKey, User
from controlpanel.forms import CountField, LongSelect, ManyTickBoxes, PastedField
from controlpanel.gateway.models import Use
from servers.models import Profile

HOURS_IN = {"h": 1, "d": 24, "w": 7 * 24, "mo": 30 * 24, "y": 365 * 24}


class ExpiryField(forms.DateTimeField):
    def to_python(self, value: Any) -> Any:
        if span := re.fullmatch(r"([0-9]{1,3})\s*(h|d|w|mo|y)[a-z]*", str(value or "").strip().lower()):
            return timezone.now() + timedelta(hours=int(span[1]) * HOURS_IN[span[2]])
        return super().to_python(value)


class LimitField(CountField):
    """Here 2k is 2,000, and 2M a thousand times that."""

    def __init__(self, **options: Any) -> None:
        options["min_value"] = 1
        super().__init__(**options)

    def to_python(self, value: Any) -> int | None:
        if said := re.fullmatch(r"([0-9]{1,9})\s?([km])", str(value).strip().lower()):
            return int(said[1]) * (10**3 if said[2] == "k" else 10**6)
        return super().to_python(value)


class ScopeField(forms.MultipleChoiceField):
    widget = ManyTickBoxes

    def to_python(self, value: Any) -> list[str]:
        choices: Any = self.choices
        spelt = {name.lower(): name for name, _ in choices}
        return list(dict.fromkeys(spelt.get(name.strip().lower(), name) for name in super().to_python(value) or ()))


class KeyForm(forms.ModelForm[ApiKey]):
    """For the Connect page, the Django admin and the terminal."""

    expires_at = ExpiryField(
        label="Expires",
        required=False,
        help_text="A date in UTC such as 2030-01-31, or a span such as 30 days.",
        error_messages={"invalid": "Give a date such as 2030-01-31, or a span such as 30 days."},
    )
    scope = ScopeField(
        label="Models",
        required=False,
        help_text="With none ticked, it may use all, also those that come later.",
        error_messages={"invalid_choice": "There is no profile or alias called %(value)s."},
    )

    class Meta:
        model = ApiKey
        fields = ["name", "expires_at", *ApiKey.LIMITS, "manages", "scope"]
        field_classes = {"name": PastedField} | dict.fromkeys(ApiKey.LIMITS, LimitField)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        names = [name for own, aliases in Profile.objects.values_list("name", "aliases") for name in (own, *aliases)]
        field: Any = self.fields["scope"]
        field.choices = [(name, name) for name in {name.lower(): name for name in names + self.instance.scope}.values()]
        if not self.instance.pk:
            self.fields["name"].label = "Name of a new key"
            self.fields["name"].help_text = "Such as the laptop or agent that will use it."

    def clean_expires_at(self) -> Any:
        moment = self.cleaned_data["expires_at"]
        if moment and moment <= timezone.now() and "expires_at" in self.changed_data:
            raise forms.ValidationError("That is in the past.")
        return moment

    @transaction.atomic
    def issue(self, user: User | None, by: User | None) -> str:
        Activity.objects.record(by, "made the key", self.instance, "; ".join(self.instance.terms))
        return ApiKey.objects.issue(user, **self.cleaned_data)


class UsageForm(forms.Form):
    """What the usage page shows. A value that makes no sense is ignored."""

    days = forms.TypedChoiceField(
        label="Period",
        choices=[(1, "Today"), (7, "7 days"), (30, "30 days"), (365, "A year"), (36500, "All time")],
        coerce=int,
    )
    person = forms.ModelChoiceField(
        User.objects.all(), required=False, empty_label="Everyone", to_field_name="username"
    )
    model = forms.ChoiceField(required=False, widget=LongSelect)

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__({"days": 30} | data)
        used = Use.objects.exclude(model="").values_list("model", flat=True).distinct()
        names = sorted({*used, *Profile.objects.values_list("name", flat=True)}, key=str.lower)
        field: Any = self.fields["model"]
        field.choices = [("", "All models"), *((name, name) for name in names)]
        self.full_clean()

    def narrow(self, rows: Any, day: str) -> Any:
        """`day` is the field that has a row's date or time."""
        data = self.cleaned_data
        midnight = timezone.now().replace(hour=0, minute=0, second=0, microsecond=0)
        first = midnight - timedelta(days=data.get("days", 30) - 1)
        wanted = {f"{day}__gte": first, "user": data.get("person"), "model": data.get("model")}
        return rows.filter(**{lookup: value for lookup, value in wanted.items() if value})
