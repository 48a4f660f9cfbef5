"""How generation can fail, besides the refusals of `model_runtime.errors` and `Unavailable`."""

from serve_app.generation.events import End


class ModelNotFound(LookupError):
    """The model does not exist, or is hidden from the caller."""


class GenerationFailed(RuntimeError):
    """A choice ended in an error after its request had been accepted."""

    def __init__(self, end: End) -> None:
        super().__init__(end.finish.error or "Generation failed.")
        self.end = end


class NoTokenLeft(GenerationFailed):
    """The request's own settings together ban every token."""
