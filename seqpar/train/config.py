"""The schema of a run. docs/config.md is generated from it."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from seqpar.partition.routes import RouteName

Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(lambda x: [x] if isinstance(x, str) else [] if x is None else x)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Lora(Section):
    rank: PositiveInt = Field(default=16, description="Rank of each adapter.")
    alpha: PositiveFloat = Field(default=32.0, description="An adapter's output is scaled by `alpha / rank`.")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout on an adapter's input.")
    targets: Texts = Field(
        default=[], description="Linear layers to adapt, such as `q_proj`. By default, all in the model's blocks."
    )


class RopeScaling(Section):
    type: Literal["yarn", "linear", "theta"] = Field(
        default="yarn", description="`theta` changes only the base, and keeps any scaling that the model has."
    )
    factor: float = Field(ge=1, description="The model's positions are multiplied by this.")
    theta: PositiveFloat | None = Field(default=None, description="A new base for the rotary frequencies.")

    @model_validator(mode="after")
    def _has_theta(self) -> Self:
        if self.type == "theta" and self.theta is None:
            raise ValueError("model.rope_scaling.type=theta needs model.rope_scaling.theta, the new base. Add it.")
        return self


class Model(Section):
    name: Text = Field(description="A Hugging Face hub name, or a folder with a model.")
    revision: Text | None = Field(default=None, description="A branch, tag or commit on the hub.")
    tokenizer: Text | None = Field(default=None, description="A hub name or folder. By default, the model's own.")
    pretrained: bool = Field(
        default=True, description="`false` starts from random weights; `name` may then be a bare config.json."
    )
    trust_remote_code: bool = Field(default=False, description="Run Python code that comes with the model.")
    lora: Lora | None = Field(default=None, description="Train low-rank adapters on frozen weights.")
    rope_scaling: RopeScaling | None = Field(default=None, description="Extend the model's context.")


class Data(Section):
    files: Texts = Field(
        default=[], description="Paths or globs, one or a list. `stdlib:GLOB` looks in Python's own library."
    )
    dataset: Text | None = Field(default=None, description="Instead of `files`: a Hugging Face dataset or its folder.")
    subset: Text | None = Field(default=None, description="The dataset's configuration, if it has several.")
    split: Text = Field(default="train", description="The dataset's split to train on.")
    text_field: Text = Field(default="text", description="The field that holds a record's plain text.")
    seq_len: int = Field(ge=2, description="Tokens per sequence.")
    eval_files: Texts = Field(default=[], description="Held-out paths or globs.")
    eval_split: Text | None = Field(default=None, description="The dataset's held-out split.")
    eval_fraction: float = Field(default=0.0, ge=0, lt=1, description="Hold out this share of sequences, from the end.")
    cache: Text | None = Field(default=None, description="The folder for tokenised data. By default, `OUTPUT/tokens`.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if not self.files and self.dataset is None:
            raise ValueError("data.files is missing. Add it, or data.dataset.")
        if self.files and self.dataset is not None:
            raise ValueError("data.files and data.dataset are both given. Keep one.")
        if self.dataset is None and (self.subset or self.eval_split or self.split != "train"):
            raise ValueError("data.subset, data.split and data.eval_split need data.dataset. Leave them out.")
        if sum(map(bool, (self.eval_files, self.eval_split, self.eval_fraction))) > 1:
            raise ValueError("data.eval_files, data.eval_split and data.eval_fraction exclude each other. Keep one.")
        return self


class Parallel(Section):
    sp: PositiveInt | None = Field(default=None, description="Ranks per sequence. By default, all of them.")
    ring: PositiveInt | Literal["auto"] = Field(
        default=1, description="Ring members, or `auto`. `sp` = Ulysses x ring."
    )
    overlap: PositiveInt | Literal["auto"] = Field(
        default="auto", description="Head chunks in which the exchange hides behind attention; 1 for no overlap."
    )
    route: Literal["auto"] | RouteName = Field(
        default="auto", description="How attention's tokens travel. `auto` takes the cheapest for each layer and batch."
    )
    engine: Literal["ddp", "fsdp", "deepspeed"] = Field(
        default="ddp", description="What holds the weights and averages the gradients, over all ranks."
    )
    zero_stage: int | None = Field(
        default=None, ge=1, le=3, description="DeepSpeed's ZeRO stage, 1 to 3. By default, the JSON file's, or 2."
    )
    deepspeed_config: Text | None = Field(default=None, description="Your own DeepSpeed JSON file.")
    timeout: float = Field(default=1800.0, ge=1, le=1e6, description="Seconds that a rank waits for a silent peer.")

    @model_validator(mode="after")
    def _fits_engine(self) -> Self:
        if self.engine != "deepspeed" and (self.zero_stage or self.deepspeed_config):
            raise ValueError(
                f"parallel.zero_stage and parallel.deepspeed_config do nothing with parallel.engine={self.engine}. "
                "Use parallel.engine=deepspeed, or set them to null."
            )
        return self


class Train(Section):
    steps: PositiveInt = Field(default=100, description="Optimizer steps.")
    batch_size: PositiveInt = Field(default=1, description="Sequences per optimizer step, over all ranks.")
    micro_batch_size: PositiveInt = Field(default=1, description="Sequences per forward pass of one SP group.")
    lr: NonNegativeFloat = Field(default=1e-4, description="AdamW's peak learning rate.")
    warmup_steps: NonNegativeInt = Field(default=0, description="Steps over which the learning rate rises to `lr`.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant", description="How the learning rate decays after the warm-up."
    )
    min_lr_ratio: float = Field(default=0.0, ge=0, le=1, description="The decay ends at this share of `lr`.")
    betas: tuple[Beta, Beta] = Field(default=(0.9, 0.999), description="AdamW's two averaging factors.")
    eps: PositiveFloat = Field(default=1e-8, description="AdamW's epsilon.")
    weight_decay: NonNegativeFloat = Field(default=0.0, description="AdamW's decay, on matrices only.")
    max_grad_norm: PositiveFloat | None = Field(
        default=1.0, description="Clip gradients to this norm; `null` for no clipping."
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="Sets the order of sequences, dropout and new weights.")
    dtype: Literal["float32", "bfloat16"] = Field(
        default="float32", description="Of the arithmetic. Master weights and gradient sums stay in float32."
    )
    gradient_checkpointing: bool = Field(default=False, description="Makes `memory.checkpoint` at least `layers`.")
    compile: bool = Field(default=False, description="Compile each layer with Inductor. Layers in tiles are left out.")


class Memory(Section):
    save: bool = Field(default=False, description="`parallelize`'s `save_memory`. It sets the keys that are null.")
    tile_loss: PositiveInt | bool | None = Field(
        default=None, description="Make logits for a tile of tokens at a time: true, false or the tokens per tile."
    )
    tile_layers: PositiveInt | bool | None = Field(
        default=None, description="The same for all of a layer but its attention."
    )
    head_chunks: PositiveInt | None = Field(default=None, description="Run attention in this many chunks of heads.")
    checkpoint: Literal["off", "keep_attention", "layers", "two_level", "halves"] | None = Field(
        default=None, description="What is recomputed in backward: `off`, `keep_attention`, `layers` or `two_level`."
    )
    offload: Text | None = Field(default=None, description="Where kept activations wait: `host`, or a folder.")


class Eval(Section):
    every: PositiveInt | None = Field(default=None, description="Steps between evaluations. The last step has one.")
    max_sequences: PositiveInt | None = Field(default=None, description="Evaluate on this many at most.")


class Checkpoint(Section):
    every: PositiveInt | None = Field(
        default=100, description="Steps between checkpoints; `null` saves only on SIGTERM or Ctrl-C."
    )
    keep: PositiveInt = Field(default=2, description="How many of the latest checkpoints stay.")


class Config(Section):
    model: Model
    data: Data
    parallel: Parallel = Parallel()
    train: Train = Train()
    memory: Memory = Memory()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    output: Text = Field(description="The run's folder. All machines of the job must see it.")

    @model_validator(mode="after")
    def _has_held_out_data(self) -> Self:
        if self.eval != Eval() and not (self.data.eval_files or self.data.eval_split or self.data.eval_fraction):
            raise ValueError("eval needs held-out data. Add data.eval_files, data.eval_split or data.eval_fraction.")
        return self

    @property
    def folder(self) -> Path:
        return Path(self.output).expanduser()
