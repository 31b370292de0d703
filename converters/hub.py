"""Finding a hub repository's safetensors in the local cache, or downloading them."""

import re
from pathlib import Path

from converters.errors import Ds4jaxError
from converters.files import read_json
from converters.safetensors_model import CONFIG, INDEX, WEIGHTS, check_model_type, shard_names

SMALL_FILES = [
    CONFIG,
    INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]


def is_hub_id(source: str) -> bool:
    """Whether `source`, which is no local file, is `owner/name` and not a mistyped path."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return not source.lower().endswith((".gguf", ".safetensors")) and not Path(source).parent.is_dir()


def _weight_names(folder: Path) -> list[str]:
    return shard_names(folder / INDEX) if (folder / INDEX).exists() else [WEIGHTS]


def _is_whole(folder: Path) -> bool:
    return all((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json", *_weight_names(folder)))


def download(repository: str) -> Path:
    """Returns the folder. A whole copy in the cache is used as it is, with no request."""
    import httpx
    import huggingface_hub
    from huggingface_hub import errors

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, CONFIG)
        if isinstance(cached, str) and _is_whole(Path(cached).parent):
            return Path(cached).parent
        # The settings come first, so that a model which cannot run is refused before its weights are fetched.
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=SMALL_FILES))
        if not (folder / CONFIG).exists():
            raise Ds4jaxError(
                f"{repository}: no {CONFIG} in this repository; download a GGUF yourself and give its path"
            )
        check_model_type(read_json(folder / CONFIG), Path(repository))
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=_weight_names(folder)))
    except errors.GatedRepoError as error:
        raise Ds4jaxError(f"{repository}: the repository is gated; accept its terms and set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Ds4jaxError(f"{repository}: no such file or folder, and no such hub repository") from error
    except (OSError, RuntimeError, httpx.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise Ds4jaxError(f"{repository}: no such file or folder, and the download failed: {reason}") from error
