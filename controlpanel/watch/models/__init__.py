from controlpanel.watch.models.alert import Alert, Delivery, Webhook
from controlpanel.watch.models.cost import Cost
from controlpanel.watch.models.history import Point
from controlpanel.watch.models.memo import Memo

__all__ = ["Alert", "Cost", "Delivery", "Memo", "Point", "Webhook"]
