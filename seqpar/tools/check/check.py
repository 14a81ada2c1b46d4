"""`seqpar.check`."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqpar._compat.torch import group_of_one
from seqpar._runtime.randomness import seeded
from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.mesh import Mesh, MeshLike, as_default, resolve
from seqpar.models.auto import auto_model_of
from seqpar.models.modules.wrap import is_wrapped, wrap
from seqpar.models.parallelize import block_model_in
from seqpar.tools.check import rewritten, whole_inputs
from seqpar.tools.check.compare import Pair, Row, any_loss, compare, same_on_all_ranks, split_twin


@dataclass(frozen=True)
class Report:
    """True if every batch was exact. Printing it gives a table."""

    rows: list[Row]
    rewrite: str = ""  # what auto_parallelize did, if that was checked

    def __bool__(self) -> bool:
        return all(row.verdict == "exact" for row in self.rows)

    def __str__(self) -> str:
        lines = [f"{'batch':<12}{'result':<9}{'loss error':<12}{'grad error':<12}first difference"]
        for row in self.rows:
            errors = "".join(f"{'-' if x is None else f'{x:.1e}':<12}" for x in (row.loss_error, row.gradient_error))
            lines.append(f"{row.batch:<12}{row.verdict:<9}{errors}{row.detail}".rstrip())
        return "\n".join([*lines, self.rewrite]).rstrip()


def check(
    model: nn.Module,
    example: Tensor | Mapping[str, Any] | None = None,
    *,
    seq_dims: Mapping[str, int | Sequence[int]] | None = None,
    dim: int = 1,
    seq_len: int = 32,
    tolerance: float = 1e-3,
    mesh: MeshLike | None = None,
) -> Report:
    """Compare the loss and gradients of `model` split over the SP group with those on one rank. All ranks call this.

    It tries a plain, an odd-length, a padded and a packed batch, on copies of the model in at least float32 and with no
    dropout. They keep its training mode, and what `parallelize` or `wrap` was told.

    Args:
        model: A Hugging Face model gets random tokens, with images, videos and sounds if it takes
            them, and one of diffusers random latents. Any other module is called
            on `example`: with `layout=` if it takes that, else through `wrap`.
        example: A whole input. For a model of transformers or diffusers, it may be a batch of your own, by name.
        seq_dims: With it, or for a model that `auto_parallelize` returned, that path is checked, at an even and an odd
            length. `example` is then the first argument of forward, or all of them by name.
        dim: Of the tokens, in `example` and in the output.
        seq_len: Of the random tokens.
        tolerance: The largest relative error that counts as exact.

    Example:
        >>> layer = torch.nn.TransformerEncoderLayer(32, 4, batch_first=True)
        >>> bool(seqpar.check(layer, torch.randn(2, 20, 32)))
        True
    """
    mesh = resolve(mesh)
    if mesh.sp_size == 1:
        raise SeqparError("check needs at least two ranks in the SP group. Launch with torchrun --nproc-per-node 2.")
    if example is None and not hasattr(model, "config"):
        raise SeqparError(
            f"check cannot make up inputs for a {type(model).__name__}. Pass one: check(module, x, dim=1)."
        )
    if seq_dims is not None or auto_model_of(model) is not None:
        return Report(*rewritten.rows(model, example, seq_dims, seq_len, tolerance, mesh))
    by_name = isinstance(example, Mapping)
    if by_name and not hasattr(model, "config"):
        raise SeqparError("check got its example by name, which is for auto_parallelize. Pass seq_dims= too.")
    length = example.shape[dim] if isinstance(example, Tensor) else seq_len
    if length < 8 or (isinstance(example, Tensor) and (example.ndim < 2 or dim % example.ndim > 1)):
        raise SeqparError(f"check got {length} tokens along dim={dim}. It needs 8 or more, in dim 0 or 1 of a batch.")
    whole, example = same_on_all_ranks(model, example, mesh)
    with seeded(mesh.device, 0):
        try:
            pairs = list(
                whole_inputs.pairs(whole, example, length, mesh)
                if not isinstance(example, Tensor) and block_model_in(whole) is not None
                else _module_pairs(whole, example, dim % example.ndim, mesh)
                if isinstance(example, Tensor)
                else _text_pairs(whole, length, mesh)
                if example is None
                else [_given_pair("yours", split_twin(whole, mesh), whole, example, mesh)]
            )
        except SeqparError as error:
            return Report([Row("any", "refused", detail=str(error))])
        return Report([compare(name, pair, layout, tolerance) for name, pair, layout in pairs])


def _layouts(rows: int, length: int, mesh: Mesh) -> dict[str, Layout]:
    length -= length % 2
    padding = torch.ones(rows, length, dtype=torch.bool)
    padding[0, :3] = padding[-1, -length // 3 :] = False
    documents = [[3, length // 2, length // 2 - 3] if row % 2 == 0 else [length - 2, 2] for row in range(rows)]
    return {
        "plain": Layout(length, mesh=mesh),
        "odd length": Layout(length - 1, mesh=mesh),
        "padded": Layout(length, padding_mask=padding, mesh=mesh),
        "packed": Layout(length, documents, mesh=mesh),
    }


def _text_pairs(whole: Any, length: int, mesh: Mesh) -> Iterator[tuple[str, Pair, Layout]]:
    from seqpar.models.transformers.mixers import has_mixers
    from seqpar.models.transformers.samples import ordinary_tokens
    from seqpar.tools.check import media

    accepted = inspect.signature(whole.forward).parameters
    if "input_ids" not in accepted and not hasattr(whole, "get_base_model"):
        raise SeqparError(f"check makes up text, and {type(whole).__name__} takes no input_ids.")
    split = split_twin(whole, mesh)
    layouts = _layouts(2, length, mesh)
    for name, layout in (layouts | {"same start": layouts["odd length"]}).items():
        ids, real = ordinary_tokens(whole.config, (2, layout.seq_len)), layout.padding_mask
        if name == "same start":
            ids[1, : length // 2] = ids[0, : length // 2]
        batch: dict[str, Any] = {"input_ids": ids}
        if real is not None:
            batch["attention_mask"] = real.long()
        if layout.doc_lens is not None:
            if "position_ids" not in accepted and not hasattr(whole, "get_base_model") and not has_mixers(whole):
                continue
            batch["position_ids"] = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in layout.doc_lens])
        if whole.get_output_embeddings() is not None:
            # What a padded place predicts is unspecified.
            batch["labels"] = ids if real is None else ids.masked_fill(~(real & real.roll(1, 1)), -100)
        batch = {key: x.to(mesh.device) for key, x in batch.items()}
        if hasattr(whole.config.get_text_config(), "use_cache"):
            batch["use_cache"] = False  # with a cache, transformers does not see packed documents
        if layout.doc_lens is not None and has_mixers(whole):  # their stock code lets documents see each other
            batch.pop("labels", None)
            losses = partial(_text_loss, split, batch, None), partial(_loss_of_documents, whole, batch, layout.doc_lens)
            yield name, Pair(split, whole, *losses, by_layer=False), layout
            continue
        yield (
            name,
            Pair(split, whole, partial(_text_loss, split, batch, real), partial(_text_loss, whole, batch, real)),
            layout,
        )
    for name, batch in media.Maker(whole).batches().items():
        yield _given_pair(name, split, whole, media.on(batch, mesh.device, next(whole.parameters()).dtype), mesh)


def _given_pair(name: str, split: Any, whole: Any, example: Mapping[str, Any], mesh: Mesh) -> tuple[str, Pair, Layout]:
    batch = dict(example)
    if hasattr(whole.config.get_text_config(), "use_cache"):
        batch["use_cache"] = False
    mask = batch.get("attention_mask")
    real = mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None
    main = next((x for x in (real, batch.get("input_ids"), batch.get("inputs_embeds")) if x is not None), None)
    layout = Layout(1 if main is None else main.shape[1], padding_mask=real, mesh=mesh)
    return (
        name,
        Pair(split, whole, partial(_text_loss, split, batch, real), partial(_text_loss, whole, batch, real)),
        layout,
    )


def _loss_of_documents(model: nn.Module, batch: dict[str, Any], documents: Sequence[Sequence[int]]) -> Tensor:
    rest = {name: x for name, x in batch.items() if not isinstance(x, Tensor)}
    rows = [ids[None].split(list(lengths), 1) for ids, lengths in zip(batch["input_ids"], documents, strict=True)]
    return any_loss(torch.cat([torch.cat([model(input_ids=ids, **rest)[0] for ids in row], 1) for row in rows]), None)


def _text_loss(model: nn.Module, batch: dict[str, Any], real: Tensor | None) -> Tensor:
    output = model(**batch)[0]
    return output if "labels" in batch else any_loss(output, real if output.ndim == 3 else None)


def _module_pairs(module: nn.Module, example: Tensor, dim: int, mesh: Mesh) -> Iterator[tuple[str, Pair, Layout]]:
    alone = Mesh.from_group(group_of_one())
    takes_layout = "layout" in inspect.signature(module.forward).parameters
    example = example.float() if example.is_floating_point() and example.element_size() < 4 else example

    def on(where: Mesh) -> nn.Module:
        # With wrap's own refusal out of the way, the comparison can name the layer at fault.
        twin = copy.deepcopy(module)
        if not is_wrapped(twin):
            return twin if takes_layout else wrap(twin, verify=False, mesh=where)
        wrapper = vars(twin)["_seqpar_wrap"]
        wrapper.mesh, wrapper.verify = where, wrapper.verify and bool(wrapper.planner.overrides)
        return twin

    def loss(run: Callable[..., Any], x: Tensor, layout: Layout) -> Tensor:
        with as_default(layout.mesh):  # for a module that calls seqpar with no mesh or layout
            y = run(layout.shard(x, dim), layout=layout)
        return any_loss(layout.gather(y if isinstance(y, Tensor) else y[0], dim).movedim(dim, 1), layout.padding_mask)

    split, single = on(mesh), on(alone)
    layouts = (_layouts(example.shape[1 - dim], example.shape[dim], where) for where in (mesh, alone))
    for (name, layout), solo in zip(next(layouts).items(), next(layouts).values(), strict=True):
        x = example.narrow(dim, 0, layout.seq_len)
        # Where the untouched module can be the reference, it is.
        untouched = not takes_layout and not any(map(is_wrapped, module.modules())) and name in ("plain", "odd length")
        run = (lambda x, layout: module(x)) if untouched else single
        yield (
            name,
            Pair(split, module if untouched else single, partial(loss, split, x, layout), partial(loss, run, x, solo)),
            layout,
        )
