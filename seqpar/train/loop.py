"""A run from start to end: open, load or resume, step, save."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch.distributed as dist

from seqpar._runtime.agreement import Summary, agree, peers_alive
from seqpar.collectives.traffic import counted
from seqpar.errors import SeqparError
from seqpar.mesh import init
from seqpar.train import files
from seqpar.train.checkpoints import Position, Saved
from seqpar.train.config import Config
from seqpar.train.data.cache import load_rows
from seqpar.train.engines import choose_engine
from seqpar.train.export import export
from seqpar.train.loading import build_skeleton, load_architecture, load_tokenizer
from seqpar.train.output import Output, changes, config_of
from seqpar.train.passes import evaluate, train_step
from seqpar.train.prepare import prepare_model
from seqpar.train.ranks import from_first, on_first, together
from seqpar.train.watching import Board, peak_memory, plot
from seqpar.train.weights import Weights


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
        self._exit = ExitStack()
        together("reading the config", lambda: config.model_dump(exclude={"output"}), dict)
        self.finished = from_first("opening the output", self.output.is_finished)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()

    def load(self) -> None:
        """Everything that can be refused cheaply comes before the weights."""
        config, output = self.config, self.output
        self.engine = together("choosing the engine", lambda: choose_engine(config, self.mesh))
        self._exit.callback(self.engine.close)
        self.model, self.weights = together("building the model", self._build)
        self.tokenizer = together("loading the tokenizer", lambda: load_tokenizer(config.model))
        self._exit.callback(output.release)
        on_first("opening the output", output.claim)
        if from_first("opening the output", output.is_finished):  # by the job that held the folder until now
            raise SeqparError(f"Another job has just finished this run. Its model is in {output.final}.")
        saved = from_first("looking for a checkpoint", output.checkpoints.latest)
        if saved is not None and saved.engine != self.engine.format:
            needs = saved.engine if "deepspeed" in saved.engine else "parallel.engine=ddp or fsdp"
            raise SeqparError(f"The checkpoint {saved.folder} resumes only with {needs}. Run it that way.")

        self.rows, self.held_out = load_rows(config, self.tokenizer, self.say)
        self._check_vocabulary()
        self.inputs: dict[str, Any] = {"tokens": self.rows.summary["digest"]}
        self._check_inputs(saved, "tokens", "The training data, or the tokenizer, has changed")
        with peers_alive("loading the model"):
            self.engine.start(self.model, self.weights)
            self.inputs["frozen weights"] = self.weights.frozen_checksum
            self._check_inputs(saved, "frozen weights", f"The frozen weights of {config.model.name} have changed")
            if saved is not None:
                self.engine.load(saved.folder, saved.position.step)
                self.position = saved.position
                self.say("\n  ".join([f"Resuming from {saved.folder}", *changes(config_of(saved), config).values()]))
        on_first("writing the output", self._start_record)

    def steps(self) -> Iterator[dict[str, Any]]:
        """Train, giving each step's metrics. At the end, save the model; after a stop, a checkpoint."""
        train, every = self.config.train, self.config.checkpoint.every
        while self.position.step < train.steps:
            step = self.position.step + 1
            with peers_alive(f"step {step}"):
                metrics = self._step(step)
                stop = self._record(metrics)
                if stop or (every and step % every == 0):
                    self._save()
            yield metrics
            if stop and step < train.steps:
                self.stop_signal = stop
                return
        on_first("drawing the plot", lambda: plot(self.output.metrics, self.output.folder / "loss.png"))
        with peers_alive("saving the model"):
            export(self.output.final, self.engine, self.weights, self.tokenizer)
        self.finished = True

    def _build(self) -> tuple[Any, Weights]:
        skeleton = build_skeleton(self.config.model, load_architecture(self.config))
        weights = Weights(self.config, skeleton)
        return prepare_model(skeleton, self.config, self.mesh), weights

    def _check_vocabulary(self) -> None:
        size = self.model.get_input_embeddings().weight.shape[0]
        largest = max(rows.summary["largest"] for rows in (self.rows, self.held_out) if rows is not None)
        if largest >= size:
            raise SeqparError(
                f"The tokenizer gives the id {largest}, but {self.config.model.name} has {size} tokens. Set "
                "model.tokenizer to the model's own."
            )

    def _check_inputs(self, saved: Saved | None, name: str, fault: str) -> None:
        if saved is not None and saved.inputs.get(name) != self.inputs[name]:
            raise SeqparError(
                f"{fault} since {saved.folder} was saved, so the run cannot go on as it began. Put the old files "
                "back, or pass output=ANOTHER_FOLDER."
            )

    def _start_record(self) -> None:
        self.output.start(self.position.step)
        self.board = Board(self.output.folder, self.position.step)
        self._exit.callback(self.board.close)

    def _step(self, step: int) -> dict[str, Any]:
        train, before, start = self.config.train, self.position, time.perf_counter()
        chosen = self.rows.order(train.seed, before.sequences, train.batch_size)
        with counted() as traffic:
            metrics: dict[str, Any] = {"step": step, **train_step(self.engine, self.rows, chosen, step)}
        tokens = self.rows.real_tokens(chosen)
        self.position = Position(step, before.sequences + len(chosen), before.tokens + tokens)
        metrics |= {
            "tokens": self.position.tokens,
            "epoch": self.position.sequences / self.rows.count,
            "tokens_per_second": tokens / (time.perf_counter() - start),
            "peak_memory": peak_memory(self.mesh.device),
            "bytes_sent": traffic.sent,
            "routes": traffic.routes,
        }
        if self.held_out is not None and (step == train.steps or step % (self.config.eval.every or train.steps) == 0):
            metrics |= evaluate(self.engine, self.model, self.held_out)
        return metrics

    def _record(self, metrics: dict[str, Any]) -> int:
        """Log the step, and learn in the same exchange whether any rank was told to stop."""
        sent = agree(dist.group.WORLD, "counting the bytes sent", lambda: Summary(counts=[metrics["bytes_sent"]]))
        metrics["bytes_sent"] = sum(count for (count,) in sent)

        def write() -> Summary:
            if self.writes:
                self.output.log(metrics)
                self.board.add(metrics)
            return Summary(counts=[self.stop_signal])

        return max(signal for (signal,) in agree(dist.group.WORLD, "writing the output", write))

    def _save(self) -> None:
        checkpoints, step = self.output.checkpoints, self.position.step
        settings = self.config.model_dump(mode="json")
        saved = Saved(checkpoints.folder(step), replace(self.position), self.engine.format, settings, self.inputs)

        def commit() -> None:
            with files.writing(self.output.folder):
                files.sync(self.output.metrics)  # a checkpoint must not outlive the record of its steps
            checkpoints.commit(saved, self.config.checkpoint.keep)

        try:
            on_first("saving a checkpoint", lambda: checkpoints.begin(step))
            self.engine.save(files.partial_of(saved.folder))
            on_first("saving a checkpoint", commit)
        finally:
            if self.writes:
                checkpoints.clear_partial()
