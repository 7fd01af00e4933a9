"""Sentence embeddings: finding a model's files, in a folder or on Hugging Face, and running them on ONNX Runtime."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore import limits
from featurestore.errors import DataError, DefinitionError, StoreError, missing_package
from featurestore.expr.arrow import Floats, whole
from featurestore.expr.nodes import Vector
from featurestore.expr.vectors import as_elements

_TOKENIZER = "tokenizer.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?")
# What one model's recent embeddings may take, so that a text is not embedded again in a later pass or build.
_REMEMBERED_BYTES = 2**29
_LOCK = RLock()


@dataclass(frozen=True)
class ModelFiles:
    """A model on this machine. `name` finds the same again: it is a folder, or a name on the hub with its commit."""

    name: str
    weights: Path
    tokenizer: Path

    @property
    def digest(self) -> str:
        """The SHA-256 of the two files' own. Version hashes rest on it, so it must never change."""
        digests = (_sha256(file, file.stat().st_ctime_ns) for file in (self.weights, self.tokenizer))
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()


@cache
def _sha256(path: Path, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_model(model: str, weights: str, folder: Path | None = None) -> ModelFiles:
    """The files of `model`: a folder, which may be relative to `folder`, or else `owner/name` on Hugging Face."""
    if (place := (folder or Path.cwd()) / Path(model).expanduser()).is_dir():
        if lacking := [name for name in (weights, _TOKENIZER) if not (place / name).is_file()]:
            raise DefinitionError(f"the model in {place} has no {lacking[0]}. Add it, or set `weights`.")
        _limit_size(model, (place / weights).stat().st_size)
        return ModelFiles(model, place / weights, place / _TOKENIZER)
    if not (named := _HUB_NAME.fullmatch(model)):
        raise DefinitionError(f"the model '{model}' is neither a folder nor a name like owner/model on Hugging Face.")
    path = _download(named[1], weights, named[2])
    commit = path.parents[len(Path(weights).parts) - 1].name
    return ModelFiles(f"{named[1]}@{commit}", path, _download(named[1], _TOKENIZER, named[2]))


def _download(repository: str, file: str, revision: str | None) -> Path:
    """A copy that this machine already has wins, so that a version does not change with the hub's newest commit."""
    download = _library("huggingface_hub").hf_hub_download
    try:
        with suppress(FileNotFoundError):
            return Path(download(repository, file, revision=revision, local_files_only=True))
        _limit_size(repository, download(repository, file, revision=revision, dry_run=True).file_size)
        return Path(download(repository, file, revision=revision))
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise StoreError(
            f"there is no folder '{repository}', and its {file} could not be fetched from Hugging Face: {reason:.200} "
            "Name a model that has ONNX weights, or a folder that holds one."
        ) from error


def _limit_size(model: str, size: int) -> None:
    if size > limits.EMBEDDING_MODEL_BYTES:
        raise DefinitionError(
            f"the weights of '{model}' take {size:,} bytes, and the limit is {limits.EMBEDDING_MODEL_BYTES:,}. "
            "Choose a smaller model."
        )


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise missing_package("text_embed", name.replace("_", "-")) from None


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """ONNX Runtime reports to its maker, unless this variable is set when it starts."""
    is_ours = (name := "ORT_DISABLE_TELEMETRY") not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]


class Encoder:
    """A loaded model. `embed` gives a text's embedding, of `width` floats and of length 1."""

    def __init__(self, files: ModelFiles, pooling: str, max_tokens: int) -> None:
        self.files, self._pooling = files, pooling
        with _without_telemetry():
            runtime, tokenizers = _library("onnxruntime"), _library("tokenizers")
            options = runtime.SessionOptions()
            options.log_severity_level = 4
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            try:
                self._session = runtime.InferenceSession(files.weights.read_bytes(), options, ["CPUExecutionProvider"])
                self._tokenizer = tokenizers.Tokenizer.from_file(str(files.tokenizer)).compile()
            except Exception as error:
                raise DefinitionError(f"the model '{files.name}' cannot be loaded: {error!s:.300}") from error
        self._truncation = tokenizers.Truncation(max_tokens)
        self._inputs = [each.name for each in self._session.get_inputs()]
        # A text that fills `max_tokens` shows at once whether the model can take so many.
        self.width = len(self._embed("a " * max_tokens))
        if self.width > limits.EMBEDDING_WIDTH:
            raise DefinitionError(
                f"the model '{files.name}' gives {self.width:,} columns, and the limit is {limits.EMBEDDING_WIDTH:,}. "
                "Choose a smaller model."
            )
        self.embed = lru_cache(_REMEMBERED_BYTES // (4 * self.width))(self._embed)

    def _embed(self, text: str) -> np.ndarray:
        """Each text runs alone. In a batch, its last digits would depend on how long the others are."""
        ids = np.array([self._tokenizer.encode(text, padding=None, truncation=self._truncation).ids], np.int64)
        if not ids.size:
            return np.zeros(self.width, np.float32)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        try:
            found = self._session.run(None, {name: given[name] for name in self._inputs})[0][0]
        except Exception as error:
            raise DataError(
                f"the model '{self.files.name}' failed on a text of {ids.size:,} tokens: {error!r:.300}. "
                "Lower `max_tokens`, or choose a model that encodes text."
            ) from error
        if found.ndim == 2:  # a vector for each token
            found = found.mean(axis=0) if self._pooling == "mean" else found[0]
        return np.asarray(found / (np.linalg.norm(found) or 1), np.float32)


# By digest, pooling and `max_tokens`.
_ENCODERS: dict[tuple[str, str, int], Encoder] = {}


def encoder(files: ModelFiles, pooling: str, max_tokens: int) -> Encoder:
    """The process's one encoder with these weights and settings."""
    with _LOCK:
        if (key := (files.digest, pooling, max_tokens)) not in _ENCODERS:
            _ENCODERS[key] = Encoder(files, pooling, max_tokens)
        return _ENCODERS[key]


def files_of(node: Vector) -> ModelFiles:
    """The files that have the node's digest: a logged model's own copy, or else the model that the node names."""
    model, weights, digest = (node.options[name] for name in ("model", "weights", "digest"))
    copies = [(digest, folder) for folder in node.folders if (folder / digest).is_dir()]
    originals = [(model, folder) for folder in (*node.folders, Path.cwd()) if (folder / model).is_dir()]
    for name, folder in [*copies, *originals] or [(model, Path.cwd())]:
        if (files := find_model(name, weights, folder)).digest == digest:
            return files
    raise DefinitionError(
        f"the files of the model '{model}' have changed since it was registered. "
        "Restore them, or register the feature again to make a new version."
    )


def copy_of(node: Vector) -> dict[Path, bytes]:
    """By its path from a folder in which `files_of` will look, each file of the node's model."""
    files, place = files_of(node), Path(node.options["digest"])
    return {
        place / node.options["weights"]: files.weights.read_bytes(),
        place / _TOKENIZER: files.tokenizer.read_bytes(),
    }


class Embeddings:
    """The vectorizer of `text_embed`."""

    def __init__(self, node: Vector) -> None:
        options = node.options
        self._embed = encoder(files_of(node), options["pooling"], options["max_tokens"]).embed

    def batch(self, *columns: pa.ChunkedArray) -> Floats:
        texts = whole(columns[0]).dictionary_encode()
        distinct = np.array([*map(self._embed, texts.dictionary.to_pylist())], np.float64)
        return np.asarray(distinct[texts.indices.to_numpy()])

    def row(self, *values: Any) -> Sequence[float | None]:
        return as_elements(self._embed(values[0]))
