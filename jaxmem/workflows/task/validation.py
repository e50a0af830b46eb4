"""The input checks of a task run, including trial episodes with a mock policy."""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxmem.rollout.failures import raise_if_all_failed
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import ContextOverflowError, Reply, Request, capture_exception
from jaxmem.rollout.teachers import ScriptedPolicy
from jaxmem.tokenization.chat import Chat
from jaxmem.types import Address
from jaxmem.utils.progress import console
from jaxmem.utils.selection import select_from_epochs
from jaxmem.workflows.shared import validation
from jaxmem.workflows.shared.validation import TRIAL_REPLY, TRIAL_ROW_COUNT, get_initial_messages
from jaxmem.workflows.task.context import TaskContext


def validate_task_inputs(context: TaskContext) -> None:
    recipe = context.recipe
    context.task_splits, context.device_mesh  # noqa: B018 (Loading validates them.)
    validation.validate_plugin_signatures(context)
    if not recipe.scratch.layers:
        validation.validate_base_model(context, [recipe.lora])
    _run_trial_episodes(context)
    if teacher_stages := [stage for stage in recipe.stages if stage in ("scratch", "demonstrate")]:
        validation.validate_policy(context, "teacher", teacher_stages[-1])


def _run_trial_episodes(context: TaskContext) -> None:
    """Run and score one turn of a few episodes, with TRIAL_REPLY as the answer."""
    recipe = context.recipe
    chat = None if recipe.scratch.layers else context.chat_format  # A model from scratch has no tokenizer yet.
    policy = _MockPolicy(chat, recipe.rollout.max_context) if chat else ScriptedPolicy(lambda request: TRIAL_REPLY)
    task = context.create_train_task(chat)
    row_indices = select_from_epochs(range(len(task)), range(TRIAL_ROW_COUNT), recipe.seed)
    rollouts = roll_out(policy, task, row_indices, recipe.rollout.model_copy(update={"max_turns": 1}), group=2)
    raise_if_all_failed(rollouts.episodes, f'testing the task on {TRIAL_ROW_COUNT} rows with the reply "{TRIAL_REPLY}"')
    validation.validate_reward_names("grpo", recipe.grpo, rollouts)
    if all(get_initial_messages(first) != get_initial_messages(second) for first, second in rollouts.groups):
        console.print(
            "warning: two episodes of the same row start differently. GRPO compares the episodes of a row "
            "with each other, so the row should determine the problem."
        )


@dataclass(frozen=True)
class _MockPolicy:
    """Renders prompts as a local policy would, and fills each free part of a reply with TRIAL_REPLY."""

    chat: Chat
    max_context: int

    def generate_replies(self, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        return {key: capture_exception(self._generate_reply, request) for key, request in requests.items()}

    def release_conversation(self, conversation: int) -> None:
        """Do nothing: this policy is stateless."""

    def _generate_reply(self, request: Request) -> Reply:
        chat = self.chat
        (tokens,) = chat.tokenizer.encode_escaped([chat.render_messages(request.messages, request.tools)])
        if len(tokens) >= self.max_context:
            raise ContextOverflowError(
                f"the prompt has {len(tokens):,} tokens, so no reply fits rollout.max_context = {self.max_context}"
            )
        text = "" if request.form else TRIAL_REPLY
        for part in request.form:
            if isinstance(part, Address):
                raise ValueError("an Address in Observation.form needs a model with SID tokens")
            text += part if isinstance(part, str) else f"{TRIAL_REPLY}{part.until or ''}"
        return Reply(*chat.parse_reply(text.removesuffix(chat.end_of_turn), bool(request.tools)))
