"""Each dialect of record, and each kind of file, is read rightly or refused."""

import bz2
import json
import lzma
import sys

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from seqpar import SeqparError
from seqpar.train.data import workers
from tests.train.marking import TEMPLATE, calling, documents, say, targets

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ASKED = "[user]u<end>[assistant]⟦a<end>⟧"
U, A = say("user", "u"), say("assistant", "a")
LINES = b'{"text": "2024-01-01"}\n{"text": "007"}\n{"text": "NA,\\n\\"x\\""}\n'
TEXTS = ["2⟦024-01-01<end>⟧", "0⟦07<end>⟧", 'N⟦A,\n"x"<end>⟧']
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.fixture
def read(pack, tokenizer):
    tokenizer.chat_template = TEMPLATE
    return lambda *args, **settings: documents(pack(*args, **{"seq_len": 512} | settings), tokenizer)


DIALECTS = {
    "ShareGPT with a system": (
        {"system": "s", "conversations": shared(("human", "u"), ("gpt", "a"))},
        f"[system]s<end>{ASKED}",
    ),
    "ShareGPT with calls": (
        {
            "tools": '[{"name": "f"}]',
            "conversations": shared(
                ("human", "u"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "r")
            ),
        },
        'tool {"type": "function", "function": {"name": "f"}}|[user]u<end>[assistant]⟦f{"x": 1}<end>⟧[tool]r<end>',
    ),
    "arguments as a string": (
        {"messages": [U, calling("f", '{"x":"é"}')]},
        '[user]u<end>[assistant]⟦f{"x": "é"}<end>⟧',
    ),
    "a null that is meant": (
        {"messages": [U, calling("f", {"x": None})]},
        '[user]u<end>[assistant]⟦f{"x": null}<end>⟧',
    ),
    "OpenAI's older calls": (
        {"messages": [U, say("assistant", None, function_call={"name": "f", "arguments": "{}"}), say("function", "r")]},
        "[user]u<end>[assistant]⟦f{}<end>⟧[tool]r<end>",
    ),
    "parts": (
        {"messages": [U, say("assistant", [{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "a"}])]},
        "[user]u<end>[assistant]⟦(t)a<end>⟧",
    ),
    "messages as JSON": ({"messages": json.dumps([U, A])}, ASKED),
    "Alpaca": ({"instruction": "u", "input": "", "output": "a"}, ASKED),
    "Alpaca with everything": (
        {"instruction": "i", "input": "j", "output": "o", "system": "s", "history": [["u", "a"]]},
        f"[system]s<end>{ASKED}[user]i\nj<end>[assistant]⟦o<end>⟧",
    ),
    "prompt and response": ({"prompt": "p ", "response": "r"}, "p ⟦r<end>⟧"),
    "a prompt with a system": ({"system": "s", "prompt": "u", "completion": "a"}, f"[system]s<end>{ASKED}"),
    "a chat with a text to complete it": ({"prompt": [U], "completion": "a"}, ASKED),
    "ids": ({"input_ids": [64, 65, 66]}, "a⟦bc⟧"),
    "ids with labels and padding": (
        {"input_ids": [0, 64, 65, 66, 0], "labels": [-100, -100, -100, 66, 0], "attention_mask": [0, 1, 1, 1, 0]},
        "ab⟦c⟧",
    ),
    "ids with a mask": ({"input_ids": [64, 65, 66], "assistant_masks": [0, 1, 0]}, "a⟦b⟧c"),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_each_dialect_is_read(read, name):
    assert read("a.jsonl", [DIALECTS[name][0]]) == [DIALECTS[name][1]]


def test_settings_rename_fields_and_choose_the_template(read, tokenizer):
    assert read("a.jsonl", [{"q": "u", "r": "a"}], fields={"prompt": "q", "completion": "r"}, as_chat=True) == [ASKED]
    tokenizer.chat_template = None
    assert read("a.jsonl", [{"instruction": "i", "input": "j", "output": "o"}]) == ["i\n\nj\n\n⟦o<end>⟧"]


def test_ids_that_are_packed_already_stay_apart(read):
    assert read("a.jsonl", [{"input_ids": [64, 65, 66, 67], "position_ids": [0, 1, 0, 1]}]) == ["a⟦b⟧", "c⟦d⟧"]


def test_a_field_that_is_not_read_is_named_with_its_first_place(pack):
    summary = pack("a.jsonl", [{"text": "a", "note": ""}, {"text": "b", "source": 0}]).describe()
    assert "1 record(s) have the field 'source', which is not read (first: " in summary
    assert summary.endswith("a.jsonl, line 2)")


def test_an_answer_with_an_empty_prompt_is_counted(pack):
    records = [{"prompt": prompt, "response": "abc"} for prompt in ("p", "", None)]
    assert "2 answer(s) have an empty prompt" in pack("a.jsonl", records, empty_prompts="learn").describe()


@pytest.mark.parametrize("exported", [False, True], ids=["Parquet", "JSON that was a table"])
def test_a_tables_nulls_are_not_arguments(read, tmp_path, exported):
    def record(name, argument):
        tool = {"type": "function", "function": {"name": name, "parameters": {"properties": {argument: {"type": "x"}}}}}
        return {"messages": [U, calling(name, {argument: 1}, "")], "tools": [tool]}

    records = [record("f", "x"), record("g", "y")]
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    got = read("a.jsonl", table.to_pylist()) if exported else read(files=f"{tmp_path}/a.parquet")
    assert [targets(text) for text in got] == [['f{"x": 1}<end>'], ['g{"y": 1}<end>']]
    assert "null" not in "".join(got)


def test_text_that_has_been_through_a_template_is_remarked_on_or_keeps_its_tokens(pack):
    record = [{"text": "a<end>b<end>"}]
    assert "1 text(s) name a special token" in pack("a.jsonl", record, special_tokens="text").describe()
    kept = pack("a.jsonl", record, seq_len=4, special_tokens="keep")
    assert kept.ids.tolist() == [[64, 256, 65, 256]]
    assert "special" not in kept.describe()


def test_an_answer_is_never_learned_without_its_prompt(pack, read):
    records = [{"prompt": "p" * 515, "completion": "a"}, {"prompt": "q" * 510, "completion": "bcd"}]
    records.append({"prompt": "r", "completion": "e"})
    assert read("a.jsonl", records) == ["q" * 510 + "⟦bc⟧", "r⟦e<end>⟧"]
    summary = pack("a.jsonl", records, seq_len=512).describe()
    assert "1 prompt(s) or chat(s) were skipped, because data.seq_len ends before their first target" in summary
    assert "519 token(s) went with what was too long" in summary
    assert read("a.jsonl", records, too_long="skip") == ["r⟦e<end>⟧"]
    with pytest.raises(SeqparError, match=r"line 1, has 517 tokens, more than data\.seq_len=512"):
        read("a.jsonl", records, too_long="refuse")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [U], "chosen": [A], "rejected": [say("assistant", "no")]},
        {"chosen": [U, A], "rejected": [U, say("assistant", "no")]},
        {"prompt": "u", "chosen": [U, A], "rejected": [U, say("assistant", "no")]},
        {
            "conversations": shared(("human", "u")),
            "chosen": shared(("gpt", "a"))[0],
            "rejected": shared(("gpt", "no"))[0],
        },
        {"instruction": "u", "chosen": "a", "rejected": "no"},
    ],
)
def test_each_dialect_of_pair_is_read(read, record):
    assert read("a.jsonl", [record], pairs=True) == [ASKED, ASKED.replace("⟦a", "⟦no")]


def test_only_the_last_answers_of_a_pair_are_compared(read):
    got = read("a.jsonl", [{"chosen": [U, A, U, A], "rejected": [U, A, U, say("assistant", "b")]}], pairs=True)
    assert list(map(targets, got)) == [["a<end>"], ["b<end>"]]
    got = read("a.jsonl", [{"chosen": "Q: x A: yes", "rejected": "Q: x A: yet"}], pairs=True)
    assert got == ["Q: x A:⟦ yes<end>⟧", "Q: x A:⟦ yet<end>⟧"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.1", LINES),
        ("a.JSONL.txt", LINES),
        ("a.jsonl.zst", zstd.compress(LINES[:30]) + zstd.compress(LINES[30:])),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("a [1].csv", '\ufeff Text ,id\r\n2024-01-01,1\r\n\r\n007,2\r\n,\r\n"NA,\r\n""x""",3\r\n'),
        ("a.tsv.bz2", bz2.compress(b'text\n2024-01-01\n007\n"NA,\n""x"""\n')),
        ("a.csv.zst", zstd.compress(b'text\n2024-01-01\n007\n"NA,\n""x"""\n')),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_each_kind_of_file_gives_its_texts_unchanged(read, name, content):
    assert read(name, content) == TEXTS


def test_settings_say_what_a_name_does_not(read, tmp_path):
    assert read("a.txt", LINES, format="json") == TEXTS
    assert read("a.csv", "prompt;response\np;1,5", delimiter=";") == ["p⟦1,5<end>⟧"]
    datasets.Dataset.from_dict({"text": ["ab"]}).save_to_disk(tmp_path)
    assert read(files=f"{tmp_path}/*.arrow") == ["a⟦b<end>⟧"]


@pytest.mark.parametrize("folder", ["books", "data [v2]"])
def test_a_folder_of_text_files_has_a_document_in_each(pack, read, tmp_path, folder):
    (tmp_path / folder).mkdir()
    for name in "ab":
        (tmp_path / folder / f"{name}.txt").write_text(f"{name}\nmore")
    expected = ["a⟦\nmore<end>⟧", "b⟦\nmore<end>⟧"]
    assert read(dataset=f"{tmp_path}/{folder}") == read(files=f"{tmp_path}/{folder}/[ab].txt") == expected
    assert read(files=f"{tmp_path}/**/{folder}/*.txt") == expected
    (tmp_path / folder / "c.jsonl").write_bytes(LINES)
    assert "1 file(s) in the folder belong to no split" in pack(dataset=f"{tmp_path}/{folder}").describe()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *[(name, POINTER, "is a Git LFS.*git lfs pull") for name in ("a.txt", "a.jsonl.gz", "a.parquet", "a.csv")],
        ("train", LINES, "line 1, looks like a JSON record.*data.format"),
        ("a.txt", '[\n  {\n    "instruction": "i"', "looks like a JSON record"),
        ("a.jsonl.zst", zstd.compress(LINES)[:-5], "cannot be read"),
        ("a.tar.gz", "x", "Unpack it"),
        ("a.csv", "text\na\nb,c\n", "line 3, has 2 cell"),
        ("a.csv", "body;id\na;1\n", "line 2, has the fields"),
        ("a.csv", "text\na\0b\n", "line 2, holds NUL"),
        ("a.csv", b"text\na\ncaf\xe9\n", "line 3, is not utf-8"),
        ("a.csv", 'id, text\n1, "a"\n', "line 1, has a space after its delimiter"),
        ("a.csv", "text,text\na,b\n", "names the column 'text' twice"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1, gives the field 'text' twice"),
        ("a.jsonl", [{"messages": [U, A | {"weight": 0.5}]}], "line 1, has a message with weight = 0.5"),
        ("a.jsonl", [{"messages": [U, calling("f", "{x")]}], "arguments = '{x', which is not JSON"),
        ("a.jsonl", [{"messages": [say("user", [{"type": "image_url"}]), A]}], "a place for one image more"),
        ("a.jsonl", [{"messages": [say("user", [{"type": "audio"}]), A]}], "part of the type 'audio'"),
        ("a.jsonl", [{"messages": [U, A], "images": ["a.jsonl"]}], "has images, but only text"),
        ("a.jsonl", [{"messages": [say("system", "t"), U, A], "system": "s"}], "both a system field and"),
        ("a.jsonl", [{"messages": [U, calling("f", {"x": "\ud83d"})]}], "half of a character"),
        ("a.jsonl", [{"prompt": "p", "chosen": "a", "rejected": "b"}], "is a preference pair. Add `dpo"),
        ("a.jsonl", [{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}], "do not shift"),
        ("a.jsonl", [{"input_ids": [1, 2], "labels": [1]}], "2 input_ids, but 1 labels"),
        ("a.jsonl", [{"input_ids": [1, 257]}], "line 1, has the token id 257"),
        ("a.jsonl", [{"input_ids": [[1, 2]]}], "one flat list"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 and "\n" not in value else "",
)
def test_what_cannot_be_read_rightly_is_refused_with_its_place(read, name, content, message):
    with pytest.raises(SeqparError, match=f"{name}.*{message}"):
        read(name, content)


def test_several_workers_give_the_rows_the_summary_and_the_refusal_of_one(pack, tokenizer, monkeypatch):
    monkeypatch.setattr(workers, "BATCH", 2000)
    tokenizer.chat_template = TEMPLATE
    records = [{"messages": [U, say("assistant", "a" * (n % 40), weight=int(n % 7 > 0))], "id": n} for n in range(90)]
    one, three = (pack("a.jsonl", records, seq_len=50, workers=count) for count in (1, 3))
    assert three.summary == one.summary
    with pytest.raises(SeqparError, match="line 91, would lose the 'x' turn"):
        pack("a.jsonl", [*records, {"messages": [say("x", "y"), A]}], workers=3)
