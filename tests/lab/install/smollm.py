"""`python -m tests.lab.install.smollm`: download the one trained model, for the demo and runs that need recall."""

from __future__ import annotations

import logging
from pathlib import Path

from tests.lab.home import model_folder

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each is asked for by name, because some hubs serve a model's files and refuse to list them.
FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def fetch() -> Path:
    """The model's folder. The hub is asked only for the files that it lacks."""
    folder = model_folder("smollm")
    if missing := [file for file in FILES if not (folder / file).exists()]:
        print(f"Downloading {NAME} (270 MB) ...", flush=True)
        _download(missing, folder)
    return folder


def _download(files: list[str], folder: Path) -> None:
    from huggingface_hub import hf_hub_download, utils

    utils.logging.set_verbosity(logging.CRITICAL)  # it warns at each of its retries
    for file in files:
        try:
            with utils.disable_progress_bars():
                hf_hub_download(NAME, file, local_dir=folder)
        except Exception as error:  # the client passes on the errors of the disk and of its HTTP library
            raise SystemExit(
                f"Could not download {file} of {NAME} ({_cause(error)}). "
                f"Try again, name a mirror in HF_ENDPOINT, or copy the model's files into {folder}."
            ) from None


def _cause(error: BaseException) -> str:
    """The client's own message often blames the connection for what was a refusal."""
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code}"
    if error.__cause__:
        return _cause(error.__cause__)
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".") or type(error).__name__


if __name__ == "__main__":
    fetch()
