import json

import pytest
from tokenizers import decoders
from transformers import AutoTokenizer

from seqpar.train.config import Data
from seqpar.train.data import cache
from seqpar.train.data.rows import Rows


@pytest.fixture
def tokenizer(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture
def pack(tokenizer, tmp_path_factory, monkeypatch):
    """The rows of one file, whose content is bytes, text or a list of records; or of the data that `settings` name."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)

    def pack(name=None, content=b"", seq_len=16, pairs=False, **settings):
        folder = tmp_path_factory.mktemp("my data")
        if name:
            content = "\n".join(map(json.dumps, content)) if isinstance(content, list) else content
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
            settings["files"] = str(folder / name)
        data = Data(seq_len=seq_len, **settings)
        list(cache.build(cache.find_sources(data)[0], data, tokenizer, folder / "cache", pairs=pairs))
        return Rows(folder / "cache")

    return pack
