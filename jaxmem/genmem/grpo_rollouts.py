"""GRPO rollouts for each role. The other roles are frozen, and all bank writes are discarded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxmem.agents.stack_planner import MEMORY_ROLE
from jaxmem.config import SHAPED_REWARD_NAME, GRPOConfig
from jaxmem.genmem.agent import GenMemAgent, apply_write, get_proposed_write
from jaxmem.genmem.annotator import LLMAnnotator
from jaxmem.genmem.memory_lookup import MemoryLookupEnv, PrebuiltEnvTask, RolePromptFormat
from jaxmem.genmem.planner_runner import RecallPolicy
from jaxmem.genmem.retriever import SupportText
from jaxmem.genmem.rewards import compute_outcome_reward, compute_process_rewards, is_answer_leak
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.genmem.training_examples import RLExample
from jaxmem.models.decoder import Decoder
from jaxmem.rollout.cast import Cast
from jaxmem.rollout.grpo_rollouts import create_rollout_policy, get_step_problem_indices
from jaxmem.rollout.loop import roll_out
from jaxmem.sid.trie import Trie
from jaxmem.tokenization.chat import Chat
from jaxmem.types import Rollouts
from jaxmem.utils.progress import record_duration


def _select_step_examples(rl_examples: Sequence[RLExample], grpo: GRPOConfig, step: int, seed: int) -> list[RLExample]:
    return [rl_examples[i] for i in get_step_problem_indices(len(rl_examples), grpo, step, seed)]


@dataclass(frozen=True)
class MemoryRolloutFn:
    """Rollouts of the retriever or the evolver. For the retriever, each bank must hold exactly the SIDs of `trie`."""

    prompt_format: RolePromptFormat
    rl_examples: Sequence[RLExample]
    agent: GenMemAgent
    judge: LLMAnnotator | None
    both_correct_bonus: float
    seed: int
    trie: Trie | None = None

    def __call__(self, step: int, model: Decoder) -> Rollouts:
        prompt_format, grpo = self.prompt_format, self.prompt_format.role_config.grpo
        step_examples = _select_step_examples(self.rl_examples, grpo, step, self.seed)
        batch = [rl_example for rl_example in step_examples for _ in range(grpo.group)]
        examples = [rl_example.example for rl_example in batch]
        instances = [example.instance for example in examples]
        trajectories = [rl_example.planner_result.trajectory for rl_example in batch]
        inputs = trajectories if prompt_format.is_evolver else [instance.query for instance in instances]
        envs = [MemoryLookupEnv(prompt_format, inputs[index], example.bank) for index, example in enumerate(examples)]
        policy = create_rollout_policy(model, prompt_format.chat, grpo, prompt_format.rollout_config, self.trie)
        # Start all episodes at once, so that the sampler admits each group together and shares its prompt.
        rollout_config = prompt_format.rollout_config.model_copy(update={"episodes": len(envs)})
        task = PrebuiltEnvTask(envs)
        rollouts = roll_out(policy, task, range(len(envs)), rollout_config, seed=(self.seed, step), replicate_envs=True)
        del policy

        seconds = dict(rollouts.seconds)
        with record_duration(seconds, "reward"):
            rewards = compute_process_rewards(envs, instances, [example.target_sid for example in examples], self.judge)
            scores = self._compute_planner_scores(envs, instances, step)
        for reward, env, score, rl_example in zip(rewards, envs, scores, batch, strict=True):
            failure_reward = min(-rl_example.baseline_score, 0.0)  # The outcome reward of a failed task.
            if env.answer is None:
                reward["outcome"] = failure_reward
            elif prompt_format.is_evolver and is_answer_leak(env.answer, rl_example.example.instance):
                reward |= {"process": 0.0, "outcome": failure_reward}
            elif score is None:
                reward["outcome"] = None
            else:
                reward["outcome"] = compute_outcome_reward(score, rl_example.baseline_score, self.both_correct_bonus)
        episodes = [
            episode if episode.error else replace(episode, rewards=reward)
            for episode, reward in zip(rollouts.episodes, rewards, strict=True)
        ]
        return Rollouts([episodes[i : i + grpo.group] for i in range(0, len(envs), grpo.group)], seconds)

    def _compute_planner_scores(
        self, envs: Sequence[MemoryLookupEnv], instances: Sequence[TaskInstance], step: int
    ) -> list[float | None]:
        """Return the planner's score with each retriever answer, or with each evolver write applied to its bank.

        The planner runs once per distinct pair of task and support text.
        """
        texts = [env.support_text for env in envs]
        if self.prompt_format.is_evolver:
            banks = [apply_write(env.bank, get_proposed_write(env)) for env in envs]
            retrieved = self.agent.retriever.retrieve_supports([instance.query for instance in instances], banks)
            texts = [support.text for support in retrieved]
        distinct_instances = {
            (instance.identity, text): instance
            for instance, text, env in zip(instances, texts, envs, strict=True)
            if env.answer is not None
        }
        # Recall is disabled, so that the score depends only on this episode's text.
        supports = [SupportText(text) for _, text in distinct_instances]
        results = self.agent.planner.run_episodes([*distinct_instances.values()], supports, seed=(self.seed, step, 1))
        scores = {key: result.score for key, result in zip(distinct_instances, results, strict=True)}
        return [scores.get((instance.identity, text)) for instance, text in zip(instances, texts, strict=True)]


@dataclass(frozen=True)
class PlannerRolloutFn:
    """Rollouts of the planner, with support texts from the frozen retriever."""

    chat: Chat
    rl_examples: Sequence[RLExample]
    agent: GenMemAgent
    seed: int

    def __call__(self, step: int, model: Decoder) -> Rollouts:
        planner = self.agent.planner
        grpo = planner.planner_config.grpo
        batch = _select_step_examples(self.rl_examples, grpo, step, self.seed)
        instances = [rl_example.example.instance for rl_example in batch]
        supports = [rl_example.planner_result.support for rl_example in batch]
        banks = [rl_example.example.bank for rl_example in batch]
        task = planner.wrap_with_memex(planner.create_task(instances, supports, enable_recall=True))
        recall_policy = RecallPolicy(self.agent.create_recall_fn(banks), grpo.group)
        planner_policy = create_rollout_policy(model, self.chat, grpo, planner.rollout_config)
        policy = Cast(planner_policy, {MEMORY_ROLE: recall_policy})
        rollout_config = planner.effective_rollout_config
        rollouts = roll_out(policy, task, range(len(batch)), rollout_config, group=grpo.group, seed=(self.seed, step))
        if grpo.channels:
            return rollouts
        # The environment's other rewards are metrics to report, not training signals.
        reward_name = SHAPED_REWARD_NAME if planner.memex_config.enabled else planner.reward_name
        groups = [
            [replace(episode, rewards={reward_name: episode.rewards.get(reward_name)}) for episode in group]
            for group in rollouts.groups
        ]
        return replace(rollouts, groups=groups)
