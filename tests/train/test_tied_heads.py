import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

from jaxmem.train.checkpoints import CheckpointManager
from tests import toy


def build_state(params):
    return {"params": params, "optimiser": optax.ScaleByAdamState(jnp.array(3), params, params)}


@pytest.mark.parametrize("heads", [{"head": "embed", "sid_head": "sid_embed"}, {"sid_head": "sid_embed"}])
def test_missing_heads_are_restored_from_embeddings(tmp_path, heads):
    params = {name: jnp.full((2, 3), 1.0 + index) for index, name in enumerate([*heads.values(), "norm"])}
    with ocp.CheckpointManager(tmp_path) as manager:  # The format of the first release.
        about = ocp.args.JsonSave({"format": 1, "space": None})
        manager.save(3, args=ocp.args.Composite(tree=ocp.args.PyTreeSave(build_state(params)), about=about))
    expected = build_state(params | {head: params[embedding] for head, embedding in heads.items()})
    with CheckpointManager(tmp_path, None) as checkpoints:
        toy.assert_trees_close(checkpoints.restore_latest(expected), expected, 0)
