"""Migration of checkpoints that lack an output head.

Earlier releases followed `tie_word_embeddings` in config.json even if the base model stored a distinct head. Copying
each embedding into the missing head gives the logits that such a checkpoint was trained with.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_EMBEDDING_NAMES = {"head": "embed", "sid_head": "sid_embed"}


def restore_with_heads(restore_fn: Callable[[Any], Any], shapes: Any, metadata: dict[str, Any]) -> Any:
    """Return `restore_fn(shapes)`, with a copy of the embedding for each head that the checkpoint lacks.

    `metadata` is the content of Orbax's `_METADATA` file.
    """
    stored_names = {leaf["key_metadata"][-1]["key"] for leaf in metadata["tree_metadata"].values()}
    names = {jax.tree_util.keystr(path[-1:], simple=True) for path, _ in jax.tree.leaves_with_path(shapes)}
    new_names = names - stored_names
    missing = {head: embed for head, embed in _EMBEDDING_NAMES.items() if head in new_names and embed in stored_names}

    def map_params(function: Callable[[dict], dict], tree: Any) -> Any:
        """Apply `function` to the params, and to each optimizer moment of the same structure."""

        def is_params(node: Any) -> bool:
            return isinstance(node, dict) and any(name in node for name in missing.values())

        return jax.tree.map(lambda node: function(node) if is_params(node) else node, tree, is_leaf=is_params)

    restored = restore_fn(map_params(lambda params: {k: v for k, v in params.items() if k not in missing}, shapes))
    return map_params(lambda params: params | {k: jnp.copy(params[v]) for k, v in missing.items()}, restored)
