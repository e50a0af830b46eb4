"""The scratch stage: creates a small untrained model whose tokenizer is trained on the teacher's episodes."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from jaxmem.config import Recipe
from jaxmem.hf.scratch import TURN_PATTERN, write_scratch_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.rollout.failures import raise_if_all_failed
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.teachers import TokenizingPolicy
from jaxmem.tokenization.chat import Chat
from jaxmem.tokenization.phrases import find_common_phrases
from jaxmem.utils.selection import select_from_epochs
from jaxmem.workflows.shared.weights import ScratchResults
from jaxmem.workflows.task.context import TaskContext

# Memex's budget is in tokens, so the teacher's episodes depend on the tokenizer. Each round therefore uses a
# tokenizer trained on the previous round. The first round uses a byte-level vocabulary.
EPISODES_PER_ROUND = (16, 32, 256)

Conversation = list[tuple[str, str]]  # The role and text of each turn.


def run_scratch_stage(context: TaskContext) -> ScratchResults:
    conversations: list[Conversation] = []
    for episode_count in EPISODES_PER_ROUND:
        with TemporaryDirectory() as temporary_directory:
            model_directory = Path(temporary_directory) / "model"
            _write_model(context.recipe, model_directory, conversations)
            conversations = _collect_conversations(context, Chat(load_tokenizer(model_directory)), episode_count)
    return {"weights": _write_model(context.recipe, context.run_directory.scratch_model_directory, conversations)}


def _write_model(recipe: Recipe, directory: Path, conversations: Sequence[Conversation]) -> int:
    # Only phrases in the model's input become single tokens. It generates its output, such as tool calls, word by word.
    phrases = find_common_phrases([[text for role, text in turns if role != "assistant"] for turns in conversations])
    texts = (text for turns in conversations for _, text in turns)
    return write_scratch_model(directory, texts, recipe.scratch, recipe.seed, phrases, use_copy_init=True)


def _collect_conversations(context: TaskContext, chat: Chat, episode_count: int) -> list[Conversation]:
    """Run the teacher, and return the turns of each error-free episode as the chat template renders them."""
    recipe, task = context.recipe, context.create_train_task(chat)
    rollout_config = recipe.rollout.model_copy(update={"max_context": 2**31})
    teacher = TokenizingPolicy(context.create_policy("teacher"), chat, rollout_config)
    row_indices = select_from_epochs(range(len(task)), range(episode_count), recipe.seed)
    episodes = roll_out(teacher, task, row_indices, rollout_config, seed=(recipe.seed, episode_count, 5)).episodes
    raise_if_all_failed(episodes, "the teacher")
    decode = chat.tokenizer.decode_escaped
    segment_texts = ([decode(s.tokens.tolist()) for s in episode.segments] for episode in episodes if not episode.error)
    return [[turn for text in texts for turn in TURN_PATTERN.findall(text)] for texts in segment_texts]
