"""Creates the frozen policy of a role from a script, a server or a local model."""

from jax.sharding import Mesh

from jaxmem.config import PolicyConfig, Recipe, Sampling
from jaxmem.hf.load import load_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.rollout.local import DEFAULT_PREFIX_GROUP_SIZE, LocalPolicy
from jaxmem.rollout.primary_host import create_primary_host_policy
from jaxmem.rollout.protocols import Policy
from jaxmem.rollout.remote import RemotePolicy
from jaxmem.rollout.teachers import ScriptedPolicy
from jaxmem.runs.plugins import load_plugin_callable
from jaxmem.tokenization.chat import Chat


def create_policy(recipe: Recipe, role: str, mesh: Mesh) -> Policy:
    """Create the policy that the recipe section `role` describes. The default is the model `model.source`."""
    config: PolicyConfig = getattr(recipe, role)
    if config.script:
        return create_primary_host_policy(lambda: ScriptedPolicy(load_plugin_callable(f"{role}.script", config.script)))
    if config.url:
        return create_primary_host_policy(lambda: _connect_remote_policy(config))
    source, rollout = config.source or recipe.model.source, recipe.rollout
    return LocalPolicy(
        load_model(source, recipe.model.dtype, mesh),
        Chat(load_tokenizer(source), rollout.thinking),
        Sampling(temperature=config.temperature),
        rollout if role == "planner" else rollout.model_copy(update={"max_tokens": config.max_tokens}),
        group=DEFAULT_PREFIX_GROUP_SIZE,
    )


def _connect_remote_policy(config: PolicyConfig) -> RemotePolicy:
    policy = RemotePolicy(config)
    policy.check_connection()
    return policy
