"""The private names of TRL that seqpar uses. Tested with TRL 1.20. Importing this file does not import TRL."""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

VERSIONS = ">=1.20,<1.21"

# Methods of the trainers.
SCORE = "_generate_and_score_completions"
GENERATE = "_generate"
REWARDS = "_calculate_rewards"
PRECOMPUTE = "_precompute_ref_logps"
PREPARE_INPUTS = "_prepare_inputs"
PREPARE_DATASET = "_prepare_dataset"
LOSS = "_compute_loss"
HIDDEN_STATES = "_get_last_hidden_state"
# The method of a dataset that TRL asks where to keep what it has computed first.
CACHE_PATH = "_get_cache_file_path"
# Attributes with an entry for each row that is being generated.
PER_ROW = "environments", "_batch_environments", "_sync_tool_dicts", "_async_tool_dicts", "_tool_dicts"
# With any of these, a rank calls the model's generate as often as its own rows need.
OWN_TURNS = "tools", "environments", "environment_factory", "rollout_func"
# The rows of the latest generation, as deques by name.
LOGS = "_logs"
# What reward functions have asked to log, as lists by name.
PENDING_LOGS = "_pending_extra_logs", "_pending_metrics"
# Not empty where the distillation trainer asks each environment for a reward.
LOGGED_ENVIRONMENTS = "_env_reward_types"
# The function that GRPO and RLOO import to cut a generation into passes.
INTO_PASSES = "split_tensor_dict"
# Settings of GRPO.
ENTROPY_BONUS = "entropy_coef", "use_adaptive_entropy"
# A module and a name in it.
DIVERGENCE = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"
TILE_WIDTHS = (
    ("trl.trainer.utils", "_CHUNKED_LOGPROB_CHUNK_SIZE"),
    ("trl.kernels.chunked_divergence", "VOCAB_CHUNK_SIZE"),
)
_GIVEN = "_seqpar_generation_batch_size_was_given"


def is_from_trl(trainer: object) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def generates(trainer: object) -> bool:
    return hasattr(trainer, SCORE)


def tensor_parallel_group(trainer: object) -> Any:
    """Return the process group of this rank's colocated vLLM engine, or None if it spans no other rank."""
    return getattr(getattr(trainer, "vllm_generation", None), "tp_group", None)


def modules_with(trainer: object, name: str, function: Callable[..., Any]) -> Iterator[ModuleType]:
    """Those of the trainer's classes that have imported `function` as `name`."""
    return (module for module in modules_naming(trainer, name) if vars(module)[name] is function)


def modules_naming(trainer: object, name: str) -> list[ModuleType]:
    modules = {sys.modules.get(kind.__module__) for kind in type(trainer).__mro__}
    return [module for module in modules if module is not None and name in vars(module)]


def passes_taken(trainer: Any) -> int:
    return trainer._step


def note_given_sizes(config: type) -> None:
    """A config derives generation_batch_size from steps_per_generation or the reverse, and forgets which it did."""
    stock = vars(config)["__post_init__"]

    @wraps(stock)
    def noting(self: Any) -> None:
        vars(self)[_GIVEN] = self.generation_batch_size is not None
        stock(self)

    config.__post_init__ = noting  # type: ignore[attr-defined]


def was_given_batch_size(args: object) -> bool | None:
    """None for a config that was made before `note_given_sizes`."""
    return vars(args).get(_GIVEN)
