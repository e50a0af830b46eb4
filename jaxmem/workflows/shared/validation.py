"""Checks of models, policies and user code that run before the first stage."""

from collections.abc import Iterable
from inspect import signature
from itertools import takewhile

from jaxmem.config import GRPOConfig, LoRAConfig
from jaxmem.config.loading import POLICY_ROLES
from jaxmem.errors import InputError
from jaxmem.hf.load import validate_decoder_checkpoint
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.decoder_config import DecoderConfig, get_param_specs
from jaxmem.models.lora_spec import LoRASpec
from jaxmem.models.quantization import Quantizer
from jaxmem.runs.context import RunContext
from jaxmem.runs.plugins import load_plugin_callable
from jaxmem.tokenization.chat import Chat
from jaxmem.types import Episode, Message, Rollouts

# A task is tested with a fixed reply on several rows, because a single failure may be transient.
TRIAL_ROW_COUNT = 4
TRIAL_REPLY = "0"
PLUGIN_PARAMETERS = {
    "task.env": ("row",),
    "task.reward": ("row", "messages"),
    **{f"{role}.script": ("request",) for role in POLICY_ROLES},
}


def validate_base_model(context: RunContext, lora_configs: Iterable[LoRAConfig]) -> None:
    """Validate `model.source`, its tokenizer and chat template, and that it can be trained with `lora_configs`."""
    config = validate_decoder_checkpoint(context.recipe.model.source, context.device_mesh)
    directory = context.base_model_directory
    if config.sid_space:
        raise InputError(f"model.source: {directory} already has SID tokens; start from its base model")
    if (size := context.text_tokenizer.vocab_size) > config.vocab_size:
        raise InputError(f"{directory}: the tokenizer has more tokens ({size}) than the model's {config.vocab_size}")
    context.chat_format  # noqa: B018 (Loading it renders the chat template.)
    _validate_trainable(context, config, lora_configs)


def validate_policy(context: RunContext, role: str, last_stage: str, lora_config: LoRAConfig | None = None) -> None:
    """Validate the role's local model, or send its server one request unless `last_stage` has finished.

    Pass `lora_config` if the role's local model is trained.
    """
    policy_config = getattr(context.recipe, role)
    if policy_config.source:
        config = validate_decoder_checkpoint(policy_config.source, context.device_mesh)
        Chat(load_tokenizer(policy_config.source))
        if lora_config is not None:
            _validate_trainable(context, config, [lora_config])
    if policy_config.url and context.run_directory.get_stage_results(last_stage) is None:
        context.create_policy(role)


def _validate_trainable(context: RunContext, config: DecoderConfig, lora_configs: Iterable[LoRAConfig]) -> None:
    for lora_config in lora_configs:
        if lora_config.rank:
            LoRASpec.from_config(lora_config, bool(config.moe))
    if quantizer := Quantizer.from_config(context.recipe.quantise):
        quantizer.validate_group_size(get_param_specs(config, context.device_mesh)["layers"])


def validate_plugin_signatures(context: RunContext) -> None:
    for key, parameters in PLUGIN_PARAMETERS.items():
        section, name = key.split(".")
        if path := getattr(getattr(context.recipe, section), name):
            try:
                signature(load_plugin_callable(key, path)).bind(*parameters)
            except TypeError as error:
                raise InputError(f"{key} = {path!r} is called with ({', '.join(parameters)}): {error}") from error


def validate_reward_names(section: str, grpo: GRPOConfig, rollouts: Rollouts) -> None:
    """Raise InputError if `<section>.channels` names a reward that no fully scored episode has."""
    rewards = [episode.rewards for episode in rollouts.episodes if None not in episode.rewards.values()]
    reward_names = {name for episode_rewards in rewards for name in episode_rewards}
    for name in grpo.channels:
        if reward_names and name not in reward_names:
            raise InputError(f"{section}.channels.{name}: the task's rewards are {', '.join(rollouts.reward_names)}")


def get_initial_messages(episode: Episode) -> list[Message]:
    return list(takewhile(lambda message: message["role"] != "assistant", episode.messages))
