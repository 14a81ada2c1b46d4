"""A run's evaluations before its first step and after its last, side by side in its folder."""

from collections.abc import Callable
from typing import Any

from seqpar.train.config import Config
from seqpar.train.context import report
from seqpar.train.context.measure import measure
from seqpar.train.context.passages import Passages, text_files, tokens_of_files, tokens_of_rows
from seqpar.train.data.rows import RowSet
from seqpar.train.engines import Engine
from seqpar.train.output import Output
from seqpar.train.ranks import from_first, on_first, together


def passages_of(config: Config, held_out: RowSet | None, tokenizer: Any) -> Passages | None:
    """Return None for a run that does not measure long contexts. All ranks call this."""
    settings = config.eval
    if not settings.lengths:
        return None
    paths = from_first("finding the text", lambda: text_files(settings.text, "eval.text"))
    text = tokens_of_files(paths, tokenizer) if paths or held_out is None else tokens_of_rows(held_out)
    passages = together("reading the text", lambda: Passages(text, tokenizer, max(settings.lengths), settings.samples))
    passages.needle(0, min(settings.lengths), 0)  # refused, if at all, before the first step
    return passages


def add_evaluation(
    name: str,
    held_out: dict[str, Any],
    passages: Passages | None,
    engine: Engine,
    output: Output,
    say: Callable[[str], None],
) -> None:
    """Measure the engine's present weights, and write the result beside the run's earlier one."""
    settings, result = engine.config.eval, dict(held_out)
    if passages is not None:
        result |= measure(engine.infer, engine.mesh, passages, sorted(set(settings.lengths)), settings.depths, say)

    def write() -> None:
        results = output.record.get("evaluations", {}) | {name: result}
        output.remember(evaluations=results)
        output.write("eval.json", report.as_json(results))
        if passages is not None:
            say(report.as_table(results))
            output.write("eval.png", report.as_picture(results))

    on_first("writing the output", write)
