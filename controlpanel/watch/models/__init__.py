from controlpanel.watch.models.alert import Alert, Delivery, Webhook
from controlpanel.watch.models.cost import Cost, Memo
from controlpanel.watch.models.history import Point

__all__ = ["Alert", "Cost", "Delivery", "Memo", "Point", "Webhook"]
