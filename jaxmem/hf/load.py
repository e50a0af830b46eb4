"""Loading of Hugging Face checkpoints directly into device shards."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
from jax.sharding import Mesh

from jaxmem.distributed.runtime import resolve_compute_dtype
from jaxmem.distributed.sharding import make_mesh
from jaxmem.hf.configs import ConfigFile, is_decoder, read_decoder_config, read_encoder_config
from jaxmem.hf.safetensors_io import SafetensorsReader
from jaxmem.hf.sentence_configs import read_embedder_config, read_reranker_config
from jaxmem.hf.source import resolve_model_directory
from jaxmem.models import decoder_config, encoder
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.models.encoder import Encoder, EncoderConfig
from jaxmem.models.param_specs import Params, ParamSpec, ParamSpecTree
from jaxmem.models.text_encoders import Embedder, Reranker

NUM_READER_THREADS = 4  # Each thread holds one parameter's shard in host memory.
_SID_PARAM_NAMES = ("sid_embed", "sid_head")


def load_model(source: str | Path, dtype: str = "float32", mesh: Mesh | None = None) -> Decoder:
    """Load a Llama, Qwen2, Qwen3 or Qwen3-MoE decoder.

    Args:
        source: A hub name, a Hugging Face model directory or a run directory.
        dtype: The compute dtype: "float32", "bfloat16", or "auto" for bfloat16 where the device supports it.
        mesh: The device mesh. By default, the parameters are sharded over all devices.

    Returns:
        The decoder, including its SID tokens if `source` is a jaxmem export.

    Raises:
        InputError: If the model is missing, damaged or uses an unsupported setting, if `dtype` is invalid, or if the
            mesh does not divide the model's dimensions.
    """
    directory = _locate_decoder(source)
    return _load_decoder(directory, read_decoder_config(directory), resolve_compute_dtype(dtype), mesh or make_mesh())


def validate_decoder_checkpoint(source: str | Path, mesh: Mesh) -> DecoderConfig:
    """Run all of `load_model`'s checks without loading the weights, and return the config."""
    directory = _locate_decoder(source)
    config = read_decoder_config(directory)
    specs = decoder_config.get_param_specs(config, mesh)
    jax.tree.map(lambda spec: spec.get_sharding(mesh), specs)
    _open_checkpoint(directory, specs)
    return config


def load_embedder(source: str | Path, dtype: str = "float32", max_tokens: int | None = None) -> Embedder:
    """Load a sentence-transformers model, or a plain checkpoint, based on BERT, XLM-RoBERTa or a decoder."""
    directory = resolve_model_directory(source, download_weights=False)
    has_decoder, sentence_config = is_decoder(directory), read_embedder_config(directory)
    dtype = resolve_compute_dtype(dtype)
    model: Encoder | Decoder
    if has_decoder:
        config_without_head = replace(read_decoder_config(directory), tie_word_embeddings=True)
        max_positions = ConfigFile(directory / "config.json")["max_position_embeddings"]
        model = _load_decoder(resolve_model_directory(source), config_without_head, dtype, _make_data_parallel_mesh())
    else:
        config = read_encoder_config(directory)
        model = _load_encoder(resolve_model_directory(source), config, dtype)
        max_positions = config.max_positions - config.position_offset
    max_tokens = min(max_tokens or max_positions, sentence_config.max_tokens, max_positions)
    prompts = sentence_config.query_prompt, sentence_config.document_prompt
    return Embedder(model, sentence_config.tokenizer, sentence_config.pooling, max_tokens, *prompts)


def load_reranker(source: str | Path, dtype: str = "float32", max_tokens: int = 512) -> Reranker:
    """Load a BERT or XLM-RoBERTa cross-encoder with one output."""
    directory = resolve_model_directory(source, download_weights=False)
    config, sentence_config = read_encoder_config(directory, is_cross_encoder=True), read_reranker_config(directory)
    model = _load_encoder(resolve_model_directory(source), config, resolve_compute_dtype(dtype))
    max_tokens = min(max_tokens, sentence_config.max_tokens, config.max_positions - config.position_offset)
    return Reranker(model, sentence_config.tokenizer, max_tokens)


def _locate_decoder(source: str | Path) -> Path:
    """Validate config.json before downloading the weights."""
    if not Path(source).expanduser().is_dir():
        read_decoder_config(resolve_model_directory(source, download_weights=False))
    return resolve_model_directory(source)


def _make_data_parallel_mesh() -> Mesh:
    """Replicate the parameters and shard the batch, because frozen encoders are small."""
    return make_mesh(data=-1, fsdp=1)


def _open_checkpoint(directory: Path, specs: ParamSpecTree) -> SafetensorsReader:
    reader = SafetensorsReader(directory)
    stored_specs = {name: subtree for name, subtree in specs.items() if name not in _SID_PARAM_NAMES}
    jax.tree.map(reader.validate_param, stored_specs)
    return reader


def _load_params(directory: Path, specs: ParamSpecTree, mesh: Mesh, dtype: str, first_sid_token_id: int = 0) -> Params:
    reader = _open_checkpoint(directory, specs)

    def load_leaf(path: tuple, spec: ParamSpec) -> jax.Array:
        if path[0].key in _SID_PARAM_NAMES:
            return reader.load_param(spec, mesh, "float32", first_sid_token_id)
        is_matrix = len(spec.shape) > 1 and path[-1].key != "router"
        return reader.load_param(spec, mesh, dtype if is_matrix else "float32")

    with ThreadPoolExecutor(NUM_READER_THREADS) as pool:
        futures = jax.tree.map_with_path(lambda path, spec: pool.submit(load_leaf, path, spec), specs)
    return jax.tree.map(Future.result, futures)


def _load_decoder(directory: Path, config: DecoderConfig, dtype: str, mesh: Mesh) -> Decoder:
    specs = decoder_config.get_param_specs(config, mesh)
    return Decoder(_load_params(directory, specs, mesh, dtype, config.first_sid_token_id), config, mesh, dtype)


def _load_encoder(directory: Path, config: EncoderConfig, dtype: str) -> Encoder:
    mesh = _make_data_parallel_mesh()
    return Encoder(_load_params(directory, encoder.get_param_specs(config, mesh), mesh, dtype), config, mesh, dtype)
