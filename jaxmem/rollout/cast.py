"""Routing of rollout requests to one policy per role."""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxmem.rollout.protocols import Policy, Reply, Request


@dataclass(frozen=True)
class Cast:
    """A policy that routes auxiliary requests (`Observation.aside`) by role, and all others to the main policy.

    A local policy keeps state per conversation, so each role needs a separate instance. They may share weights.

    Args:
        main_policy: The policy whose replies the episodes record.
        auxiliary_policies: The policy for each auxiliary role, by role name.
    """

    main_policy: Policy
    auxiliary_policies: Mapping[str, Policy]

    def generate_replies(self, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        """Answer the pending auxiliary requests or, if there are none, call the main policy."""
        # The main policy waits until no auxiliary request is pending. A conversation with such a request still holds
        # its sequence slot in a local sampler, which would run partly empty or have no slot for waiting requests.
        roles = sorted({request.role for request in requests.values()} - {""})
        if not roles:
            return self.main_policy.generate_replies(requests)
        replies: dict[int, Reply | Exception] = {}
        for role in roles:
            role_requests = {key: request for key, request in requests.items() if request.role == role}
            replies |= self._call_auxiliary_policy(role, role_requests)
        return replies

    def release_conversation(self, conversation_id: int) -> None:
        """Free the conversation's state in every policy."""
        for policy in (self.main_policy, *self.auxiliary_policies.values()):
            policy.release_conversation(conversation_id)

    def _call_auxiliary_policy(self, role: str, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        if role not in self.auxiliary_policies:
            return {key: LookupError(f"Cast has no policy for the role {role!r}") for key in requests}
        replies = self.auxiliary_policies[role].generate_replies(requests)
        for conversation_id in replies:
            self.auxiliary_policies[role].release_conversation(conversation_id)  # Auxiliary requests are single-turn.
        return replies
