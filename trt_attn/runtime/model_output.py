"""What a loaded model returns in place of a dictionary or of its library's output class."""

from diffusers.utils import BaseOutput


class ModelOutput(BaseOutput):
    """Can be read by key, attribute or position. Only a subclass is a pytree, whose tensors forecasting can find."""
