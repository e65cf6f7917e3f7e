"""The tables. Read them freely; change them only through the functions of `django_durable`."""

from django_durable.models.approval import Approval, Approver
from django_durable.models.broadcast import Broadcast, Subscriber
from django_durable.models.buffered_signal import BufferedSignal, SignalReceipt
from django_durable.models.checkpoint import Checkpoint
from django_durable.models.chunk import ChunkBatch as ChunkBatch
from django_durable.models.event import Event
from django_durable.models.run import Run
from django_durable.models.schedule import Schedule
from django_durable.models.set_aside import SetAside
from django_durable.models.signal_waiter import SignalWaiter
from django_durable.models.tally import Tally as Tally
from django_durable.models.turn import Turn as Turn
from django_durable.models.webhook import Delivery as Delivery
from django_durable.models.webhook import Webhook
from django_durable.models.worker import Worker as Worker

__all__ = [
    "Approval",
    "Approver",
    "Broadcast",
    "BufferedSignal",
    "Checkpoint",
    "Event",
    "Run",
    "Schedule",
    "SetAside",
    "SignalReceipt",
    "SignalWaiter",
    "Subscriber",
    "Webhook",
]
