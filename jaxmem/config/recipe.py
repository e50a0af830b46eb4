"""The recipe model, its default stages, and validation across sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from jaxmem.config import genmem, sections
from jaxmem.config.memex import SHAPED_REWARD_NAME, MemexSettings
from jaxmem.config.sections import ConfigSection
from jaxmem.config.suite import Suite

WorkflowKind = Literal["retrieval", "task", "genmem"]

RETRIEVAL_STAGES = ("embed", "bank", "align", "grpo", "export", "evaluate")
TASK_STAGES = ("scratch", "demonstrate", "sft", "grpo", "export", "evaluate")
RL_STAGES = ("retriever_rl", "evolver_rl", "planner_rl")
GENMEM_STAGES = (
    *("cold_start", "scratch", "embed", "bank", "align", "demonstrate", "midtrain"),
    *(*RL_STAGES, "export", "evolve", "evaluate"),
)


class Recipe(ConfigSection):
    """A complete, validated recipe."""

    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seed of the data split, codebook, new parameters, data order and sampling."""
    method: Literal["", "genmem"] = ""
    """`genmem` selects the GenMem workflow, in which `lora` and `grpo` are set per role."""
    stages: tuple[str, ...] = RETRIEVAL_STAGES
    """Stages to run; by default all of the workflow's. Optional and trailing stages may be omitted."""
    data: sections.DataConfig = sections.DataConfig()
    task: sections.TaskConfig = sections.TaskConfig()
    suite: Suite = Suite()
    model: sections.ModelConfig = sections.ModelConfig()
    embedder: sections.EmbedderConfig = sections.EmbedderConfig()
    codebook: sections.CodebookConfig = sections.CodebookConfig()
    mesh: sections.MeshConfig = sections.MeshConfig()
    train: sections.TrainConfig = sections.TrainConfig()
    quantise: sections.QuantizationConfig = sections.QuantizationConfig()
    lora: sections.LoRAConfig = sections.LoRAConfig()
    align: sections.AlignConfig = sections.AlignConfig()
    teach: sections.TeachConfig = sections.TeachConfig()
    rollout: sections.Rollout = sections.Rollout()
    teacher: sections.TeacherConfig = sections.TeacherConfig()
    sft: sections.SFTConfig = sections.SFTConfig()
    grpo: sections.GRPOConfig = sections.GRPOConfig()
    export: sections.ExportConfig = sections.ExportConfig()
    search: sections.SearchConfig = sections.SearchConfig()
    evaluate: sections.EvaluateConfig = sections.EvaluateConfig()
    scratch: genmem.ScratchConfig = genmem.ScratchConfig()
    memex: MemexSettings = MemexSettings()
    cold_start: genmem.ColdStartConfig = genmem.ColdStartConfig()
    practice: genmem.PracticeConfig = genmem.PracticeConfig()
    midtrain: genmem.MidtrainConfig = genmem.MidtrainConfig()
    reward: genmem.RewardConfig = genmem.RewardConfig()
    retriever: genmem.RetrieverConfig = genmem.RetrieverConfig()
    evolver: genmem.MemoryRoleConfig = genmem.MemoryRoleConfig()
    planner: genmem.Planner = genmem.Planner()
    judge: genmem.JudgeConfig = genmem.JudgeConfig()
    evolve: genmem.EvolveConfig = genmem.EvolveConfig()

    @property
    def workflow_kind(self) -> WorkflowKind:
        return "genmem" if self.method else "task" if self.task.is_configured or self.suite.name else "retrieval"

    @property
    def effective_pool_after(self) -> int:
        """`model.pool_after`, or 0 with LoRA (which needs the unmodified base) or without a fitted head."""
        return self.model.pool_after if self.align.fit_head and not self.lora.rank else 0

    @property
    def task_grpo(self) -> sections.GRPOConfig:
        """`grpo` for a task. With Memex, only the shaped reward is trained by default: it includes the task's."""
        is_shaped = self.memex.enabled and not self.grpo.channels
        return self.grpo.model_copy(update={"channels": {SHAPED_REWARD_NAME: 1.0}}) if is_shaped else self.grpo

    @model_validator(mode="before")
    @classmethod
    def _set_default_stages(cls, settings: dict[str, Any]) -> dict[str, Any]:
        def is_set(section: str, *keys: str) -> bool:
            return any(dict(settings.get(section, {})).get(key) for key in keys)

        if is_set("suite", "name"):
            # A suite has its own step limit, and each running ALFWorld game takes 34 MB of disk.
            episode_limit = {"episodes": 64} if dict(settings["suite"])["name"] == "alfworld" else {}
            settings = settings | {"rollout": {"max_turns": 1000} | episode_limit | dict(settings.get("rollout", {}))}
        if scratch := is_set("scratch", "layers"):
            settings = settings | {"model": {"source": ""} | dict(settings.get("model", {}))}
        if settings.get("method"):
            is_omitted = {"scratch": not scratch, "planner_rl": is_set("planner", "url", "script")}
            return {"stages": [name for name in GENMEM_STAGES if not is_omitted.get(name)]} | settings
        if is_set("task", "env", "reward") or is_set("suite", "name"):
            has_teacher = is_set("teacher", "script", "url", "source")
            return {"stages": TASK_STAGES[0 if scratch else 1 if has_teacher else 3 :]} | settings
        return settings

    @model_validator(mode="before")
    @classmethod
    def _enable_configured_memex(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {"memex": {"enabled": True} | dict(settings["memex"])} if settings.get("memex") else settings

    @model_validator(mode="after")
    def _validate_stage_order(self) -> Self:
        order, optional_groups, optional_text = {
            "retrieval": (RETRIEVAL_STAGES, ["grpo"], "grpo"),
            "task": (TASK_STAGES, ["scratch", "grpo", "demonstrate sft"], "scratch, either the next two or grpo,"),
            "genmem": (GENMEM_STAGES, ["scratch", *RL_STAGES], "scratch, those that end in _rl,"),
        }[self.workflow_kind]
        omitted = [names for group in optional_groups if not set(names := group.split()) & set(self.stages)]
        expected = tuple(name for name in order if not any(name in names for names in omitted))
        if not self.stages or self.stages != expected[: len(self.stages)] or self.stages[0] == "export":
            raise ValueError(
                f"stages must be {', '.join(order)} in that order; "
                f"{optional_text} and trailing stages may be omitted; got {list(self.stages)}"
            )
        return self

    @model_validator(mode="after")
    def _validate_compatibility(self) -> Self:
        if self.lora.rank and self.train.top_layers:
            raise ValueError(f"lora.rank = {self.lora.rank} needs train.top_layers = 0, got {self.train.top_layers}")
        roles = (self.retriever, self.evolver, self.planner) if self.workflow_kind == "genmem" else ()
        if self.quantise.bits and self.quantise.training and any(section.lora.rank for section in (self, *roles)):
            raise ValueError(f"LoRA with quantise.bits = {self.quantise.bits} needs quantise.training = false")
        if not self.task.is_configured and self.task != sections.TaskConfig():
            raise ValueError("a task needs task.env or task.reward")
        if self.task.is_configured and self.suite.name:
            raise ValueError(f"suite.name = {self.suite.name!r} defines the task; remove the task section")
        if self.workflow_kind != "retrieval" and (self.model.pool_after or not self.codebook.levels):
            raise ValueError("model.pool_after and codebook.levels = [] apply only to retrieval recipes")
        if self.memex.enabled and self.workflow_kind == "retrieval":
            raise ValueError("memex needs suite.name, task.env or task.reward")
        if self.memex.enabled and self.memex.baselines and self.workflow_kind == "genmem":
            raise ValueError('memex.baselines is not available with method = "genmem"')
        if self.workflow_kind == "retrieval" and set(self.grpo.channels) - {"sid"}:
            raise ValueError(f"grpo.channels: retrieval has only the reward sid, got {list(self.grpo.channels)}")
        genmem_keys = [f"data.{key}" for key in ("runs", "stream") if getattr(self.data, key)]
        genmem_keys += [
            name for name, section in self if type(section).__module__ == genmem.__name__ and section != type(section)()
        ]
        genmem_keys = [name for name in genmem_keys if (name, self.workflow_kind) != ("scratch", "task")]
        if genmem_keys and self.workflow_kind != "genmem":
            raise ValueError(f'{genmem_keys[0]} needs method = "genmem"')
        return self

    @model_validator(mode="after")
    def _validate_teacher(self, info: ValidationInfo) -> Self:
        stage = next((name for name in ("cold_start", "demonstrate") if name in self.stages), None)
        if stage and not (self.teacher.is_configured or (info.context or {}).get("allow_missing_teacher")):
            raise ValueError(f"the {stage} stage needs teacher.script or teacher.url, or else teacher.source")
        return self

    @model_validator(mode="after")
    def _validate_model_source(self) -> Self:
        layers, width, source = self.scratch.layers, self.scratch.width, self.model.source
        if self.workflow_kind != "retrieval" and bool(layers) == bool(source):
            raise ValueError(f"set exactly one of model.source ({source!r}) and scratch.layers ({layers})")
        if bool(layers) != ("scratch" in self.stages) and self.stages != ("cold_start",):
            raise ValueError(f"stages must include scratch if and only if scratch.layers > 0, got {layers}")
        if layers and self.quantise.bits and width % self.quantise.group:
            raise ValueError(f"quantise.group = {self.quantise.group} does not divide scratch.width = {width}")
        if layers and self.workflow_kind == "task" and (self.lora.rank or not self.teacher.is_configured):
            raise ValueError("a model from scratch needs a teacher, and lora.rank = 0")
        return self

    @model_validator(mode="after")
    def _validate_genmem_roles(self) -> Self:
        if self.workflow_kind != "genmem":
            return self
        planner = self.planner
        if not (self.task.is_configured or self.suite.name):
            raise ValueError('method = "genmem" needs suite.name, task.env or task.reward')
        if self.lora.rank or self.grpo != sections.GRPOConfig():
            raise ValueError("set lora and grpo by role, as retriever.lora, evolver.grpo or planner.grpo")
        if self.scratch.layers and not (planner.taught or planner.is_configured):
            raise ValueError("a model from scratch cannot plan unless planner.taught = true")
        if planner.taught and planner.is_configured:
            raise ValueError("planner.taught is for the shared model: remove planner.url, script and source")
        if "planner_rl" in self.stages and (planner.url or planner.script):
            raise ValueError("the planner_rl stage needs a local planner")
        if self.evolve.drift and not (self.task.rows or self.suite.name == "runbooks"):
            raise ValueError("evolve.drift needs generated rows: task.rows, or the runbooks suite")
        for role in ("retriever", "evolver"):
            if unknown := set(getattr(self, role).grpo.channels) - {"process", "outcome"}:
                raise ValueError(f"{role}.grpo.channels: the rewards are process and outcome, got {sorted(unknown)}")
        return self
