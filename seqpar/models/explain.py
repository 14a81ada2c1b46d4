"""`seqpar.explain`."""

from torch import nn

from seqpar.errors import SeqparError
from seqpar.models.plan import Plan, joined

_MARKS = "_seqpar", "_seqpar_wrap", "_seqpar_auto"


def explain(model: nn.Module, *, quiet: bool = False) -> Plan:
    """Print how each module of a model is split, and why. Returns that plan. One rank may ask alone.

    Args:
        model: What `parallelize`, `wrap` or `auto_parallelize` returned, or a module that holds such ones. The last two
            have a plan once they have been called.
        quiet: Print nothing.

    Example:
        >>> block = seqpar.wrap(torch.nn.TransformerEncoderLayer(32, 4, batch_first=True))
        >>> layout = seqpar.Layout(64)
        >>> y = block(torch.ones(1, layout.local_len, 32), layout=layout)
        >>> seqpar.explain(block, quiet=True)["self_attn"].style
        'exchange'
    """
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    plans = {path: vars(module)[mark].plan() for path, module in modules for mark in _MARKS if mark in vars(module)}
    plans = {path: plan for path, plan in plans.items() if plan is not None}
    if not plans:
        raise SeqparError(
            f"This {type(model).__name__} has no plan. Pass it to seqpar.parallelize; or to wrap or auto_parallelize, "
            "and call it once on two or more ranks."
        )
    entries = {joined(path, name): entry for path, plan in plans.items() for name, entry in plan.items()}
    memory = "; ".join(plan.memory for plan in plans.values() if plan.memory) or None
    prefixes = "; ".join(plan.prefixes for plan in plans.values() if plan.prefixes) or None
    found = Plan(entries, sum(plan.whole_share for plan in plans.values()) / len(plans), memory, prefixes)
    if not quiet:
        print(found)
    return found
