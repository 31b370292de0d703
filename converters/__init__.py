"""Reading GGUF and safetensors; writing and opening checkpoints."""

from converters.conversion import convert
from converters.errors import Ds4jaxError
from converters.model import ModelFiles, TensorInfo, Vocabulary
from converters.opening import open_model

__all__ = ["Ds4jaxError", "ModelFiles", "TensorInfo", "Vocabulary", "convert", "open_model"]
