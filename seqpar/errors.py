"""The one exception and the one warning that seqpar raises on purpose."""


class SeqparError(RuntimeError):
    """A refusal. Its message names the value, the rule that it breaks, and the fix."""


class SeqparWarning(UserWarning):
    """The result is exact, but it costs more, or means something else, than the caller may expect."""
