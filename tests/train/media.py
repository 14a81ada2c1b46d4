"""Tiny models with their processors, chats with images and videos, and the same run from plain transformers."""

import json

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from seqpar.tools.check.shrink import shrink

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
    "{% elif p.type == 'image' %}IMAGE{% else %}VIDEO{% endif %}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_IDEFICS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES]


def write_model(folder, family):
    """Idefics3 is SmolVLM's first form. The Qwens' processors need torchvision."""
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {c: i for i, c in enumerate([*sorted(bytewise.alphabet()), "ĊĊ"])}
    inner = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    inner.pre_tokenizer, inner.decoder = bytewise, decoders.ByteLevel()
    extra = {"idefics3": _IDEFICS, "gemma3": _GEMMA}.get(family, _QWEN)
    named = {"eos_token": "<end>", "pad_token": "<pad>", "extra_special_tokens": extra}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named)
    config, number = shrink(transformers.AutoConfig.for_model(family)), tokenizer.convert_tokens_to_ids
    config.text_config.update({"vocab_size": 280, "pad_token_id": number("<pad>")})
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        config.vision_config.image_size, config.image_token_id = 16, number("<image>")
        images, template = transformers.Idefics3ImageProcessorPil(**sizes), TEMPLATE.replace("IMAGE", "<image>")
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    elif family == "gemma3":
        config.image_token_index = number("<image_soft_token>")
        images, template = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}), TEMPLATE
        template = template.replace("IMAGE", "<start_of_image>")
        processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)
    else:
        names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
        config.update(dict(zip(names, number(_QWEN), strict=True)))
        images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
        name = "Qwen2_5_VL" if family == "qwen2_5_vl" else "Qwen3VL"
        videos = transformers.Qwen2VLVideoProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLVideoProcessor
        videos = videos(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
        template = TEMPLATE.replace("IMAGE", "{2}{0}{3}".format(*_QWEN)).replace("VIDEO", "{2}{1}{3}".format(*_QWEN))
        processor = getattr(transformers, f"{name}Processor")(images, tokenizer, videos, chat_template=template)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # so that a wrong image or position shows
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def write_image(path, seed, size=(24, 16)):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)).save(path)
    return path.name


def write_video(path, frames=12, rate=4):
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate, width=32, height=16)
        for number in range(frames):
            pixels = np.random.default_rng(number).integers(0, 256, (16, 32, 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path.name


def say(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


def write_run(folder, model, *, videos=False):
    """Return the YAML file of a run on chats with none to three images each, and those chats."""
    sizes = [(24, 16), (16, 32), (40, 40), (8, 8)]
    a, b, c, d = (
        {"type": "image", "path": str(folder / write_image(folder / f"{n}.png", n, size))}
        for n, size in enumerate(sizes)
    )
    chats = [
        [say("user", a, "What is it?"), say("assistant", "Noise.")],
        [say("user", "No picture."), say("assistant", "Fine. " * 9)],
        [say("user", "Is\n", b, "\nlike", c), say("assistant", "No."), say("user", d), say("assistant", "No.")],
        [say("user", "Only words, and many. " * 6), say("assistant", "So be it.")],
        [say("user", d, d, "Twice?"), say("assistant", "Yes, twice.")],
    ]
    if videos:
        film = {"type": "video", "path": str(folder / write_video(folder / "film.mp4"))}
        chats += [[say("user", film, "And", a), say("assistant", "It moves.")]]
    write_lines(folder / "chats.jsonl", [{"messages": chat} for chat in chats])
    (folder / "run.yaml").write_text(
        f"model: {{name: {model}}}\ndata: {{files: {folder}/chats.jsonl, seq_len: 200}}\n"
        f"train: {{epochs: 2, batch_size: 99, lr: 0.05, optimizer: sgd}}\noutput: {folder}/out\n"
    )
    return folder / "run.yaml", chats


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sample_of(processor, chat):
    """Return the model's inputs for one chat. An answer is what lies between its prompt's tokens and the turn's end."""

    def inputs(messages, **options):
        if any(part["type"] == "video" for message in messages for part in message["content"]):
            options["processor_kwargs"] = {"fps": 2}
        return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)

    if hasattr(processor, "video_processor"):  # it would need torchcodec
        load = transformers.video_utils.load_video
        processor.video_processor.fetch_videos = lambda paths, sample_indices_fn: list(
            zip(*(load(path, sample_indices_fn=sample_indices_fn) for path in paths), strict=True)
        )
    batch = dict(inputs(chat))
    labels = torch.full_like(batch["input_ids"], -100)
    for turn in (turn for turn, message in enumerate(chat) if message["role"] == "assistant"):
        start = inputs(chat[:turn], add_generation_prompt=True)["input_ids"].shape[1]
        stop = inputs(chat[: turn + 1])["input_ids"].shape[1] - 1
        labels[:, start:stop] = batch["input_ids"][:, start:stop]
    return batch, labels


def plain_run(folder, steps, rate_of):
    """The curve and the model from SGD, a chat at a time. `steps` has each one's chats, and `rate_of` takes a name."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).train()
    processor, curve = transformers.AutoProcessor.from_pretrained(folder), []
    for name, p in model.named_parameters():
        p.requires_grad_(rate_of(name) > 0)
    groups = [{"params": [p], "lr": rate_of(name)} for name, p in model.named_parameters()]
    optimizer = torch.optim.SGD(groups)
    for chats in steps:
        samples = [sample_of(processor, chat) for chat in chats]
        count, total = sum(int((labels != -100).sum()) for _, labels in samples), 0
        for batch, labels in samples:
            logits = model(**batch, use_cache=False).logits
            (loss := F.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum") / count).backward()
            total += loss.item()
        curve += [total, torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return curve, model
