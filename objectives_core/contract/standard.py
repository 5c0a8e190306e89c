"""Schemas that many objectives share."""

from objectives_core.contract.schema import Completion, Prompt, Schema, Transcript, column


class Pairs(Schema):
    """A prompt with a better and a worse reply."""

    prompt: Prompt = column("conversations", "messages")
    chosen: Completion
    rejected: Completion


class Demonstrations(Schema):
    """What to imitate: a prompt's completion, a conversation's assistant turns, or plain text."""

    prompt: Prompt = column("conversations", "messages")
    completion: Transcript = column("messages", "conversations", "text", in_sums="chosen")
