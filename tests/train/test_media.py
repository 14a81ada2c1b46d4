"""`seqpar train` on chats with images and videos. The cases with a video need torchvision."""

import base64
import functools
import http.server
import importlib.util
import os
import threading
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image

from seqpar import SeqparError
from seqpar.train.config_file import load_config
from seqpar.train.data.cache import Tokeniser
from seqpar.train.data.media import processing
from seqpar.train.data.media.decoding import decoded
from seqpar.train.data.media.references import Reference
from seqpar.train.data.samples import samples
from seqpar.train.loading import load_tokenizer
from tests.train.media import plain_run, say, write_image, write_lines, write_model, write_run, write_video
from tests.train.runs import alone, engine, logged_curve, refused, train

needs_torchvision = pytest.mark.skipif(
    importlib.util.find_spec("torchvision") is None and "SEQPAR_NEEDS_CUDA_BUILD" not in os.environ,
    reason="transformers' video processors need torchvision",
)
SEEING = "vision", "visual", "connector", "projector"
TOWERS = {
    "frozen": ([], lambda name: 0.05 * (not any(word in name for word in SEEING))),
    "projector": (["model.tower=projector"], lambda name: 0.05 * ("merger" in name or "vis" not in name)),
    "trained": (
        ["model.tower=trained", "train.tower_lr=0.5"],
        lambda name: 0.5 if any(word in name for word in SEEING) else 0.05,
    ),
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))


def assert_trains_as_transformers_does(pool, folder, model, tower, *overrides, videos=False):
    (path, chats), (settings, rate_of) = write_run(folder, model, videos=videos), TOWERS[tower]
    count = rows_of(path, *overrides).count
    settings = *settings, *overrides, f"train.batch_size={count}", "checkpoint.every=1"
    assert pool.run(4, train, path, *settings, crash_after=1)[0] == [1]
    assert pool.run(4, train, path, *settings)[0] == [2]
    curve, expected = plain_run(model, [chats] * 2, rate_of)
    assert logged_curve(folder / "out") == pytest.approx(curve, rel=2e-4)
    final = transformers.AutoModelForImageTextToText.from_pretrained(folder / "out" / "final")
    torch.testing.assert_close(final.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)
    saved, given = map(transformers.AutoProcessor.from_pretrained, (folder / "out" / "final", model))
    assert (saved.to_dict(), saved.chat_template) == (given.to_dict(), given.chat_template)


def rows_of(path, *overrides, say=lambda text: None):
    config = load_config(str(path), overrides)
    return Tokeniser(config, load_tokenizer(config.model), say).load()[0]


@pytest.mark.parametrize(
    ("family", "name", "tower", "sp"),
    [
        ("idefics3", "fsdp", "trained", 2),
        ("idefics3", "ddp", "frozen", 4),
        ("idefics3", "zero3", "projector", 2),
        ("gemma3", "zero2", "trained", 1),
        ("gemma3", "ddp", "projector", 2),
        ("gemma3", "zero3", "frozen", 2),
    ],
)
@pytest.mark.sample(1)
def test_images_train_and_resume_as_in_plain_transformers(pool, model_of, tmp_path, family, name, tower, sp):
    assert_trains_as_transformers_does(pool, tmp_path, model_of(family), tower, *engine(name), f"parallel.sp={sp}")


@needs_torchvision
@pytest.mark.parametrize(
    ("family", "tower"), [("qwen3_vl", "trained"), ("qwen2_5_vl", "projector"), ("qwen3_5", "frozen")]
)
@pytest.mark.sample(1)
def test_videos_train_with_each_samples_own_positions(pool, model_of, tmp_path, family, tower):
    settings = "parallel.sp=2", "parallel.engine=fsdp", "data.packing=best_fit", "train.micro_batch_size=2"
    assert_trains_as_transformers_does(pool, tmp_path, model_of(family), tower, *settings, videos=True)


@needs_torchvision
def test_videos_are_read_from_any_container_or_from_frames_and_a_broken_one_is_named(model_of, tmp_path):
    path, _ = write_run(tmp_path, model_of("qwen2_5_vl"))
    frames = [write_image(tmp_path / f"frame{n}.png", n, (32, 16)) for n in range(6)]
    videos = [write_video(tmp_path / "a.mp4"), write_video(tmp_path / "a.mkv"), frames]
    chat = [{"role": "user", "content": "<video>What?"}, {"role": "assistant", "content": "This."}]
    write_lines(tmp_path / "chats.jsonl", [{"messages": chat, "videos": [video]} for video in videos])
    for overrides, places in (([], 3 * 8 * 3), (["data.video_options={num_frames: 2}"], 8 + 8 + 3 * 8)):
        rows = rows_of(path, *overrides)
        token = transformers.AutoConfig.from_pretrained(model_of("qwen2_5_vl")).video_token_id
        assert (rows.batch(range(rows.count))["input_ids"] == token).sum() == places
    write_video(tmp_path / "a.mp4", frames=1)
    assert rows_of(path).count
    for data in ((whole := (tmp_path / "a.mkv").read_bytes())[: len(whole) * 2 // 3], b"no video"):
        (tmp_path / "a.mkv").write_bytes(data)
        with pytest.raises(SeqparError, match=r"line 2, has the video .*a\.mkv, which cannot be read"):
            rows_of(path)


def _decodes(mesh, path):
    with mock.patch.object(processing, "decoded", side_effect=processing.decoded) as spy:
        train(mesh, path, "train.epochs=1", "checkpoint.last=false")
    return spy.call_count


def test_each_image_is_decoded_by_one_rank_and_no_pixels_are_cached(pool, model_of, tmp_path):
    path, _ = write_run(tmp_path, model_of("idefics3"))
    names = [write_image(tmp_path / f"{n}.png", n) for n in range(4)]
    write_lines(tmp_path / "chats.jsonl", [{"prompt": "Four?", "completion": "Yes.", "images": names}])
    folder = rows_of(path).sets[0].folder
    assert (folder / "media.files").stat().st_size == 0
    assert pool.run(4, _decodes, path) == [2] * 4  # for the step, and for the check of the final weights


def test_lora_adapts_the_tower_and_pairs_take_images_with_worker_processes(model_of, tmp_path):
    path, _ = write_run(tmp_path, model_of("idefics3"))
    pairs = [{"prompt": "Which?", "chosen": "This.", "rejected": "No, that.", "image": f"{n}.png"} for n in range(3)]
    write_lines(tmp_path / "chats.jsonl", pairs)
    alone(
        train,
        None,
        path,
        "dpo={}",
        "model.lora.rank=2",
        "model.tower=trained",
        "train.lr=1",
        "data.eval_fraction=0.3",
        "data.seq_len=90",
    )
    assert logged_curve(tmp_path / "out")[0] == pytest.approx(torch.tensor(2.0).log().item())
    base = transformers.AutoModelForImageTextToText.from_pretrained(model_of("idefics3"))
    adapted = PeftModel.from_pretrained(base, tmp_path / "out" / "final" / "adapter")
    assert any(p.any() for name, p in adapted.named_parameters() if "vision_model" in name and "lora_B" in name)


def test_the_forms_of_trl_llamafactory_and_swift_give_the_same_rows(model_of, tmp_path):
    path, _ = write_run(tmp_path, model_of("idefics3"))
    names, answer, blank = ["0.png", "1.png"], say("assistant", "Both."), {"type": "image", "text": None}
    tagged = [{"role": "user", "content": "<image><image>See?"}, {"role": "assistant", "content": "Both."}]
    uri = "data:image/png;base64," + base64.b64encode((tmp_path / "0.png").read_bytes()).decode()
    forms = [
        {"messages": [say("user", blank, blank, "See?"), answer], "images": names},
        {"messages": [say("user", "See?"), answer], "images": [{"bytes": None, "path": name} for name in names]},
        {"messages": tagged, "images": names, "videos": []},
        {"messages": [{"role": "user", "content": "See?", "images": names}, answer]},
        {
            "conversations": [{"from": "human", "value": "<image><image>See?"}, {"from": "gpt", "value": "Both."}],
            "image": names,
        },
        {"instruction": "<image><image>See?", "output": "Both.", "images": names},
        {"prompt": [say("user", "See?")], "completion": [answer], "images": [f"file://{tmp_path}/0.png", "1.png"]},
        {
            "messages": [say("user", {"type": "image_url", "image_url": {"url": uri}}, blank, "See?"), answer],
            "images": names[1:],
        },
    ]
    digests = set()
    for number, form in enumerate(forms):
        digests.add(rows_of(path, f"data.files={write_lines(tmp_path / f'{number}.jsonl', [form])}").digest)
    stored = [{"bytes": (tmp_path / name).read_bytes(), "path": name} for name in names]
    table = datasets.Dataset.from_list([forms[0] | {"images": stored}])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "table.parquet")
    digests.add(rows_of(path, f"data.files={tmp_path}/table.parquet").digest)
    digests.add((rows := rows_of(path, "data.files=null", f"data.dataset={tmp_path}/saved")).digest)
    assert len(digests) == 1
    (lines,) = samples(rows.sets[0], load_tokenizer(load_config(str(path), []).model), 1, 0)
    assert "<image>[x 4]" in lines[1]
    assert [line for line in lines if line.startswith("target")] == ["target  | Both.<end>"]


def test_bad_records_are_named_before_the_first_step(model_of, tiny_model, tmp_path):
    path, _ = write_run(tmp_path, model_of("idefics3"))
    (tmp_path / "cut.png").write_bytes((tmp_path / "2.png").read_bytes()[:999])
    Image.new("F", (8, 8), 0.5).save(tmp_path / "float.tiff")
    good = {"prompt": "What?", "completion": "This.", "images": ["0.png"]}
    faults = {
        "the image 'none.png', and there is no such file in": {"images": ["none.png"]},
        r"the image .*cut\.png, which cannot be read": {"images": ["0.png", "cut.png"]},
        r"1 image\(s\), and 2 place\(s\)": {"prompt": "<image><image>"},
        r"0 image\(s\), and 1 place\(s\)": {"prompt": [say("user", "<image>")], "images": []},
        "a video, which .* does not take|VIDEO": {"videos": ["0.png"]},
        "audios, but only": {"audios": ["0.png"]},
        "the image 5": {"images": [5]},
        "an image or a video in an answer": {"completion": "<image>"},
        r"the image .*float\.tiff, which cannot be read: its pixels have 32 bits": {"images": ["float.tiff"]},
    }
    for message, changed in faults.items():
        write_lines(tmp_path / "chats.jsonl", [good, good | changed])
        with pytest.raises(SeqparError, match=f"chats.jsonl, line 2, has ({message})"):
            rows_of(path)
    write_lines(tmp_path / "chats.jsonl", [good])
    with pytest.raises(SeqparError, match=r"line 1, has images, but .* takes only text"):
        rows_of(path, f"model.name={tiny_model}")
    with pytest.raises(SeqparError, match=r"data\.image_options has sise"):
        rows_of(path, "data.image_options={sise: 3}")
    write_lines(tmp_path / "chats.jsonl", [good | {"images": None}])
    alone(refused, None, path, "the data has no image", "model.tower=trained")


def test_an_image_of_16_bits_is_scaled_and_not_clipped(tmp_path):
    grey = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(grey * 257).save(path := str(tmp_path / "deep.png"))
    assert np.array_equal(np.asarray(decoded("", Reference("image", path), range, 1))[..., 0], grey)


def test_a_cache_notices_files_that_changed_or_went_and_keeps_no_half_image(model_of, tmp_path):
    path, _ = write_run(tmp_path, model_of("idefics3"))
    before, said = rows_of(path).digest, []
    (tmp_path / "0.png").touch()
    assert rows_of(path, say=said.append).digest == before
    assert "made again" not in "".join(said)
    write_image(tmp_path / "0.png", 9)
    assert rows_of(path).digest != before
    rows_of(path, "data.seq_len=105", "data.too_long=split", say=said.append)
    assert "1 chat(s) were skipped, because data.seq_len ends before their last image" in said[-1]
    (tmp_path / "1.png").unlink()
    with pytest.raises(SeqparError, match=r"line 3, has the image .*1\.png, which cannot be read"):
        rows_of(path)


def test_a_url_is_fetched_only_if_the_config_allows_it_and_only_once(model_of, tmp_path):
    (path, _), asked = write_run(tmp_path, model_of("idefics3")), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        record = {"prompt": "What?", "completion": "This.", "image": f"http://127.0.0.1:{server.server_port}/0.png"}
        write_lines(tmp_path / "chats.jsonl", [record])
        with pytest.raises(SeqparError, match=r"line 1, has the image .* data\.fetch_urls=true"):
            rows_of(path)
        assert not asked
        assert alone(train, None, path, "data.fetch_urls=true", "train.batch_size=1") == [1, 2]
        server.shutdown()
    assert asked == ["/0.png"]
