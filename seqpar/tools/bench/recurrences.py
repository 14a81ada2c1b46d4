"""One forward and backward pass of a gated delta rule, by each route and gathered."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from seqpar.layout import Layout
from seqpar.mesh import Mesh
from seqpar.models.parallelize import parallelize
from seqpar.parallel.scan import scan
from seqpar.tools.bench.cases import Case
from seqpar.tools.bench.contenders import Contender

_SMALL = 32  # the vocabulary and the MLP's width, so that nearly all of the work is the recurrent layer's


class Recurrences:
    """In "recurrent", Qwen 3.5's layer with its projections and its convolution. In "scan", its recurrence alone.

    The case's heads are those of the values, and its KV heads those of the queries and keys.
    """

    def __init__(self, case: Case, mesh: Mesh, head_size: int, dtype: torch.dtype) -> None:
        self.case, self.mesh, self.head_size, self.dtype = case, mesh, head_size, dtype

    def builders(self) -> dict[str, Callable[[], Contender]]:
        if self.case.suite == "scan":
            routes = {f"route {name}": partial(self.alone, name) for name in ("heads", "state")}
            return {"seqpar": partial(self.alone, "auto"), **routes}
        return {
            "seqpar": self.layer,
            "route heads": partial(self.layer, route="ulysses"),
            "route state": partial(self.layer, route="halo"),
            "gathered": partial(self.layer, plan={"model.layers.*.linear_attn": "gather"}),
        }

    def layer(self, **options: Any) -> Contender:
        model = parallelize(self._model().to(self.mesh.device).train(), mesh=self.mesh, **options)
        ids = torch.randint(_SMALL, (self.case.batch, self.case.tokens)).to(self.mesh.device)
        return lambda: model(ids, labels=ids).loss.backward()

    def alone(self, route: str) -> Contender:
        case, layout = self.case, Layout(self.case.tokens, mesh=self.mesh)
        rule = sys.modules[type(self._model()).__module__].torch_chunk_gated_delta_rule

        def kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> Any:
            options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
            return rule(q, k, v, g=g, beta=beta, **options)

        def drawn(*shape: int) -> Tensor:
            return torch.randn(case.batch, layout.local_len, *shape, dtype=self.dtype, device=self.mesh.device)

        q, k, v, grad = (drawn(n, self.head_size) for n in (case.kv_heads, case.kv_heads, case.heads, case.heads))
        xs = [x.requires_grad_() for x in (q, k, v, -drawn(case.heads).sigmoid(), drawn(case.heads).sigmoid())]
        return lambda: torch.autograd.grad(scan(kernel, *xs, layout=layout, values=2, route=route), xs, grad)

    def _model(self) -> Any:
        torch.manual_seed(0)
        case, size = self.case, self.head_size
        config = AutoConfig.for_model(
            "qwen3_5_text",
            num_hidden_layers=1,
            layer_types=["linear_attention"],
            hidden_size=case.heads * size,
            intermediate_size=_SMALL,
            vocab_size=_SMALL,
            linear_num_value_heads=case.heads,
            linear_num_key_heads=case.kv_heads,
            linear_key_head_dim=size,
            linear_value_head_dim=size,
        )
        return AutoModelForCausalLM.from_config(config, dtype=self.dtype)
