"""What `seqpar eval` can be pointed at: a model, or a run whose model is finished."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

from seqpar.errors import SeqparError
from seqpar.mesh import Mesh
from seqpar.models.parallelize import parallelize
from seqpar.train.config import Config, Model
from seqpar.train.config_file import load_config, recipes
from seqpar.train.loading import auto_class, opening
from seqpar.train.output import Output, config_of
from seqpar.train.rope import longest_sequence, scale_each_pass_alone


class Subject(NamedTuple):
    name: str  # as the user gave it
    model: Model  # where its weights and tokenizer are
    adapter: Path | None = None
    run: Config | None = None

    @classmethod
    def of(cls, name: str, trust_remote_code: bool) -> "Subject":
        path = Path(name).expanduser()
        if name.endswith((".yaml", ".yml")) or (name in recipes() and not path.exists()):
            run = load_config(name)
        elif path.is_dir() and (settings := Output.recorded_settings(path)) is not None:
            run = config_of(settings | {"output": str(path)}, path)
        else:
            return cls(name, Model(name=name, trust_remote_code=trust_remote_code))
        final, trusts = run.folder / "final", trust_remote_code or run.model.trust_remote_code
        if not final.is_dir():
            raise SeqparError(
                f"The run in {run.folder} has no final model yet. Finish it with seqpar train; for the model that it "
                f"starts from, evaluate {run.model.name}."
            )
        if (final / "config.json").is_file():
            return cls(name, Model(name=str(final), trust_remote_code=trusts), None, run)
        has_own = (final / "base").is_dir()
        base: Any = (
            {"name": str(final / "base")} if has_own else {"name": run.model.name, "revision": run.model.revision}
        )
        model = Model(**base, tokenizer=str(final / "adapter"), trust_remote_code=trusts)
        return cls(name, model, final / "adapter", run)

    def architecture(self) -> Any:
        with opening("config", "MODEL", self.model.name) as name:
            return AutoConfig.from_pretrained(name, **self._options())

    def usual_length(self) -> int | None:
        return self.run.data.seq_len if self.run else longest_sequence(self.architecture().get_text_config())

    def load(self, dtype: torch.dtype, mesh: Mesh) -> Any:
        """Return the model, split and whole in weights, on this rank's device."""
        with opening("weights", "MODEL", self.model.name) as name:
            model = auto_class(self.architecture()).from_pretrained(
                name, dtype=dtype, device_map={"": mesh.device}, **self._options()
            )
            if self.adapter is not None:
                from peft import PeftModel

                model = PeftModel.from_pretrained(model, self.adapter).get_base_model()
        scale_each_pass_alone(model)
        return parallelize(model.eval(), save_memory="auto", mesh=mesh)

    def _options(self) -> dict[str, Any]:
        return {"revision": self.model.revision, "trust_remote_code": self.model.trust_remote_code}
