"""Generating and rewarding. A group's ranks each generate a share of its rows, and then all hold every row."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from trl.trainer.utils import is_async_callable

from seqpar._compat import trl as private
from seqpar._runtime.agreement import Summary, agree, share
from seqpar._runtime.changes import Changes
from seqpar._runtime.randomness import draw_seed, seeded, stream_checksums
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.integrations.groups import GroupAccelerator
from seqpar.mesh import Mesh
from seqpar.models.parallelize import parallel_model_in
from seqpar.partition.spans import spans, split_evenly
from seqpar.trl.long_prompts import generate_together


def count_by_groups(args: Any, mesh: Mesh) -> None:
    """The config has derived one of these two sizes from the other, and took every rank for a device."""
    rows, was_given = args.per_device_train_batch_size * mesh.dp_size, private.was_given_batch_size(args)
    if was_given is None and mesh.sp_size > 1:
        warnings.warn(
            f"This config was made before seqpar.trl was imported, so steps_per_generation={args.steps_per_generation} "
            "is kept and generation_batch_size follows from it. Import seqpar.trl first to keep a given batch size.",
            SeqparWarning,
            stacklevel=2,
        )
    size = args.generation_batch_size if was_given else rows * args.steps_per_generation
    if size % args.num_generations:
        raise SeqparError(
            f"A generation has {size} rows ({args.per_device_train_batch_size} for each of {mesh.dp_size} SP groups, "
            f"in {size // rows} steps), which num_generations={args.num_generations} does not divide. A group counts "
            "as one device, so raise per_device_train_batch_size, gradient_accumulation_steps or steps_per_generation."
        )
    args.generation_batch_size, args.steps_per_generation = size, size // rows


def shares(rows: int, ranks: int) -> list[range]:
    """Consecutive and in the order of the ranks: TRL's vLLM client expects a prompt's copies side by side."""
    return spans(split_evenly(rows, ranks))


class Rollouts:
    """Its methods stand around the trainer's. `seeing` makes the trainer take an accelerator for its own."""

    def __init__(self, trainer: Any, seeing: Callable[[GroupAccelerator], Changes]) -> None:
        self.trainer, self.mesh, self.seeing = trainer, trainer.mesh, seeing
        self._draws: dict[tuple[int, bool], int] = {}

    def score(self, method: Callable[..., Any], /, inputs: list[dict], *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        copies = 1 if trainer.model.training else getattr(trainer, "num_generations_eval", 1)

        def describe() -> Summary:
            if (rows := len(inputs) * self.mesh.dp_size) % copies:
                raise SeqparError(
                    f"A step of evaluation has {rows} rows, which are not whole sets of {copies} generations. An SP "
                    "group counts as one device, so raise per_device_eval_batch_size or lower num_generations_eval."
                )
            if getattr(trainer, private.LOGGED_ENVIRONMENTS, None):
                raise SeqparError(
                    "An environment of the distillation trainer has get_reward, which only the rank that played it can "
                    "answer. That reward is only logged, so remove the method."
                )
            return Summary({"prompts": [_text_of(row.get("prompt")) for row in inputs]})

        agree(self.mesh.sp_group, "the prompts of a generation", describe)
        self._draw_alike()
        batch = method(inputs, *args, **kwargs)
        self._draw_alike()  # TRL shuffles the rows next
        return batch

    def generate(self, method: Callable[..., tuple], /, prompts: list, *args: Any, **kwargs: Any) -> tuple:
        trainer, mesh = self.trainer, self.mesh
        parts = shares(len(prompts), mesh.sp_size)
        # A rank without a row generates one all the same, as sharded weights are gathered by all ranks together.
        mine, counts = parts[mesh.sp_rank] or range(1), list(map(len, parts))
        rows = [
            count for (count,) in agree(dist.group.WORLD, "generation", lambda: Summary({}, [counts[mesh.sp_rank]]))
        ]
        ranks = GroupAccelerator(trainer.accelerator.of_ranks, dist.group.WORLD, rows)
        parallel = parallel_model_in(trainer.model)
        with self.seeing(ranks) as changes, parallel.as_stock(), self._own_stream():
            for name in private.PER_ROW:
                if getattr(trainer, name, None):
                    changes.set(trainer, name, getattr(trainer, name)[mine.start : mine.stop])
            if not counts[mesh.sp_rank] and getattr(trainer, "use_vllm", False):
                changes.around(trainer.vllm_generation, "generate", _ask_for_nothing, trainer.eos_token_ids[0])
            if (engine := private.tensor_parallel_group(trainer)) is not None:
                changes.around(trainer.vllm_generation, "generate", _on_one_stream, engine, mesh.device)
            if mesh.sp_size > 1 and not any(getattr(trainer, name, None) for name in private.OWN_TURNS):
                changes.around(parallel.model, "generate", generate_together, parallel, counts)
            own = prompts[mine.start : mine.stop]
            result = method(own, *args, **kwargs)
        everyones = share(mesh.sp_group, (own, *result))
        merged = [_merged(column, counts) for column in zip(*everyones, strict=True)]
        prompts[:] = merged[0]  # an environment may have added what it drew at random
        return tuple(merged[1:])

    def rewards(self, method: Callable[..., Tensor], /, inputs: list[dict], *args: Any, **kwargs: Any) -> Tensor:
        """Reward models run split. A function runs once, so that all ranks get the same rewards even from a judge.

        It sees all the group's rows, as on one device, unless they have environments: those stay with their rank.
        """
        trainer, mesh, rows = self.trainer, self.mesh, len(inputs)
        is_spread = bool(getattr(trainer, "environments", None))
        parts = shares(rows, mesh.sp_size) if is_spread else [range(rows), *[range(0)] * (mesh.sp_size - 1)]
        errors: list[Exception] = []
        with Changes() as changes, self._own_stream(is_shared=True):
            named = zip(trainer.reward_funcs, trainer.reward_func_names, strict=True)
            functions = [_for_rows(each, name, parts[mesh.sp_rank], rows, errors) for each, name in named]
            changes.set(trainer, "reward_funcs", functions)
            found = method(inputs, *args, **kwargs)

        def describe() -> Summary:
            for error in errors:
                raise error
            return Summary()

        agree(dist.group.WORLD, "the rewards of a generation", describe)
        logs = [getattr(trainer, name) for name in private.PENDING_LOGS]
        everyones = share(mesh.sp_group, (found.cpu().unflatten(0, (-1, rows)), list(map(dict, logs))))
        for place, log in enumerate(logs):
            joined: dict[str, list] = defaultdict(list)
            for name, values in (entry for _, theirs in everyones for entry in theirs[place].items()):
                joined[name] += values
            log.update(joined)
        pieces = [theirs[:, part.start : part.stop] for (theirs, _), part in zip(everyones, parts, strict=True)]
        return torch.cat(pieces, 1).flatten(0, 1).to(found.device)

    def _draw_alike(self) -> None:
        """TRL seeds each rank differently. The group follows its first."""
        torch.set_rng_state(share(self.mesh.sp_group, torch.get_rng_state())[0])

    @contextmanager
    def _own_stream(self, is_shared: bool = False) -> Iterator[None]:
        """New numbers for each call, which a resumed run draws again. The trainer's own stream is left as it was."""
        moment = self.trainer.state.global_step, self.trainer.model.training
        self._draws = {moment: self._draws.get(moment, 0) + 1}
        place = self.mesh.dp_rank, 0 if is_shared else self.mesh.sp_rank
        with seeded(self.mesh.device, stream_checksums(torch.device("cpu"))[0], *place, *moment, self._draws[moment]):
            yield


def _text_of(prompt: Any) -> Any:
    """Without its images, which have no text to compare."""
    if isinstance(prompt, dict):
        return {name: _text_of(value) for name, value in prompt.items()}
    return list(map(_text_of, prompt)) if isinstance(prompt, list) else prompt if isinstance(prompt, str) else None


def _merged(values: Any, counts: list[int]) -> Any:
    """One result of a generation, from each rank's. A list has an entry for each row, and may be missing on a rank."""
    real = [(value, count) for value, count in zip(values, counts, strict=True) if count]
    if any(isinstance(value, dict) for value, _ in real):
        names = dict.fromkeys(name for value, _ in real for name in value)
        return {name: _merged([value.get(name) for value in values], counts) for name in names}
    if not any(isinstance(value, list | tuple | Tensor) and len(value) for value, _ in real):
        return real[0][0]
    return [row for value, count in real for row in [*(() if value is None else value), *[None] * count][:count]]


def _on_one_stream(
    engine: dist.ProcessGroup, device: torch.device, generate: Callable[..., tuple], /, *args: Any, **kwargs: Any
) -> tuple:
    """The ranks of a colocated vLLM engine each sample the next token from torch's generator, and must draw alike."""
    with seeded(device, share(engine, draw_seed())[0]):
        return generate(*args, **kwargs)


def _ask_for_nothing(
    end: int, generate: Callable[..., tuple], /, prompts: list, images: Any, *args: Any, **kwargs: Any
) -> tuple:
    """All ranks take part in a request to vLLM. A filler would shift the other ranks' rows, so it is answered here."""
    per_token = zip(generate([], None, *args, **kwargs)[2:], (0.0, end, end), strict=True)
    return prompts, [[end] for _ in prompts], *(None if x is None else [[[y]] for _ in prompts] for x, y in per_token)


def _for_rows(function: Any, name: str, mine: range, rows: int, errors: list[Exception]) -> Any:
    """A reward function that asks `function` about `mine`, and says 0 for the others.

    A failure waits in `errors`, as the other ranks are on their way to a gather.
    """
    if isinstance(function, nn.Module):
        return function

    def ask(kwargs: dict[str, Any]) -> Any:
        cut = {name: x[mine.start : mine.stop] for name, x in kwargs.items() if isinstance(x, list) and len(x) == rows}
        return function(**kwargs | cut)

    def placed(rewards: Any) -> list:
        if len(rewards := [x if x is None else float(x) for x in rewards]) != len(mine):
            raise ValueError(f"It returned {len(rewards)} rewards for {len(mine)} completions. Return one for each.")
        return [0.0] * mine.start + rewards + [0.0] * (rows - mine.stop)

    @contextmanager
    def noting_errors() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors.append(SeqparError(f"The reward function {name} failed. {type(error).__name__}: {error}"))
            errors[-1].__cause__ = error

    def plain(**kwargs: Any) -> list:
        with noting_errors():
            return placed(ask(kwargs) if mine else ())
        return [0.0] * rows

    async def awaiting(**kwargs: Any) -> list:
        with noting_errors():
            return placed(await ask(kwargs) if mine else ())
        return [0.0] * rows

    return awaiting if is_async_callable(function) else plain
