"""Versioned JSON documents with a checksum, in numbered files that a failed write cannot lose."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spark_em.core.errors import StorageError
from spark_em.core.settings import Json
from spark_em.persistence.stores import Store
from spark_em.persistence.validation import TEXT, expect_object, reject_non_finite_numbers

logger = logging.getLogger("spark_em")

type Content = dict[str, Json]
type Migration = Callable[[Content], Content]

#: Enough of a file to hold its "format" key.
_HEADER_BYTES = 64


class CorruptDocumentError(StorageError):
    """The file is not what was written. Unlike one of a newer version, an older may replace it."""


class _NumberedFile(NamedTuple):
    number: int
    name: str

    @property
    def is_temporary(self) -> bool:
        return self.name.startswith(".")


@dataclass(frozen=True)
class DocumentFormat:
    """One kind of stored document.

    Attributes:
        name: The prefix of its files, as in `model-000001.json`.
        version: The version that is written.
        retained_count: How many of the newest files a write leaves.
        migrations: For each older version v, the function that converts its content to v + 1.
    """

    name: str
    version: int
    retained_count: int = 1
    migrations: Mapping[int, Migration] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if missing := sorted(set(range(1, self.version)) - self.migrations.keys()):
            raise ValueError(f"the {self.name} format has no migration from version {missing[0]}")

    def encode_document(self, content: Content, indent: int | None = None) -> str:
        header = {
            "format": f"spark-em {self.name}",
            "version": self.version,
            "sha256": compute_digest(content),
        }
        text = json.dumps(header | content, indent=indent)
        return _collapse_innermost_lists(text) if indent else text

    def decode_document[Value](
        self, text: str | bytes, location: str, build: Callable[[Content], Value]
    ) -> Value:
        """Verify `text`, migrate it to the current version, and pass its content to `build`."""
        prefix = f"{location} is not a usable {self.name}"
        try:
            version, content = self._parse_document(text)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CorruptDocumentError(f"{prefix}: {error}") from None
        if version > self.version:
            raise StorageError(f"{prefix}: its format is version {version}; upgrade spark-em")
        try:
            for older_version in range(version, self.version):
                content = self.migrations[older_version](content)
            return build(content)
        except (ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{prefix}: {error}") from None

    def list_files(self, store: Store) -> list[str]:
        """Return the names of the documents in `store`, the newest first."""
        with store.translate_errors(f"read a {self.name} from"):
            files = self._list_numbered_files(store)
        return [file.name for file in files if not file.is_temporary]

    def read_document[Value](self, store: Store, build: Callable[[Content], Value]) -> Value | None:
        """Decode the newest valid file, or return None if there is none."""
        names = self.list_files(store)
        for name in names:
            with store.translate_errors(f"read a {self.name} from"):
                data = store.read_file(name)
            try:
                return self.decode_document(data, f'"{store.path}/{name}"', build)
            except CorruptDocumentError as error:
                if name == names[-1] and self.retained_count == 1:
                    raise
                logger.warning("%s; skipping it", error)
        return None

    def write_document(self, store: Store, text: str) -> None:
        """Add a file with the next number, and delete older ones only once it is complete."""
        with store.translate_errors(f"save the {self.name} to"):
            older_files = self._list_numbered_files(store)
            committed_names = [file.name for file in older_files if not file.is_temporary]
            for name in committed_names:
                if not self._has_own_header(store.read_file(name)):
                    raise FileExistsError(f'it holds "{name}", which spark-em did not write')
            number = older_files[0].number + 1 if older_files else 1
            store.write_file(f"{self.name}-{number:06d}.json", f"{text}\n".encode())
            retained_names = committed_names[: self.retained_count - 1]
            for file in older_files:
                if file.name not in retained_names:
                    store.delete_file(file.name)

    def _parse_document(self, text: str | bytes) -> tuple[int, Content]:
        content = json.loads(text)
        expected_format = f"spark-em {self.name}"
        if not isinstance(content, dict) or content.pop("format", None) != expected_format:
            raise ValueError(
                f'it was not written by spark-em: key "format" is not "{expected_format}"'
            )
        version = content.pop("version", None)
        if type(version) is not int or version < 1:
            raise ValueError(f'key "version" must be a positive integer; got {version!r:.80}')
        if version <= self.version:  # A newer version may compute its checksum differently.
            _verify_checksum(content)
        return version, content

    def _list_numbered_files(self, store: Store) -> list[_NumberedFile]:
        """Return the newest first, including the temporary files of a killed process."""
        numbered = rf"{self.name}-(\d{{6,7}})\.json"
        pattern = rf"{numbered}|\.{numbered}\.[0-9a-f]{{12}}"
        matches = filter(None, (re.fullmatch(pattern, name) for name in store.list_names()))
        files = [_NumberedFile(int(match[1] or match[2]), match[0]) for match in matches]
        return sorted(files, reverse=True)

    def _has_own_header(self, data: bytes) -> bool:
        """Return whether `data` starts as this format does, even if it is truncated."""
        actual = b"".join(data[:_HEADER_BYTES].split())
        expected = f'{{"format":"spark-em{self.name}"'.encode()
        return actual[: len(expected)] == expected[: len(actual)]


def compute_digest(content: Json) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, allow_nan=False).encode()).hexdigest()


def _verify_checksum(content: Content) -> None:
    """Remove the key "sha256" from `content`, and compare it with the digest of the others."""
    expect_object({"sha256": TEXT})(content, "")
    expected = content.pop("sha256")
    try:
        actual = compute_digest(content)
    except ValueError:
        reject_non_finite_numbers(content)  # Raises the same error, with the key.
        raise
    if actual != expected:
        raise ValueError("its checksum does not match, so it has been damaged or edited")


def _collapse_innermost_lists(text: str) -> str:
    """Put each innermost list of numbers on one line, which keeps matrices readable."""
    return re.sub(r"\[\n([^\[\]{}\"]*)\]", lambda match: f"[{' '.join(match[1].split())}]", text)
