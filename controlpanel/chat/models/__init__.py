from controlpanel.chat.models.conversation import Conversation
from controlpanel.chat.models.message import Attachment, Message
from controlpanel.chat.models.prompt import Prompt

__all__ = ["Attachment", "Conversation", "Message", "Prompt"]
