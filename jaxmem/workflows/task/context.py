"""The context of a task run."""

from jaxmem.rollout.protocols import Task
from jaxmem.tokenization.chat import Chat
from jaxmem.workflows.shared.context import TaskDataContext


class TaskContext(TaskDataContext):
    training_stage_names = ("sft", "grpo")

    def create_train_task(self, chat: Chat | None) -> Task:
        return self.task_loader.create_rollout_task(self.task_splits.train, chat)
