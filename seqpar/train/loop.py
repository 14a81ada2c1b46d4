"""A run from start to end: open, load or resume, step, save."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch.distributed as dist

from seqpar._runtime.agreement import Summary, agree, peers_alive
from seqpar._runtime.world import local_ranks
from seqpar.collectives.traffic import counted
from seqpar.errors import SeqparError
from seqpar.mesh import init
from seqpar.models.parallelize import parallel_model_in
from seqpar.train import files
from seqpar.train.checkpoints import Position, Saved
from seqpar.train.config import Config
from seqpar.train.context.in_a_run import add_evaluation, passages_of
from seqpar.train.data.cache import VERSION, Tokeniser, released_digests
from seqpar.train.data.media.loader import Loader
from seqpar.train.data.media.processing import Processing
from seqpar.train.data.rows import Mix
from seqpar.train.data.workers import Workers
from seqpar.train.engines import choose_engine
from seqpar.train.engines.expert_parallel import check_experts
from seqpar.train.export import export
from seqpar.train.loading import build_skeleton, load_architecture, load_tokenizer
from seqpar.train.lora import describe_lora
from seqpar.train.output import EarlierRun, Output, config_of
from seqpar.train.passes import Objective, evaluated_rows, evaluating, on_device, train_step
from seqpar.train.preference import Preferences, without_dropout
from seqpar.train.prepare import choose_weights, narrow_frozen_weights, split_model, use_liger
from seqpar.train.ranks import from_first, on_first, together
from seqpar.train.resume_checks import architecture_facts, began_with_release, changes, check_inputs, training_changes
from seqpar.train.schedules import Schedule
from seqpar.train.trackers import Trackers, require_trackers
from seqpar.train.watching import peak_memory, plot
from seqpar.train.weights import Weights

_TOWER = {
    "frozen": "The vision tower and its projector stay as they are (model.tower)",
    "projector": "The projector learns, and the vision tower stays as it is (model.tower)",
    "trained": "The vision tower learns too (model.tower)",
}


class Run:
    """All ranks build one, in a `with` block, and take the same steps. The first rank writes, and calls `say`."""

    def __init__(self, config: Config, say: Callable[[str], None] = lambda text: None) -> None:
        self.config, self.output, self.position = config, Output(config), Position()
        parallel = config.parallel
        self.mesh = init(parallel.sp, parallel.ring, overlap=parallel.overlap, timeout=parallel.timeout)
        self.writes = dist.get_rank() == 0
        self.say = say if self.writes else lambda text: None
        #: A signal's number. Set on any rank, it makes all of them save and stop after the step.
        self.stop_signal = 0
        self._exit, self._memory_choices = ExitStack(), set[str]()
        self._checked: tuple[int, float] | None = None  # a step, and the loss after it
        self._held_out_at: tuple[int, dict[str, Any]] = -1, {}  # a step, and its evaluation
        together("reading the config", lambda: config.model_dump(exclude={"output"}), dict)
        self.earlier = from_first("opening the output", self.output.earlier)
        self.finished = self.earlier is not None and self.earlier.finished and self._asks_no_more(self.earlier)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()

    @cached_property
    def tokenizer(self) -> Any:
        return together("loading the tokenizer", lambda: load_tokenizer(self.config.model))

    @cached_property
    def architecture(self) -> Any:
        return together("loading the model's config", lambda: load_architecture(self.config))

    @cached_property
    def data(self) -> tuple[Mix, Mix | None]:
        """The rows to train on, and those held out."""
        known = self.earlier.inputs if self.earlier else {}
        digests = known["tokens"].split("+") if "tokens" in known and "cache version" not in known else []
        digests = digests or self._released_digests
        return Tokeniser(self.config, self.tokenizer, self.say, digests, began_with_release(known)).load()

    @cached_property
    def _released_digests(self) -> list[str]:
        """A run that seqpar 0.1 finished with no checkpoint says which tokens it had only through its cache."""
        if self.earlier is None or not self.earlier.finished or self.earlier.inputs:
            return []
        return from_first("finding the data", lambda: released_digests(self.config))

    @property
    def rows(self) -> Mix:
        return self.data[0]

    def load(self) -> None:
        """Everything that can be refused cheaply comes before the weights."""
        config, output = self.config, self.output
        on_first("starting the logs", lambda: require_trackers(config.log))
        self.engine = together("choosing the engine", lambda: choose_engine(config, self.mesh))
        self._exit.callback(self.engine.close)
        self.inputs: dict[str, Any] = {"architecture": architecture_facts(self.architecture)}
        self.model, self.weights = together("building the model", lambda: self._build(config.model.tower != "frozen"))
        assert self.tokenizer is not None  # refused, if at all, before the folder is made
        self._exit.callback(output.release)
        on_first("opening the output", output.claim)
        now = from_first("opening the output", output.earlier)  # the job that held the folder may have gone on
        if now is not None and now.finished and now != self.earlier:
            raise SeqparError(f"Another job has just finished this run. Its model is in {output.final}.")
        self.earlier, saved = now, self._checkpoint()

        has_media = self._take_media()
        self._check_vocabulary()
        self.passages = passages_of(config, self.data[1], self.tokenizer)
        self._check_lengths()
        self.inputs["tokens"] = self.rows.digest
        if self.earlier is None or "cache version" in self.earlier.inputs or not self.earlier.inputs:
            self.inputs["cache version"] = VERSION
        if saved is not None and began_with_release(saved.inputs):
            self.inputs["began with"] = "0.1"
        self._check_inputs(saved)
        self.position = saved.position if saved else Position()
        self.schedule = Schedule(config.train, self.rows.count, self.position)
        if config.train.epochs is not None:
            self.say(f"train.epochs={config.train.epochs:g} makes {self.schedule.steps:,} step(s)")
        if has_media:
            self.say(_TOWER[config.model.tower])
        elif idle := self.inputs["idle modules"]:
            self.say(f"Text does not pass through {', '.join(idle)}, so those weights stay as they are")
        if config.model.lora is not None:
            self.say(describe_lora(self.model))
        with peers_alive("loading the model"):
            self.engine.start(self.model, self.weights)
            self.inputs["frozen weights"] = self.weights.frozen_checksum
            if config.dpo is not None:
                self.inputs["reference weights"] = self.weights.checksum if config.model.pretrained else "random"
            self._check_inputs(saved)
            self._choose_objectives()
            if saved is not None:
                self.engine.load(saved.folder, saved.position.step)
                notes = [*changes(config_of(saved.config, saved.folder), config).values()]
                notes += ["it has format 1, with no checksums to check"] * (saved.format == 1)
                self.say("\n  ".join([f"Resuming from {saved.folder}", *notes]))
        on_first("writing the output", lambda: self._start_record(saved))

    def steps(self) -> Iterator[dict[str, Any]]:
        """Train, giving each step's metrics. At the end, save the model; after a stop, a checkpoint."""
        settings, last = self.config.checkpoint, self.schedule.steps
        if self.config.eval.before and self.position.step == 0:
            self._evaluate("before")
        while self.position.step < last:
            step = self.position.step + 1
            with peers_alive(f"step {step}"):
                metrics = self._step(step)
                stop = self._record(metrics)
                if stop or (settings.every and step % settings.every == 0) or (step == last and settings.last):
                    self._save()
            yield metrics
            if stop and step < last:
                self.stop_signal = stop
                return
        with peers_alive("checking the model"):
            self._sound_loss()
        if self.config.eval.before or self.passages is not None:
            self._evaluate(f"after step {last}")
        on_first("writing the output", lambda: self.output.remember(complete=True, sequences=self.position.sequences))
        with peers_alive("saving the model"):
            export(self.output.final, self.engine, self.weights, self.tokenizer)
        self.finished = True
        on_first("drawing the plot", self._plot)

    def _asks_no_more(self, earlier: EarlierRun) -> bool:
        """Of a finished run: whether this is the same one, and not a longer one. Anything else is refused."""
        train, changed = self.config.train, training_changes(earlier.config, self.config)
        now = {"tokens": self.rows.digest, "architecture": architecture_facts(self.architecture)}
        before = earlier.inputs
        if not before and self._released_digests and now["tokens"] not in self._released_digests:
            before = {"tokens": None}
        check_inputs(before, now, f"the run in {self.output.folder} ended", changes(earlier.config, self.config))
        if not changed:
            return True
        taken = earlier.sequences or earlier.last_step * earlier.config.train.batch_size
        if Schedule(train, self.rows.count, Position(earlier.last_step, taken)).steps <= earlier.last_step:
            raise self.output.other_settings(changed, "raise train.steps or train.epochs to go on with them, ")
        return False

    def _checkpoint(self) -> Saved | None:
        saved = self.output.checkpoints.soundest(self.say)
        if saved is None and self.earlier is not None and self.earlier.finished:
            raise SeqparError(
                f"The run in {self.output.folder} is finished, and has no checkpoint to go on from. To train its model "
                f"further, pass model.name={self.output.final} output=ANOTHER_FOLDER."
            )
        if saved is not None and saved.engine != self.engine.format:
            needs = saved.engine if "deepspeed" in saved.engine else "parallel.engine=ddp or fsdp"
            raise SeqparError(f"The checkpoint {saved.folder} resumes only with {needs}. Run it that way.")
        return saved

    def _build(self, with_images: bool) -> tuple[Any, Weights]:
        config, began = self.config, self.earlier.inputs if self.earlier else {}
        model = build_skeleton(config.model, self.architecture, with_images=with_images)
        weights = Weights(config, self.architecture, model, self.mesh.device)
        if config.parallel.ep > 1:
            check_experts(model, config.parallel.ep, dist.get_world_size())
        if config.dpo is not None:
            without_dropout(model)
        if config.train.liger:
            use_liger(model, self.mesh.device)
        # A checkpoint holds what was trained, so a run keeps the choices that it began with.
        self.inputs["adapts experts"] = reaches = began.get("adapts experts", not began)
        idle = began.get("idle modules", []) if began else None
        self.inputs["idle modules"] = choose_weights(
            model, config, idle, with_images=with_images, reaches_experts=reaches
        )
        narrow_frozen_weights(model, config, weights.stored)
        return split_model(model, config, self.mesh), weights

    def _take_media(self) -> bool:
        """Return whether the data has images. If so, the model is built with its towers, and the rows get loaders."""
        config, mixes = self.config, list(filter(None, self.data))
        if config.model.tower != "frozen" and not self.rows.has_media:
            raise SeqparError(f"model.tower={config.model.tower}, but the data has no image or video. Leave it out.")
        if not any(mix.has_media for mix in mixes):
            return False
        if config.model.tower == "frozen":
            self.model, self.weights = together("building the model", lambda: self._build(with_images=True))
        processing = Processing(config.model, config.data, self.tokenizer)
        self.weights.processor = together("loading the processor", lambda: processing.processor)
        workers = Workers(processing, config.data.workers, "load images", sharing=2 * local_ranks())
        self._exit.callback(workers.close)
        workers.start()
        for mix in mixes:
            mix.loader = Loader(mix.located, workers, self.model, self.mesh)
        return True

    def _choose_objectives(self) -> None:
        config, (rows, held_out) = self.config, self.data
        self.evaluated = evaluated_rows(held_out, config.eval.max_sequences) if held_out else []
        if config.dpo is None:
            self.objective, self.held_out = Objective(rows), Objective(held_out) if held_out else None
            return
        ahead = (self.schedule.steps - self.position.step) * config.train.batch_size
        wanted = (
            range(rows.count) if ahead >= rows.count else rows.order(config.train.seed, self.position.sequences, ahead)
        )
        model = self.inputs["reference weights"], self.inputs["architecture"], config.train.dtype, config.train.seed

        def scored(part: Mix, chosen: Any, name: str) -> Objective:
            assert config.dpo is not None
            pairs = Preferences(config.dpo, part)
            with evaluating(self.model):
                pairs.find_reference(self.engine, chosen, self.output.folder / "reference", (name, model), self.say)
            return pairs

        self.objective = scored(rows, wanted, "train")
        self.held_out = scored(held_out, self.evaluated, "held out") if held_out else None

    def _check_vocabulary(self) -> None:
        size = self.model.get_input_embeddings().weight.shape[0]
        largest = max(rows.largest for rows in self.data if rows is not None)
        if largest >= size:
            raise SeqparError(
                f"The tokenizer gives the id {largest}, but {self.config.model.name} has {size} tokens. Set "
                "model.tokenizer to the model's own."
            )

    def _check_lengths(self) -> None:
        limit, longest = parallel_model_in(self.model).anatomy.position_limit, max(self.config.eval.lengths, default=0)
        if limit is not None and longest > limit:
            raise SeqparError(f"eval.lengths has {longest}, but the model has learned {limit} positions. Use no more.")

    def _evaluate(self, name: str) -> None:
        with peers_alive("the evaluation"), evaluating(self.model):
            step, found = self._held_out_at
            if self.held_out is not None and step != self.position.step:
                found = self.held_out.evaluate(self.engine, self.evaluated)
                self.say(f"held-out loss {found['eval_loss']:.4f} {name}")
            add_evaluation(name, found, self.passages, self.engine, self.output, self.say)

    def _check_inputs(self, saved: Saved | None) -> None:
        if saved is not None:
            changed = changes(config_of(saved.config, saved.folder), self.config)
            check_inputs(saved.inputs, self.inputs, f"{saved.folder} was saved", changed)
        elif self.earlier is not None:  # it starts again, and must not erase the log of another run
            changed = changes(self.earlier.config, self.config)
            check_inputs(self.earlier.inputs, self.inputs, f"the run in {self.output.folder} began", changed)

    def _start_record(self, saved: Saved | None) -> None:
        for note in self.output.start(saved, self.inputs):
            self.say(note)
        self.trackers = Trackers(self.config, self.position.step, self.output.record["trackers"], self.say)
        self._exit.callback(
            lambda: self.trackers.close("finished" if self.finished else "stopped" if self.stop_signal else "failed")
        )
        self.output.remember()

    def _step(self, step: int) -> dict[str, Any]:
        before, start, last = self.position, time.perf_counter(), self.schedule.steps
        chosen = self.rows.order(self.config.train.seed, before.sequences, self.schedule.batch_size(before))
        after = Position(step, before.sequences + len(chosen))
        has_more = self.rows.loader is not None and step < last
        then = self.rows.order(self.config.train.seed, after.sequences, self.schedule.batch_size(after) * has_more)
        with counted() as traffic:
            means = train_step(self.engine, self.objective, chosen, step, self.schedule.rate(step), then)
        tokens, kept = self.rows.real_tokens(chosen), str(parallel_model_in(self.model).memory_choice)
        if self.config.memory.save == "auto" and kept not in self._memory_choices:
            self._memory_choices.add(kept)
            self.say(f"memory.save=auto chose: {kept}")
        self.position = replace(after, tokens=before.tokens + tokens)
        metrics: dict[str, Any] = {
            "step": step,
            **means,
            "tokens": self.position.tokens,
            "epoch": self.position.sequences / self.rows.count,
            "tokens_per_second": tokens / (time.perf_counter() - start),
            "peak_memory": peak_memory(self.mesh.device),
            "memory_setting": kept,
            "bytes_sent": traffic.sent,
            "routes": traffic.routes,
            "kernels": traffic.kernels,
        }
        if self.held_out is not None and (step == last or step % (self.config.eval.every or last) == 0):
            with evaluating(self.model):
                self._held_out_at = step, self.held_out.evaluate(self.engine, self.evaluated)
            metrics |= self._held_out_at[1]
        return metrics

    def _record(self, metrics: dict[str, Any]) -> int:
        """Log the step, and learn in the same exchange whether any rank was told to stop."""
        sent = agree(dist.group.WORLD, "counting the bytes sent", lambda: Summary(counts=[metrics["bytes_sent"]]))
        metrics["bytes_sent"] = sum(count for (count,) in sent)

        def write() -> Summary:
            if self.writes:
                self.output.log(metrics)
                self.trackers.add(metrics)
            return Summary(counts=[self.stop_signal])

        return max(signal for (signal,) in agree(dist.group.WORLD, "writing the output", write))

    def _sound_loss(self) -> float:
        """Return the present weights' loss on the first sequence, or refuse to save them if anything is not finite."""
        if self._checked is None or self._checked[0] != self.position.step:
            loss = math.nan
            if self.engine.is_finite():
                with evaluating(self.model):
                    loss = self.engine.infer(on_device(self.rows.inputs([0]), self.mesh)).loss.item()
            self._checked = self.position.step, from_first("checking the model", lambda: loss)
        if not math.isfinite(self._checked[1]):
            raise SeqparError(
                f"After step {self.position.step}, the weights, the optimizer's state or the loss are not finite, so "
                "nothing is saved. Run it again with a lower train.lr or a larger train.eps: it resumes from its last "
                "checkpoint."
            )
        return self._checked[1]

    def _save(self) -> None:
        def sync() -> None:
            with files.writing(self.output.folder):
                files.sync(self.output.metrics)  # a checkpoint must not outlive the record of its steps

        checkpoints, settings, loss = self.output.checkpoints, self.config.model_dump(mode="json"), self._sound_loss()
        folder = checkpoints.folder(self.position.step)
        saved = Saved(folder, replace(self.position), self.engine.format, settings, self.inputs, loss=loss)
        on_first("saving a checkpoint", sync)
        checkpoints.save(saved, self.engine.save, self.config.checkpoint.keep)

    def _plot(self) -> None:
        try:
            self.output.write("loss.png", plot(self.output.metrics, per="token" if self.config.dpo is None else "pair"))
        except Exception as error:  # the model is saved, and a picture is no reason to fail
            self.say(f"The plot was not drawn: {error}")
