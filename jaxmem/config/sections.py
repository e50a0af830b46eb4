"""Recipe sections that all workflows use. An attribute's docstring is its entry in the key reference."""

from typing import Annotated, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

MAX_BEAMS = 4096

DtypeName = Literal["auto", "float32", "bfloat16"]
ProperFraction = Annotated[float, Field(ge=0, lt=1)]
Ablation = Literal["frozen", "tfidf", "dense", "greedy", "no_memory_rl", "no_planner_rl", "react"]
RematPolicy = bool | Literal["attention", "offload"]
ProjectionName = Literal["q", "k", "v", "out", "gate", "up", "down"]


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class ColumnsConfig(ConfigSection):
    """Column names in the experience and query tables."""

    id: str = "id"
    """Column with an experience's unique ID."""
    text: str = "text"
    """Column with an experience's text."""
    description: str = "description"
    """Column with an experience's short summary."""
    query: str = "query"
    """Column with a query's text."""
    experience_id: str = "experience_id"
    """Column with the ID of the experience that answers a query."""
    trajectory: str = "trajectory"
    """Column with a recorded run of a query's task."""


class LimitsConfig(ConfigSection):
    """Maximum row counts of task tables. Rows are sampled by `seed`."""

    train: NonNegativeInt = 0
    """Maximum number of training rows. 0 uses all."""
    dev: NonNegativeInt = 0
    """Maximum number of dev rows. 0 uses all."""
    test: NonNegativeInt = 0
    """Maximum number of test rows. 0 uses all."""
    stream: NonNegativeInt = 0
    """Maximum number of stream rows. 0 uses all."""
    runs: NonNegativeInt = 0
    """Maximum number of recorded runs. 0 uses all."""


class DataConfig(ConfigSection):
    """Input tables and splits."""

    experiences: str = ""
    """Table of experiences. Required for retrieval."""
    train: str = ""
    """Table of training queries or task rows. A task needs this or `task.rows`."""
    dev: str = ""
    """Table of validation queries or task rows."""
    test: str = ""
    """Table of test queries or task rows. It is only scored."""
    general: str = ""
    """Table of `text`, with an optional `prompt`, that is mixed into alignment."""
    runs: str = ""
    """Table of recorded runs that GenMem distills into experiences."""
    stream: str = ""
    """Table of tasks on which a GenMem bank evolves."""
    dev_share: ProperFraction = 0.1
    """Fraction of `data.train` that is held out when `data.dev` is not set."""
    overlap: Literal["refuse", "drop", "allow"] = "refuse"
    """Action when a held-out task is also the source of a bank entry."""
    limits: LimitsConfig = LimitsConfig()
    columns: ColumnsConfig = ColumnsConfig()


class ModelConfig(ConfigSection):
    """The language model."""

    source: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Hub name or local directory of the base model."""
    dtype: DtypeName = "auto"
    """Matmul dtype. `auto` is bfloat16 on accelerators and on CPUs with AVX-512 BF16."""
    pool_after: NonNegativeInt = 0
    """Retrieval only: keep this many layers and mean-pool them. 0, LoRA and `align.fit_head = 0` keep all."""
    max_query_tokens: PositiveInt = 512
    """The model reads at most this many tokens of a query."""
    max_text_tokens: PositiveInt = 1024
    """The model reads at most this many tokens of an experience or trajectory."""


class EmbedderConfig(ConfigSection):
    """The frozen text encoder."""

    source: str = "sentence-transformers/all-MiniLM-L6-v2"
    """Hub name or local directory of the encoder."""
    dtype: DtypeName = "float32"
    """Matmul dtype of the encoder."""
    instruction: str | None = None
    """Prefix of each experience. Default: a built-in instruction, or the encoder's own document prompt."""
    max_tokens: Annotated[int, Field(ge=8)] = 1024
    """The encoder reads at most this many tokens of a text."""


class CodebookConfig(ConfigSection):
    """Residual k-means, which assigns SIDs."""

    levels: tuple[PositiveInt, ...] = (48, 16, 8, 8)
    """Codes per level; their product must be below 2^26. For retrieval, `[]` selects them by bank size."""
    weight: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Weight of the cosine term in the distance: 0 is Euclidean, 1 is spherical."""
    iterations: PositiveInt = 20
    """Maximum Lloyd iterations per restart."""
    restarts: PositiveInt = 1
    """k-means runs per level. The one with the lowest total distance is kept."""
    max_points_per_centre: PositiveInt | None = None
    """Fit each level on a sample of this many rows per centroid. By default all rows are used."""
    collisions: Literal["separate", "merge"] = "separate"
    """Give colliding experiences the nearest free SIDs (`separate`), or one shared entry (`merge`)."""


class MeshConfig(ConfigSection):
    """Device mesh. One axis may be -1, which takes the remaining devices."""

    data: int = 1
    """Size of the data-parallel axis, along which parameters are replicated."""
    fsdp: int = -1
    """Size of the axis that shards the batch, parameters and optimizer state."""
    expert: int = 1
    """Size of the expert-parallel axis. A dense model uses it as more `fsdp`."""
    tensor: int = 1
    """Size of the axis that shards heads, MLP width and vocabulary."""


class TrainConfig(ConfigSection):
    """Settings shared by the SFT and GRPO trainers."""

    top_layers: NonNegativeInt = 0
    """Train only this many top layers, the final norm and the SID output rows. 0 trains all parameters."""
    row_length: PositiveInt = 2048
    """Tokens per packed sequence. It grows to fit the longest example."""
    microbatch_rows: PositiveInt = 4
    """Packed sequences per device in one microbatch. Gradients accumulate over microbatches."""
    remat: RematPolicy = True
    """Saved activations: layer inputs (`true`; `offload` on the host), plus `attention`, plus projections (`false`)."""
    offload_optimiser: bool = False
    """Keep Adam's moments in host memory between updates."""
    checkpoint_every: PositiveInt = 100
    """Steps between checkpoints."""
    checkpoint_minutes: PositiveFloat = 15.0
    """Maximum minutes between checkpoints."""
    episodes_every: PositiveInt = 10
    """GRPO steps between saved sample episodes."""
    profile: tuple[PositiveInt, ...] = ()
    """Steps of each training stage to trace, such as `[3, 4]`."""


class QuantizationConfig(ConfigSection):
    """Weight-only quantization of the layer matrices."""

    bits: Literal[0, 4, 8] = 0
    """Bits per weight. 0 disables quantization."""
    group: PositiveInt = 128
    """Number of inputs that share one scale."""
    training: bool = True
    """Use quantization-aware training. If false, only GRPO's rollouts are quantized."""


class LoRAConfig(ConfigSection):
    """Low-rank adapters."""

    rank: NonNegativeInt = 0
    """Adapter rank. 0 disables LoRA. It cannot be combined with `train.top_layers`."""
    alpha: PositiveFloat = 32.0
    """Adapter outputs are scaled by `alpha / rank`."""
    targets: Annotated[tuple[ProjectionName, ...], Field(min_length=1)] = get_args(ProjectionName)
    """Projections that get an adapter."""


class OptimizerConfig(ConfigSection):
    """AdamW with linear warmup and cosine decay."""

    learning_rate: PositiveFloat = 1e-5
    """Peak learning rate."""
    warmup: ProperFraction = 0.05
    """Fraction of the steps used for warmup."""
    final_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Final learning rate, as a fraction of the peak."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay, applied only to the layer matrices."""
    max_gradient_norm: PositiveFloat = 1.0
    """Gradients are clipped to this global norm."""
    beta1: ProperFraction = 0.9
    """Decay rate of Adam's first moment."""
    beta2: ProperFraction = 0.99
    """Decay rate of Adam's second moment."""


class AlignTasksConfig(ConfigSection):
    """Loss weight per example of each alignment task, independent of length. 0 omits the task."""

    query_to_sid: NonNegativeFloat = 1.0
    """Weight of generating a SID from a query."""
    trajectory_to_sid: NonNegativeFloat = 1.0
    """Weight of generating a SID from a trajectory."""
    experience_to_sid: NonNegativeFloat = 1.0
    """Weight of generating a SID from its experience."""
    sid_to_experience: NonNegativeFloat = 1.0
    """Weight of generating an experience from its SID."""
    sid_to_description: NonNegativeFloat = 1.0
    """Weight of generating a description from its SID."""

    @model_validator(mode="after")
    def _validate_sid_task_weights(self) -> Self:
        if not self.query_to_sid + self.experience_to_sid:
            raise ValueError("align.tasks.query_to_sid and experience_to_sid cannot both be 0")
        return self


class AlignConfig(OptimizerConfig):
    """Alignment, which teaches the model the SIDs of the bank."""

    epochs: PositiveInt = 3
    """Passes over the examples."""
    max_steps: NonNegativeInt = 0
    """Maximum number of steps. 0 is unlimited."""
    max_examples: NonNegativeInt = 0
    """Maximum number of experiences, and of queries, sampled by `seed`. 0 is unlimited."""
    rows: PositiveInt = 8
    """Packed sequences per step, over all devices."""
    normalise: Literal["trie", "level", "vocabulary"] = "vocabulary"
    """Softmax support of a SID token: the `vocabulary`, its `level`, or the codes that the `trie` allows."""
    fit_head: NonNegativeInt = 0
    """First fit the SID output rows by regression on at most this many examples. Needs `level` or `trie`."""
    synthetic: NonNegativeInt = 0
    """Minimum queries per experience. Missing ones are spans of its text."""
    general: ProperFraction = 0.15
    """Fraction of the examples that comes from `data.general`, if that is set."""
    tasks: AlignTasksConfig = AlignTasksConfig()

    @model_validator(mode="after")
    def _validate_fit_head(self) -> Self:
        if self.fit_head and self.normalise == "vocabulary":
            raise ValueError(f'align.normalise = "vocabulary" needs align.fit_head = 0, got {self.fit_head}')
        return self


class TeachConfig(ConfigSection):
    """Incremental alignment for entries added after the bank was built. Other settings come from `align`."""

    epochs: PositiveInt = 1
    """Passes over the examples."""
    replay: NonNegativeInt = 4000
    """Number of examples of earlier entries that are mixed in."""


class GRPOConfig(OptimizerConfig):
    """Group relative policy optimization."""

    learning_rate: PositiveFloat = 3e-6
    """Peak learning rate."""
    steps: NonNegativeInt = 150
    """Number of steps. Each samples new episodes."""
    prompts: PositiveInt = 16
    """Problems per step."""
    group: Annotated[int, Field(ge=2)] = 8
    """Episodes per problem."""
    temperature: PositiveFloat = 1.0
    """Sampling temperature of the rollouts."""
    top_k: NonNegativeInt = 0
    """Sample among the k most probable tokens. 0 disables it."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling threshold. 1 disables it."""
    channels: dict[str, float] = {}
    """Weight by reward name, as `channels.NAME`. Other rewards are only logged. By default all have weight 1."""
    standardise: bool = True
    """Divide advantages by their group's standard deviation."""
    flat_groups: Literal["keep", "drop"] = "keep"
    """Whether zero-variance groups count in the loss."""
    normalise: Literal["sequence", "token", "constant"] = "sequence"
    """Average the loss per `sequence`, per `token`, or over episodes x `rollout.max_tokens` (`constant`)."""
    clip: PositiveFloat = 0.2
    """The probability ratio is clipped below at `1 - clip`."""
    clip_high: PositiveFloat | None = None
    """The probability ratio is clipped above at `1 + clip_high`. Defaults to `clip`."""
    kl: NonNegativeFloat = 0.04
    """Coefficient of the KL penalty. 0 also skips the reference model."""
    importance_cap: NonNegativeFloat = 2.0
    """Maximum importance weight for the trainer/sampler mismatch. 0 disables the weights."""
    epochs: PositiveInt = 1
    """Passes over a step's episodes."""
    minibatches: PositiveInt = 1
    """Updates per pass, each on whole groups."""

    @model_validator(mode="after")
    def _validate_updates(self) -> Self:
        if self.minibatches > self.prompts:
            raise ValueError(f"grpo.minibatches = {self.minibatches} must not exceed grpo.prompts = {self.prompts}")
        if 0 < self.importance_cap < 1:
            raise ValueError(
                f"grpo.importance_cap must be 0 (no importance weights) or at least 1, got {self.importance_cap}"
            )
        return self

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # A static jit argument must be hashable, but `channels` is a dict.


class SFTConfig(OptimizerConfig):
    """Supervised fine-tuning on a teacher's episodes."""

    epochs: PositiveInt = 1
    """Passes over the examples."""
    rows: PositiveInt = 8
    """Packed sequences per step, over all devices."""
    min_reward: float | None = None
    """Omit episodes whose rewards sum to less than this."""


class Remote(ConfigSection):
    """Settings of a model behind an OpenAI-compatible server."""

    url: str = ""
    """Base URL of the server, such as `http://127.0.0.1:8000/v1`."""
    model: str = ""
    """Model name on the server."""
    api_key_variable: str = ""
    """Environment variable that holds the API key. No other key is ever sent."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature."""
    max_tokens: PositiveInt = 1024
    """Maximum tokens per reply."""
    extra_body: dict[str, JsonValue] = {}
    """Additional fields of each request's JSON body, as `extra_body.KEY`."""
    concurrency: PositiveInt = 16
    """Maximum concurrent requests."""
    retries: NonNegativeInt = 5
    """Retries per failed request."""
    timeout: PositiveFloat = 120.0
    """Timeout of one request, in seconds."""


class Sampling(ConfigSection):
    """Token sampling settings."""

    temperature: NonNegativeFloat = 1.0
    """Sampling temperature. 0 is greedy decoding."""
    top_k: NonNegativeInt = 0
    """Sample among the k most probable tokens. 0 disables it."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling threshold, applied after `top_k`. 1 disables it."""


class Rollout(ConfigSection):
    """Limits and concurrency of episodes."""

    max_turns: PositiveInt = 16
    """Maximum replies per episode. With `suite.name`, the default is 1000."""
    max_tokens: PositiveInt = 256
    """Maximum tokens per reply."""
    max_context: PositiveInt = 8192
    """Maximum tokens per context. Keep it within the model's context window."""
    thinking: bool = False
    """Value of the chat template's `enable_thinking`."""
    append_only: bool = False
    """Keep earlier turns as they were sampled, even if the chat template would rewrite them."""
    timeout: PositiveFloat = 300.0
    """If no environment finishes a call for this many seconds, the pending episodes fail."""
    episodes: PositiveInt = 512
    """Maximum concurrent episodes. With ALFWorld, the default is 64."""
    lanes: NonNegativeInt = 0
    """Maximum cached sequences per device. 0 selects 64 on a CPU and 256 elsewhere, or fewer to fit memory."""


class PolicyConfig(Remote):
    """The policy of a role that is not trained: a server (`url`), a function or a local model."""

    script: str = ""
    """Function that acts as the policy, as `file.py:name` or `package.module:name`."""
    source: str = ""
    """Hub name or local directory of a model that runs on the local devices."""

    @property
    def is_configured(self) -> bool:
        return bool(self.url or self.script or self.source)

    @model_validator(mode="after")
    def _validate_single_backend(self) -> Self:
        if len(backends := [key for key in ("url", "script", "source") if getattr(self, key)]) > 1:
            role = type(self).__name__.removesuffix("Config").lower()
            raise ValueError(f"a {role} takes only one of url, script and source, got {' and '.join(backends)}")
        return self


class TeacherConfig(PolicyConfig):
    """The teacher, which writes demonstrations."""

    episodes: PositiveInt = 1000
    """Number of demonstration episodes."""


class TaskConfig(ConfigSection):
    """A user-defined task. Code is named as `file.py:name` or `package.module:name`."""

    env: str = ""
    """Environment factory, called as `env(row)`. This or `task.reward` makes the recipe a task."""
    reward: str = ""
    """Reward function, called as `reward(row, messages)`."""
    rows: str = ""
    """Row generator, called as `rows(split)`, in place of tables."""
    prompt: str = "prompt"
    """Column with the prompt. Without `task.env`, it is asked in a single turn."""
    system: str = ""
    """System message, used without `task.env`."""
    columns: tuple[str, ...] = ()
    """Additional columns that every row must have."""

    @property
    def is_configured(self) -> bool:
        return bool(self.env or self.reward)


class ExportConfig(ConfigSection):
    """The run's Hugging Face export."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    """Dtype of the exported weights."""


class SearchConfig(ConfigSection):
    """Search over the bank."""

    dtype: DtypeName = "auto"
    """Matmul dtype of search. In float32, batching cannot change a ranking."""
    reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """Hub name or local directory of a cross-encoder. Empty disables reranking."""
    unanswerable: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Assumed fraction of queries without a relevant entry, used to calibrate probabilities."""
    rerank_depth: PositiveInt = 50
    """Candidates that are reranked per query. GenMem's retriever reranks all of its beams."""
    rerank_max_tokens: Annotated[int, Field(ge=8)] = 512
    """Maximum tokens of a query and text pair."""


class EvaluateConfig(ConfigSection):
    """Evaluation on held-out data."""

    beams: Annotated[int, Field(ge=50, le=MAX_BEAMS)] = 50
    """Beam width. At least 50, for Hit@50."""
    max_dev_queries: PositiveInt = 2000
    """A larger dev set is sampled down to this size. The test set is always scored whole."""
    tuning_steps: NonNegativeInt = 250
    """Maximum training steps of the fine-tuned embedder baseline. 0 omits the baseline."""
    tune_again: bool = False
    """Also train the fine-tuned baseline after the bank has been modified."""
    temperature: NonNegativeFloat = 0.0
    """Sampling temperature of evaluation episodes."""
    ablations: tuple[Ablation, ...] = get_args(Ablation)
    """GenMem ablations to evaluate."""
    probe: bool = False
    """Run GenMem's symbolic probe, which gives the planner SIDs without their texts."""
