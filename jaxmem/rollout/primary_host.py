"""Runs a remote or scripted policy on host 0 only and broadcasts its replies, so each request is sent once."""

from collections.abc import Callable, Mapping

from jaxmem.distributed import hosts
from jaxmem.rollout.episode import RemoteHostError, format_error
from jaxmem.rollout.protocols import ContextOverflowError, Policy, Reply, Request


def create_primary_host_policy(create_policy: Callable[[], Policy]) -> Policy:
    """Create a device-free policy on host 0 only, so that its concurrency limit applies to all hosts together."""
    policy = create_policy() if hosts.get_process_index() == 0 else None
    return policy if policy is not None and hosts.get_process_count() == 1 else _BroadcastPolicy(policy)


class _BroadcastPolicy:
    def __init__(self, policy: Policy | None) -> None:
        self._policy = policy

    def generate_replies(self, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        def generate_on_primary() -> dict[int, Reply | tuple[bool, str]]:
            assert self._policy is not None
            return {key: _serialize_reply(reply) for key, reply in self._policy.generate_replies(requests).items()}

        replies = hosts.run_on_primary(generate_on_primary, Reply)
        return {key: _deserialize_reply(reply) for key, reply in replies.items()}

    def release_conversation(self, conversation_id: int) -> None:
        if self._policy:
            self._policy.release_conversation(conversation_id)


def _serialize_reply(reply: Reply | Exception) -> Reply | tuple[bool, str]:
    """Encode an exception as (is context overflow, message), which can be sent between hosts."""
    if isinstance(reply, ContextOverflowError):
        return True, str(reply)
    return (False, format_error(reply)) if isinstance(reply, Exception) else reply


def _deserialize_reply(reply: Reply | tuple[bool, str]) -> Reply | Exception:
    if isinstance(reply, Reply):
        return reply
    is_context_overflow, text = reply
    return ContextOverflowError(text) if is_context_overflow else RemoteHostError(text)
