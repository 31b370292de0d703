"""From text to tokens and back: tokenizers, chat formats, stop strings and text files."""

from ds4jax.text.base import ChatFormat
from ds4jax.text.chat import chat_format
from ds4jax.text.files import read_text
from ds4jax.text.stops import StopStrings
from ds4jax.text.tokenizer import TextStream, Tokenizer
