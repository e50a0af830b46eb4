"""The rollout loop. Policy and environments alternate in synchronous steps, so results do not depend on timing."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait

from jaxmem.config import Rollout
from jaxmem.distributed import hosts
from jaxmem.distributed.preemption import raise_if_preempted
from jaxmem.rollout.episode import EpisodeRunner, PolicyResult
from jaxmem.rollout.protocols import Policy, Reply, Request, Task
from jaxmem.types import Address, Episode, Message, Rollouts, Segment, Text
from jaxmem.utils.progress import record_duration


def roll_out(
    policy: Policy,
    task: Task,
    problems: Sequence[int],
    settings: Rollout = Rollout(),
    *,
    group: int = 1,
    seed: Sequence[int] = (0,),
    on_progress: Callable[[int], None] = lambda finished_count: None,
    replicate_envs: bool = False,
) -> Rollouts:
    """Run and score `group` episodes for each problem.

    Each environment runs on one host. The policy of every host receives all requests, and every host returns all
    episodes.

    Args:
        policy: Generates the replies.
        task: Creates the environments and scores the finished episodes.
        problems: Indices of the task's problems.
        settings: Limits on turns, concurrent episodes and environment time.
        group: The number of episodes per problem.
        seed: Determines the sampling seed of every turn.
        on_progress: Called after each step with the number of finished episodes.
        replicate_envs: Run every environment on every host.

    Returns:
        One group of episodes per problem. An episode that raised or timed out has an `error` and no rewards.
    """
    host_count = 1 if replicate_envs else hosts.get_process_count()
    host_index = 0 if replicate_envs else hosts.get_process_index()
    queued = deque(enumerate(problems))
    active_ids: set[int] = set()
    local_runners: dict[int, EpisodeRunner] = {}
    requests: dict[int, Request] = {}
    policy_results: dict[int, PolicyResult] = {}
    episodes: dict[int, Episode] = {}
    seconds: dict[str, float] = {}
    try:
        while queued or active_ids:
            while queued and (not active_ids or len(active_ids) + group <= settings.episodes):
                index, problem = queued.popleft()
                for conversation_id in range(index * group, (index + 1) * group):
                    active_ids.add(conversation_id)
                    policy_results[conversation_id] = None
                    if conversation_id % host_count == host_index:
                        episode_seed = [*seed, conversation_id]
                        local_runners[conversation_id] = EpisodeRunner(task, problem, settings.max_turns, episode_seed)

            with record_duration(seconds, "environment"):
                outcomes = _step_environments(local_runners, policy_results, settings.timeout)
                if host_count > 1:
                    outcomes = hosts.all_gather_dict(outcomes, Request, Text, Address, Episode, Segment)
            # Check before using the outcomes: the signal may have killed an environment's subprocess.
            raise_if_preempted()
            for conversation_id in policy_results:
                if isinstance(outcome := outcomes[conversation_id], Request):
                    requests[conversation_id] = outcome
                else:
                    episodes[conversation_id] = outcome
                    active_ids.remove(conversation_id)
                    if conversation_id in local_runners:
                        local_runners.pop(conversation_id).close()
                    policy.release_conversation(conversation_id)
            on_progress(len(episodes))

            with record_duration(seconds, "sample"):
                policy_results = dict(policy.generate_replies(requests)) if requests else {}
            for conversation_id in policy_results:
                del requests[conversation_id]
    finally:
        for runner in local_runners.values():
            runner.close()
        for conversation_id in active_ids:
            policy.release_conversation(conversation_id)
    groups = [[episodes[index * group + member] for member in range(group)] for index in range(len(problems))]
    return Rollouts(groups, seconds)


def _step_environments(
    runners: Mapping[int, EpisodeRunner], results: Mapping[int, PolicyResult], timeout: float
) -> dict[int, Request | Episode]:
    """Pass each runner its policy result, if any, and return its next request or its finished episode."""
    futures = {key: runners[key].submit_result(result) for key, result in results.items() if key in runners}
    pending = set(futures.values())
    # The timeout restarts as long as any environment finishes, because they may be queued for one judge.
    while (progress := wait(pending, timeout)).done:
        pending = progress.not_done
    error = f"the environment took more than rollout.timeout = {timeout:g} seconds"
    return {
        key: runners[key].build_episode(error) if future in pending else future.result()
        for key, future in futures.items()
    }


def ask(policy: Policy, messages: Sequence[Message], seed: int = 0) -> Reply:
    """Generate one reply outside any episode, for example from a judge.

    Args:
        policy: Generates the reply.
        messages: The conversation so far.
        seed: The sampling seed, below 2**31.

    Returns:
        The policy's reply.

    Raises:
        Exception: The error that the policy returned for the request, such as ContextOverflowError.
    """
    try:
        reply = policy.generate_replies({-1: Request(messages, seed=seed)})[-1]
    finally:
        policy.release_conversation(-1)
    if isinstance(reply, Exception):
        raise reply
    return reply
