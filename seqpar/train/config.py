"""The schema of a run. docs/config.md is generated from it."""

import json
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
    model_serializer,
    model_validator,
)

from seqpar.errors import SeqparError
from seqpar.memory.settings import Recompute, bytes_in
from seqpar.partition.routes import RouteName


def read_length(value: Any) -> Any:
    """128k is 128 x 1,024, and 1m is 1,024k."""
    found = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([kKmM])\s*", value) if isinstance(value, str) else None
    if found is None:
        return value
    size = Fraction(found[1]) * (2**10 if found[2] in "kK" else 2**20)
    return int(size) if size.denominator == 1 else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else [] if value is None else value


def _read_size(value: Any) -> int:
    try:
        return bytes_in(value)
    except SeqparError as error:
        raise ValueError(str(error)) from None


def _read_save(value: Any, read: Callable[[Any], Any]) -> Any:
    try:
        return read(value)
    except ValidationError:
        raise ValueError("Use auto, true or false. What a layer keeps is memory.checkpoint.") from None


def _typed(value: Any) -> Any:
    """Options for another library have no schema here to read them by, and the file's scalars arrive as text."""
    if isinstance(value, dict):
        return {name: _typed(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(inner) for inner in value]
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return json.loads(value.lower())
    if isinstance(value, str) and re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return value


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(lambda x: [x] if isinstance(x, str) else [] if x is None else x)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, BeforeValidator(read_length)]
Size = Annotated[int, BeforeValidator(_read_size)]
Tile = Annotated[PositiveInt | bool | None, BeforeValidator(read_length)]
Keywords = Annotated[dict[str, Any], BeforeValidator(lambda x: {} if x is None else _typed(x))]
Renames = Annotated[dict[Text, Text], BeforeValidator(lambda x: {} if x is None else x)]
FileFormat = Literal["text", "json", "csv", "tsv", "parquet", "arrow"]
OptimizerName = Literal[
    "adamw", "adam", "adamax", "nadam", "radam", "sgd", "asgd", "rmsprop", "adagrad", "adadelta", "adafactor",
    "torch_adafactor", "muon", "adamw_8bit",
]  # fmt: skip
ScheduleName = Literal[
    "constant", "linear", "cosine", "constant_with_warmup", "cosine_with_restarts", "cosine_with_min_lr",
    "cosine_warmup_with_min_lr", "polynomial", "inverse_sqrt", "warmup_stable_decay", "StepLR", "MultiStepLR",
    "ConstantLR", "LinearLR", "ExponentialLR", "PolynomialLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts",
    "CyclicLR", "OneCycleLR",
]  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Lora(Section):
    rank: PositiveInt = Field(default=16, description="Rank of each adapter.")
    alpha: PositiveFloat = Field(default=32.0, description="An adapter's output is scaled by `alpha / rank`.")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout on the input of a linear layer's adapter.")
    targets: Texts = Field(
        default=[], description="What to adapt, such as `q_proj` or `experts`. By default, all in the model's blocks."
    )
    modules_to_save: Texts = Field(default=[], description="Modules to train whole, such as `embed_tokens` or `norm`.")
    merge: bool = Field(default=True, description="`false` leaves the merged model out of `final`.")


class RopeScaling(Section):
    type: Literal["yarn", "linear", "llama3", "longrope", "dynamic", "proportional", "theta"] | None = Field(
        default=None,
        description="By default, the type that the model is scaled with, or `yarn`. `theta` changes only the base.",
    )
    factor: float = Field(ge=1, description="The model's positions are multiplied by this.")
    theta: PositiveFloat | None = Field(default=None, description="A new base for the rotary frequencies.")
    original_max_position_embeddings: Annotated[PositiveInt | None, BeforeValidator(read_length)] = Field(
        default=None, description="For `yarn`, `llama3` and `longrope`. By default, the positions before any scaling."
    )
    attention_factor: PositiveFloat | None = Field(default=None, description="For `yarn` and `longrope`.")
    beta_fast: PositiveFloat | None = Field(default=None, description="For `yarn`. By default, 32.")
    beta_slow: PositiveFloat | None = Field(default=None, description="For `yarn`. By default, 1.")
    mscale: PositiveFloat | None = Field(default=None, description="For `yarn`, with `mscale_all_dim`.")
    mscale_all_dim: PositiveFloat | None = Field(default=None, description="For `yarn`, with `mscale`.")
    truncate: bool | None = Field(default=None, description="For `yarn`: round its ramp's ends. By default, true.")
    low_freq_factor: PositiveFloat | None = Field(default=None, description="For `llama3`. By default, 1.")
    high_freq_factor: PositiveFloat | None = Field(default=None, description="For `llama3`. By default, 4.")
    short_factor: list[PositiveFloat] | None = Field(default=None, description="For `longrope`. By default, ones.")
    long_factor: list[PositiveFloat] | None = Field(default=None, description="For `longrope`: one for each frequency.")

    @model_validator(mode="after")
    def _has_theta(self) -> Self:
        if self.type == "theta" and self.theta is None:
            raise ValueError("model.rope_scaling.type=theta needs model.rope_scaling.theta, the new base. Add it.")
        return self


class Model(Section):
    name: Text = Field(description="A Hugging Face hub name, or a folder with a model.")
    revision: Text | None = Field(default=None, description="A branch, tag or commit on the hub.")
    tokenizer: Text | None = Field(default=None, description="A hub name or folder. By default, the model's own.")
    chat_template: Text | None = Field(default=None, description="A Jinja file to use in place of the tokenizer's own.")
    pretrained: bool = Field(
        default=True, description="`false` starts from random weights; `name` may then be a bare config.json."
    )
    trust_remote_code: bool = Field(default=False, description="Run Python code that comes with the model.")
    lora: Lora | None = Field(default=None, description="Train low-rank adapters on frozen weights.")
    rope_scaling: RopeScaling | None = Field(default=None, description="Extend the model's context.")
    config: Keywords = Field(
        default={}, description="Values in place of those in its config.json, such as `{output_router_logits: true}`."
    )
    quantize: Literal["nf4", "int8"] | None = Field(
        default=None, description="Hold the blocks' frozen weights in 4 or 8 bits, through bitsandbytes."
    )
    tower: Literal["frozen", "projector", "trained"] = Field(
        default="frozen",
        description="With images: `trained` lets the vision tower learn, and `projector` only its end.",
    )

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if self.quantize is not None and self.lora is None:
            raise ValueError("model.quantize is for frozen weights, so it needs model.lora. Add model.lora.rank=16.")
        return self


class MixEntry(Section):
    files: Texts = Field(default=[], description="As `data.files`.")
    dataset: Text | None = Field(default=None, description="As `data.dataset`.")
    subset: Text | None = Field(default=None, description="As `data.subset`.")
    split: Text = Field(default="train", description="As `data.split`.")
    weight: PositiveFloat | None = Field(
        default=None, description="Its share of the sequences, against the others' weights. By default, its size."
    )
    format: FileFormat | None = Field(default=None, description="By default, `data.format`.")
    delimiter: Text | None = Field(default=None, description="By default, `data.delimiter`.")
    quotes: bool | None = Field(default=None, description="By default, `data.quotes`.")
    text_field: Text | None = Field(default=None, description="By default, `data.text_field`.")
    fields: Renames | None = Field(default=None, description="By default, `data.fields`.")
    ignore_fields: Texts | None = Field(default=None, description="By default, `data.ignore_fields`.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.files) == (self.dataset is not None):
            raise ValueError("Each entry of data.mix needs files or dataset, and not both.")
        if self.dataset is None and (self.subset or self.split != "train"):
            raise ValueError("In data.mix, subset and split need dataset. Leave them out.")
        return self


class Data(Section):
    files: Texts = Field(
        default=[], description="Paths or globs, one or a list. `stdlib:GLOB` looks in Python's own library."
    )
    dataset: Text | None = Field(default=None, description="Instead of `files`: a Hugging Face dataset or its folder.")
    subset: Text | None = Field(default=None, description="The dataset's configuration, if it has several.")
    split: Text = Field(default="train", description="The dataset's split to train on.")
    mix: Annotated[list[MixEntry], BeforeValidator(lambda x: [] if x is None else x)] = Field(
        default=[], description="Instead of `files`: a list of data sets, with weights."
    )
    format: FileFormat | None = Field(default=None, description="What the files hold. By default, their names tell.")
    delimiter: Text | None = Field(default=None, description="Between a table's cells. By default, the header tells.")
    quotes: bool | None = Field(
        default=None, description="Whether quotes enclose a table's cells, or are text. Needed where both would fit."
    )
    text_field: Text = Field(default="text", description="The field that holds a record's plain text.")
    fields: Renames = Field(default={}, description="Your names for a record's fields, such as `{prompt: question}`.")
    ignore_fields: Texts = Field(default=[], description="Fields of records and messages to take as absent.")
    chats_as_text: bool | None = Field(
        default=None, description="Whether a string that holds messages as JSON is learned as it is, or read as a chat."
    )
    empty_prompts: Literal["refuse", "skip", "learn"] = Field(
        default="refuse", description="What becomes of an answer whose prompt is empty or null."
    )
    as_chat: bool = Field(default=False, description="Put prompts and completions through the chat template too.")
    template_options: Keywords = Field(
        default={}, description="Variables for the chat template, such as `{enable_thinking: false}`."
    )
    special_tokens: Literal["text", "keep"] | None = Field(
        default=None,
        description="`keep` reads a special token's name as that token, and `text` spells it out. By default it is "
        "spelled out, and data that seems to have been through a chat template is refused.",
    )
    media_root: Text | None = Field(
        default=None,
        description="Where the paths of images and videos start. By default, beside the data file, or here.",
    )
    fetch_urls: bool = Field(default=False, description="Download the images and videos that the data names by a URL.")
    image_options: Keywords = Field(
        default={}, description="For the model's image processor, such as `{size: {longest_edge: 1024}}`."
    )
    video_options: Keywords = Field(default={}, description="For its video processor, such as `{fps: 1}`.")
    seq_len: Length = Field(ge=2, description="Tokens per sequence: a number, or one such as `128k` or `1m`.")
    too_long: Literal["truncate", "skip", "refuse", "split"] = Field(
        default="truncate", description="What becomes of a prompt with its answer, or a chat, beyond `seq_len`."
    )
    packing: Literal["in_order", "best_fit"] = Field(
        default="in_order", description="`best_fit` keeps documents whole, and leaves far less padding."
    )
    order: Literal["shuffled", "by_cost"] = Field(
        default="shuffled", description="`by_cost` gives each step sequences whose attention costs about the same."
    )
    eval_files: Texts = Field(default=[], description="Held-out paths or globs.")
    eval_split: Text | None = Field(default=None, description="The dataset's held-out split.")
    eval_fraction: float = Field(default=0.0, ge=0, lt=1, description="Hold out this share of sequences, from the end.")
    cache: Text | None = Field(default=None, description="The folder for tokenised data. By default, `OUTPUT/tokens`.")
    workers: PositiveInt | None = Field(
        default=None, description="Processes that tokenise, or load a rank's images. By default, by the cores."
    )

    @property
    def has_held_out(self) -> bool:
        return bool(self.eval_files or self.eval_split or self.eval_fraction)

    def sets(self) -> list["Data"]:
        """Each data set of the mix, as settings of its own."""
        own = ({name: value for name, value in entry if value is not None and name != "weight"} for entry in self.mix)
        return [self.model_copy(update=settings | {"mix": []}) for settings in own] or [self]

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if not self.files and self.dataset is None and not self.mix:
            raise ValueError("data.files is missing. Add it, or data.dataset, or data.mix.")
        if self.mix and (self.files or self.dataset):
            raise ValueError("data.mix is given beside data.files or data.dataset. Make that an entry of data.mix.")
        if len({entry.weight is None for entry in self.mix}) > 1:
            raise ValueError("Only some entries of data.mix have a weight. Give one to each, or to none.")
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"data.delimiter is {self.delimiter!r:.40}. Use one character.")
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
    ep: PositiveInt = Field(default=1, description="Ranks that share out a layer's experts. It needs `fsdp`.")
    offload_optimizer: bool = Field(
        default=False, description="Keep the master weights, gradients and optimizer in host memory, and step there."
    )
    timeout: float = Field(default=1800.0, ge=1, le=1e6, description="Seconds that a rank waits for a silent peer.")

    @model_validator(mode="after")
    def _fits_engine(self) -> Self:
        if self.engine != "deepspeed" and (self.zero_stage or self.deepspeed_config):
            raise ValueError(
                f"parallel.zero_stage and parallel.deepspeed_config do nothing with parallel.engine={self.engine}. "
                "Use parallel.engine=deepspeed, or set them to null."
            )
        if self.ep > 1 and self.engine != "fsdp":
            raise ValueError(f"parallel.ep does not work with parallel.engine={self.engine}. Use parallel.engine=fsdp.")
        if self.offload_optimizer and self.engine == "ddp":
            raise ValueError("parallel.offload_optimizer needs sharded weights. Use parallel.engine=fsdp or deepspeed.")
        return self


class Train(Section):
    steps: PositiveInt = Field(default=100, description="Optimizer steps.")
    epochs: PositiveFloat | None = Field(default=None, description="Instead of `steps`: passes over the data.")
    batch_size: PositiveInt = Field(default=1, description="Sequences per optimizer step, over all ranks.")
    micro_batch_size: PositiveInt = Field(default=1, description="Sequences per forward pass of one SP group.")
    optimizer: OptimizerName = Field(default="adamw", description="From torch, transformers or bitsandbytes.")
    optimizer_options: Keywords = Field(default={}, description="Its other arguments, such as `{momentum: 0.9}`.")
    lr: NonNegativeFloat = Field(default=1e-4, description="The peak learning rate.")
    tower_lr: NonNegativeFloat | None = Field(
        default=None, description="The peak rate of what `model.tower` trains. By default, `lr`."
    )
    warmup_steps: NonNegativeInt = Field(default=0, description="Steps over which the learning rate rises to `lr`.")
    warmup_ratio: float = Field(default=0.0, ge=0, le=1, description="Instead of `warmup_steps`: a share of the run.")
    schedule: ScheduleName = Field(default="constant", description="How the learning rate decays after the warm-up.")
    schedule_options: Keywords = Field(default={}, description="Its other arguments, such as `{num_decay_steps: 50}`.")
    min_lr_ratio: float = Field(default=0.0, ge=0, le=1, description="The decay ends at this share of `lr`.")
    betas: tuple[Beta, Beta] = Field(default=(0.9, 0.999), description="The optimizer's two averaging factors.")
    eps: PositiveFloat = Field(default=1e-8, description="The optimizer's epsilon.")
    weight_decay: NonNegativeFloat = Field(default=0.0, description="The optimizer's decay, on matrices only.")
    max_grad_norm: PositiveFloat | None = Field(
        default=1.0, description="Clip gradients to this norm; `null` for no clipping."
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="Sets the order of sequences, dropout and new weights.")
    dtype: Literal["float32", "bfloat16"] = Field(
        default="float32", description="Of the arithmetic. Master weights and gradient sums stay in float32."
    )
    gradient_checkpointing: bool = Field(default=False, description="Makes `memory.checkpoint` at least `layers`.")
    compile: bool = Field(default=False, description="Compile each layer with Inductor. Layers in tiles are left out.")
    liger: bool = Field(default=False, description="Use Liger's kernels for norms and MLPs. They need a GPU.")

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.epochs is not None and "steps" in self.model_fields_set:
            raise ValueError("train.steps and train.epochs are both given. Keep one.")
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("train.warmup_steps and train.warmup_ratio are both given. Keep one.")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_steps(self, dump: Any) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name != "steps" or self.epochs is None}


class Dpo(Section):
    beta: PositiveFloat = Field(default=0.1, description="How firmly the model is held to its starting weights.")
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5, description="The share of pairs taken to be wrong.")


class Memory(Section):
    save: Annotated[bool | Literal["auto"], WrapValidator(_read_save)] = Field(
        default=False,
        description="`parallelize`'s `save_memory`: `auto` for the fastest that fits, `true` for the least memory. It "
        "sets the keys that are null.",
    )
    limit: Size | None = Field(
        default=None, description="What `auto` lets a rank use, such as `60GB`. By default, 90% of the device."
    )
    tile_loss: Tile = Field(
        default=None, description="Make logits for a tile of tokens at a time: true, false or the tokens per tile."
    )
    tile_layers: Tile = Field(default=None, description="The same for all of a layer but its attention.")
    head_chunks: PositiveInt | None = Field(default=None, description="Run attention in this many chunks of heads.")
    checkpoint: Recompute | None = Field(
        default=None, description="What a layer keeps: `off`, `keep_attention`, `keep_output`, `layers` or `two_level`."
    )
    offload: Text | None = Field(default=None, description="Where kept activations wait: `host`, or a folder.")

    @model_validator(mode="after")
    def _limit_is_read(self) -> Self:
        if self.limit is not None and self.save != "auto":
            raise ValueError("memory.limit is read only by memory.save: auto. Set that, or memory.limit: null.")
        return self


class Eval(Section):
    every: PositiveInt | None = Field(default=None, description="Steps between evaluations. The last step has one.")
    max_sequences: PositiveInt | None = Field(default=None, description="Evaluate on this many at most.")
    before: bool = Field(default=False, description="Also evaluate before the first step.")
    lengths: Annotated[list[Annotated[Length, Field(ge=2)]], BeforeValidator(_listed)] = Field(
        default=[], description="At the end, and `before`, look for needles in so many tokens, as `seqpar eval` does."
    )
    text: Texts = Field(default=[], description="Plain text for `lengths`. By default, the held-out data.")
    depths: PositiveInt = Field(default=5, description="For `lengths`: places for a needle, from the start to the end.")
    samples: PositiveInt = Field(default=4, description="For `lengths`: passages, each with a needle at every depth.")


class Checkpoint(Section):
    every: PositiveInt | None = Field(
        default=100, description="Steps between checkpoints; `null` saves only on a signal and at the end."
    )
    keep: PositiveInt = Field(default=2, description="How many of the latest checkpoints stay.")
    last: bool = Field(default=True, description="Save the last step too, so that the run can be extended.")


class Wandb(Section):
    project: Text = Field(default="seqpar", description="The project that gets the run.")
    entity: Text | None = Field(default=None, description="A user or team. By default, the one that is logged in.")
    name: Text | None = Field(default=None, description="The run's name. By default, that of the output folder.")
    tags: Texts = Field(default=[], description="Tags for the run.")
    mode: Literal["online", "offline"] | None = Field(default=None, description="By default, `WANDB_MODE` or online.")


class Mlflow(Section):
    tracking_uri: Text | None = Field(default=None, description="A server or store. By default, MLflow's own choice.")
    experiment: Text = Field(default="seqpar", description="The experiment that gets the run. It is made if absent.")
    name: Text | None = Field(default=None, description="The run's name. By default, that of the output folder.")


class Log(Section):
    tensorboard: bool = Field(default=True, description="Write TensorBoard events in `OUTPUT/tensorboard`.")
    wandb: Wandb | None = Field(default=None, description="Report to Weights & Biases. `{}` takes the defaults.")
    mlflow: Mlflow | None = Field(default=None, description="Report to MLflow. `{}` takes the defaults.")


class Config(Section):
    model: Model
    data: Data
    parallel: Parallel = Parallel()
    train: Train = Train()
    dpo: Dpo | None = Field(default=None, description="Train on preference pairs. `{}` takes the defaults.")
    memory: Memory = Memory()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()
    output: Text = Field(description="The run's folder. All machines of the job must see it.")

    @model_validator(mode="after")
    def _has_held_out_data(self) -> Self:
        if not self.eval.lengths and any(
            getattr(self.eval, x) != getattr(Eval(), x) for x in ("text", "depths", "samples")
        ):
            raise ValueError("eval.text, eval.depths and eval.samples are read only beside eval.lengths. Add it.")
        has_own_text = self.eval.text and self.eval.every is self.eval.max_sequences is None
        if self.eval != Eval() and not (self.data.has_held_out or has_own_text):
            raise ValueError("eval needs held-out data. Add data.eval_files, data.eval_split or data.eval_fraction.")
        return self

    @model_validator(mode="after")
    def _keeps_pairs_whole(self) -> Self:
        if self.dpo is not None and self.data.too_long == "split":
            raise ValueError("data.too_long=split would part a pair's answers from its prompt. Use truncate or skip.")
        return self

    @model_validator(mode="after")
    def _trains_the_tower(self) -> Self:
        if self.train.tower_lr is not None and self.model.tower == "frozen":
            raise ValueError("train.tower_lr does nothing while the tower is frozen. Set model.tower=trained.")
        if self.train.tower_lr is not None and not self.train.lr:
            raise ValueError("train.tower_lr follows the schedule of train.lr, which is 0. Raise train.lr.")
        return self

    @property
    def folder(self) -> Path:
        return Path(self.output).expanduser()
