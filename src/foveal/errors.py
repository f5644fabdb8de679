"""The errors that Foveal raises on purpose. All are ValueErrors, as in vLLM."""


class FovealError(ValueError):
    """Something that the caller can put right. The message names the cause."""


class ModelError(FovealError):
    """A model cannot be found, read or fitted into memory."""


class InputError(FovealError):
    """An option, prompt or image is invalid. No other request is affected."""
