import json
import shlex
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, LlamaConfig, MistralConfig, Qwen3Config

import seqpar
from seqpar.cli import main
from seqpar.memory.offloading import Offloader
from seqpar.tools.check.shrink import shrink
from seqpar.tools.plan import advice, runs
from seqpar.tools.plan.cluster import Arrangement, Cluster
from seqpar.tools.plan.fake_job import Ledger, fake_job
from seqpar.tools.plan.search import Search
from seqpar.tools.plan.tracing import MemoryTracer
from seqpar.train.config_file import load_config
from seqpar.train.loading import load_architecture
from seqpar.train.prepare import memory_settings
from tests.compiler.helpers import RealLedger
from tests.memory.work import peak_of
from tests.models.towers import batch_for, build

SIZES = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 2, "num_key_value_heads": 1}


def llama(layers):
    return LlamaConfig(**SIZES, num_hidden_layers=layers, vocab_size=500, max_position_embeddings=2048)


@pytest.fixture
def plan(tmp_path, capsys):
    llama(2).save_pretrained(tmp_path / "a [model]")
    seqpar.destroy()

    def plan(*arguments, status=0, model=tmp_path / "a [model]"):
        assert main(["plan", str(model), "--devices", "2", *map(str, arguments)]) == status
        return capsys.readouterr()[status]

    return plan


def _real_peak(mesh, config, ring):
    model = AutoModelForCausalLM.from_config(runs.architecture_of(config))
    model = seqpar.parallelize(model, memory_settings(config), mesh=mesh.arranged(ring)).train()
    ids = torch.zeros(1, config.data.seq_len).long()
    with RealLedger() as ledger:
        model(ids[:, :8], labels=ids[:, :8]).loss.backward()
        ledger.peak = before = ledger.held()
        model(ids, labels=ids).loss.backward()
    return ledger.peak - before


@pytest.mark.parametrize(("memory", "ring"), [("save", 1), ("auto", 2)])
@pytest.mark.sample(1)
def test_four_fake_layers_predict_the_tensors_of_eight_real_ones(pool, tmp_path, memory, ring):
    llama(8).save_pretrained(tmp_path)
    config, _ = runs.starting_run(str(tmp_path), [], on_cpu=True)
    seqpar.destroy()
    with fake_job(2):
        planner = Search(config, runs.architecture_of(config), Cluster(2, 1e9, cpu=True))
        option = planner.option(Arrangement(2 // ring, ring, 1, "ddp", memory), 2048)
    used = option.footprint
    assert used.kept + used.working == pytest.approx(pool.run(2, _real_peak, option.config, ring)[0], rel=0.1)
    assert used.state == 16 * sum(p.numel() for p in planner.tracer.whole.parameters())


def _peak_with_images(mesh, config, images):
    model = seqpar.parallelize(build("gemma3", **TOWER), memory_settings(config), mesh=mesh)
    batch = batch_for(model, images)
    model(**batch).loss.backward()
    weights = [x for p in model.parameters() for x in (p, p.grad) if x is not None]
    return peak_of(lambda: model(**batch).loss.backward(), [*batch.values(), *weights]), batch["input_ids"].shape[1]


TOWER = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6}


@pytest.mark.parametrize("checkpoint", ["off", "layers"])
@pytest.mark.sample(1)
def test_a_plan_counts_a_tower_from_its_sizes(pool, tmp_path, checkpoint):
    build("gemma3", **TOWER).config.save_pretrained(tmp_path)
    config, _ = runs.starting_run(
        str(tmp_path), ["model.tower=trained", f"memory.checkpoint={checkpoint}"], on_cpu=True
    )
    peak, length = pool.run(2, _peak_with_images, config, 16)[0]
    config = config.model_copy(update={"data": config.data.model_copy(update={"seq_len": length})})
    seqpar.destroy()
    with fake_job(2):
        used = MemoryTracer(config, runs.architecture_of(config), Cluster(2, 1e9, cpu=True), 64 / length).trace(config)
    assert used.kept + used.working == pytest.approx(peak, rel=0.1)


def _real_choice(mesh, config, limit):
    model = AutoModelForCausalLM.from_config(runs.architecture_of(config))
    model = seqpar.parallelize(model, "auto", memory_limit=limit, mesh=mesh).train()
    ids = torch.zeros(1, config.data.seq_len).long()
    with RealLedger() as ledger:
        model(ids, labels=ids).loss.backward()
    return seqpar.explain(model, quiet=True).memory, ledger.peak + 3 * sum(p.nbytes for p in model.parameters())


def test_a_plan_makes_the_choice_of_a_real_run_and_has_its_peak(pool, tmp_path):
    llama(12).save_pretrained(tmp_path)
    config, _ = runs.starting_run(str(tmp_path), [], on_cpu=True)
    seqpar.destroy()
    with fake_job(2):
        planner = Search(config, runs.architecture_of(config), Cluster(2, 5e7, cpu=True))
        option = planner.option(Arrangement(2, 1, 1, "ddp", "auto"), 2048)
    choice, peak = pool.run(2, _real_choice, option.config, 45_000_000)[0]
    assert option.layers == choice
    assert ";" in choice
    assert option.footprint.total == pytest.approx(peak, rel=0.05)


def test_a_million_tokens_of_an_8b_model_are_predicted_to_take_under_300_seconds(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    Qwen3Config(**sizes, vocab_size=151936).save_pretrained(tmp_path)
    config, _ = runs.starting_run(str(tmp_path), ["train.batch_size=1"], on_cpu=False)
    seqpar.destroy()
    with fake_job(8):
        planner = Search(config, runs.architecture_of(config), Cluster(8, 80 * 2**30))
        option = planner.option(Arrangement(8, 1, 1, "fsdp", "auto"), 2**20)
    # The estimate by which "auto" chooses leaves little of the traced memory unused.
    assert 0.85 * planner.cluster.usable < option.footprint.total <= planner.cluster.usable
    assert all(part.startswith("keep_output") for part in option.layers.split("; "))
    # Attention alone takes 254 s at cuDNN's published rates.
    assert 254 < option.cost.seconds <= 300
    assert 0.4 < option.cost.mfu < 0.5


def deep(family, folder):
    """Twelve layers in the family's own pattern."""
    config = shrink(AutoConfig.for_model(family))
    kinds = {
        "qwen3_5_text": ["linear_attention"] * 3 + ["full_attention"],
        "qwen3_next": ["linear_attention"] * 3 + ["full_attention"],
        "lfm2": ["conv", "conv", "full_attention"],
    }.get(family, config.layer_types)
    settings = {name: x for name, x in config.to_dict().items() if not isinstance(x, list)}
    settings |= {"num_hidden_layers": 12, "max_position_embeddings": 4096}
    settings |= {"layer_types": (kinds * 12)[:12]} if "layer_types" in vars(config) else {}
    type(config).from_dict(settings).save_pretrained(folder)
    seqpar.destroy()
    return runs.starting_run(str(folder), [], on_cpu=True)[0]


@pytest.mark.parametrize(("memory", "engine"), [("save", "fsdp"), ("auto", "ddp")])
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "mamba2", "deepseek_v32"])
@pytest.mark.sample(1)
def test_a_hybrids_first_layers_predict_all_of_them(tmp_path, family, memory, engine):
    config, choice = deep(family, tmp_path), Arrangement(2, 1, 1, engine, memory)
    with fake_job(2):
        planner = Search(config, runs.architecture_of(config), Cluster(2, 1e9, cpu=True))
        assert planner.tracer.traced == 4
        few = planner.option(choice, 2048).footprint
        planner.tracer.traced = 12
        assert few.total == pytest.approx(planner.option(choice, 2048).footprint.total, rel=0.05)


@pytest.mark.parametrize("memory", ["auto", "save"])
@pytest.mark.sample(1)
def test_a_plan_of_convolutions_and_attention_has_the_tensors_of_a_real_pass(pool, tmp_path, memory):
    config = deep("lfm2", tmp_path)
    with fake_job(2):
        planner = Search(config, runs.architecture_of(config), Cluster(2, 1e9, cpu=True))
        option = planner.option(Arrangement(2, 1, 1, "ddp", memory), 2048)
    used = option.footprint
    assert used.kept + used.working == pytest.approx(pool.run(2, _real_peak, option.config, 1)[0], rel=0.1)


def test_a_recurrent_layer_is_not_timed_as_attention(tmp_path):
    config = deep("qwen3_5_text", tmp_path)
    with fake_job(2):
        clock = Search(config, runs.architecture_of(config), Cluster(2, 1e9, cpu=True)).clock
        choice = Arrangement(2, 1, 1, "ddp", "auto")
        heads, state = (
            clock.cost(choice, choice.applied_to(runs.starting_run(str(tmp_path), [route], on_cpu=True)[0], 2048), 1)
            for route in ("parallel.route=ulysses", "parallel.route=halo")
        )
    assert (clock.windows, sum(clock.recurrences.values())) == ({None: 3}, 9)
    assert (heads.routes[-1], state.routes[-1]) == ("heads", "state")
    assert state.sent < heads.sent / 2


def test_a_window_is_planned_on_its_own_route(tmp_path):
    MistralConfig(**SIZES, num_hidden_layers=2, vocab_size=500, sliding_window=64).save_pretrained(tmp_path / "window")
    seqpar.destroy()
    config, _ = runs.starting_run(str(tmp_path / "window"), ["data.seq_len=2048"], on_cpu=True)
    forced = config.model_copy(update={"parallel": config.parallel.model_copy(update={"route": "ulysses"})})
    with fake_job(2):
        clock = Search(config, runs.architecture_of(config), Cluster(2, 1e9, cpu=True)).clock
        auto, ulysses = (clock.cost(Arrangement(2, 1, 1, "ddp", "auto"), each, 1) for each in (config, forced))
    assert (auto.routes, ulysses.routes) == (("halo",), ("ulysses",))
    layers, head_bytes = 2, 2 * 32 * 4
    assert ulysses.sent - auto.sent == layers * head_bytes * (2048 * 2 - 63)


def test_host_memory_is_counted_as_the_pinned_allocator_hands_it_out():
    with Ledger() as ledger:
        x = torch.empty(1025, 1024, device="cpu")
        block = x.new_empty(x.shape, device="meta")
        assert ledger.held(on_host=True) == 8 << 20
        del block
        parked = Offloader("host").pack(x)
        assert ledger.held(on_host=True) == (4 << 20) + (1 << 16)
        del parked


def test_the_longest_sequence_fills_the_memory_and_becomes_a_run(plan, tmp_path):
    (best,) = json.loads(plan("--cpu", "--memory", "0.1 GB", "--json", "--output", tmp_path / "run.yaml"))["options"]
    assert 0.97 * 90e6 < best["bytes"]["total"] <= 90e6
    config = load_config(str(tmp_path / "run.yaml"))
    with fake_job(2):
        traced = MemoryTracer(config, runs.architecture_of(config), Cluster(2, 1e8, cpu=True)).trace(config)
    assert 0.97 * 90e6 < traced.total <= 90e6
    assert (config.data.seq_len, config.parallel.sp, config.memory.save) == (best["seq_len"], 2, True)
    assert load_architecture(config).max_position_embeddings >= best["seq_len"] > 2048


def test_with_room_to_spare_nothing_is_recomputed(plan):
    text = plan("--memory", "80GiB", "--seq-len", "4096", "--top", "1")
    assert "a [model] in bfloat16" in text
    assert [line.split()[-1] for line in text.splitlines() if "memory settings" in line] == ["auto"]
    assert "choice 1: keep everything in all layers" in text
    assert "These are predictions" in text


def test_what_cannot_be_planned_says_why(plan, tmp_path):
    assert "at any length" in plan("--memory", "1MB", status=1)
    assert "Name a new file" in plan("--memory", "1GB", "--output", tmp_path / "a [model]" / "config.json", status=1)
    assert "cannot be loaded" in plan("--memory", "1GB", model=tmp_path, status=1)
    GPT2Config().save_pretrained(tmp_path / "gpt2")
    assert "2 to 1024" in plan("--memory", "1GB", "--seq-len", 2000, model=tmp_path / "gpt2", status=1)
    with pytest.raises(SystemExit):
        plan("--memory", "80")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the machine's memory")
def test_a_run_that_runs_out_of_memory_is_told_what_would_fit(run_file, capsys):
    seqpar.destroy()
    full = mock.patch("seqpar.train.loop.train_step", side_effect=torch.OutOfMemoryError("out of memory"))
    with full, mock.patch.object(advice, "capacity", return_value=10**8):
        assert main(["train", str(run_file)]) == 1
    seqpar.destroy()
    *_, heading, line = capsys.readouterr().err.splitlines()
    assert "ran out of memory" in heading
    assert load_config(str(run_file), line.partition("(")[0].split()).parallel.sp == 1


def test_a_job_with_peers_gets_the_command_if_planning_takes_long(run_file, plan):
    config = load_config(str(run_file))
    config.folder.mkdir()
    with mock.patch.object(advice, "_PATIENCE_WITH_PEERS", 0.01):
        _, *command = shlex.split(advice.advice(config, torch.device("cpu"), 2).splitlines()[-1])
    assert main([*command, "--top=1"]) == 0


def test_lora_on_bfloat16_files_is_planned_for_an_engine_that_the_run_does_not_name(plan, tmp_path):
    LlamaConfig(**SIZES, num_hidden_layers=2, vocab_size=500, dtype="bfloat16").save_pretrained(tmp_path / "half")
    arguments = "--memory", "1GB", "--longest", "--host-memory", "1GB", "--json", "model.lora.rank=1"
    options = json.loads(plan(*arguments, model=tmp_path / "half"))["options"]
    count = sum(p.numel() for p in AutoModelForCausalLM.from_config(llama(2)).parameters())
    assert options[0]["engine"] == "fsdp"
    assert options[0]["bytes"]["weights"] == pytest.approx(count, rel=0.05)
