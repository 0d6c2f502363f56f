"""JSON patches (RFC 6902) and patch sets, which add a signal to a background-only workspace."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from fitkit.data.readers.file_errors import prefix_errors_with_path, validate_path
from fitkit.errors import InputError
from fitkit.formats.pyhf.schema import PatchSet
from fitkit.formats.sources import decode_json, read_content, select_by_name, validate_size

MAX_PATCH_OPERATIONS = 100_000


def apply_patches(content: bytes, paths: Sequence[Any], patch_name: str | None) -> Any:
    """Decode `content`, and apply the patch in each of `paths`. `patch_name` selects one of a patch set."""
    document, has_patch_set = decode_json(content, dict[str, Any], "pyhf JSON"), False
    for path in paths:
        with prefix_errors_with_path(validate_path(path)):
            patch = decode_json(
                read_content(validate_path(path)), list[dict[str, Any]] | PatchSet, "a patch or a patch set"
            )
            try:
                if isinstance(patch, PatchSet):
                    patch, has_patch_set = _select_patch(patch, patch_name, document), True
                document = _apply_operations(document, patch)
            except RecursionError:
                raise InputError(
                    "The patch or the workspace is nested too deeply. Check the files."
                ) from None
    if patch_name is not None and not has_patch_set:
        raise InputError(f"patch_name={patch_name!r} needs a patch set as patch=.")
    return document


def _select_patch(patch_set: PatchSet, name: str | None, document: Any) -> list[dict[str, Any]]:
    text = json.dumps(document, sort_keys=True, ensure_ascii=False).encode()
    for algorithm, expected in patch_set.metadata.digests.items():
        if algorithm not in ("sha256", "md5"):
            raise InputError(f"The digest {algorithm!r:.40} is unsupported. Use sha256 or md5.")
        if (actual := hashlib.new(algorithm, text, usedforsecurity=False).hexdigest()) != expected.lower():
            raise InputError(
                f"The patch set is for a workspace with the {algorithm} digest {expected:.64}, but this one "
                f"has {actual}. Use the background-only file that was published with the patch set."
            )
    patches = {patch.metadata.name: patch.patch for patch in patch_set.patches}
    if name is None and len(patches) > 1:
        raise InputError(f"Choose one of {len(patches)} patches with patch_name=: {list(patches)!s:.1000}")
    return select_by_name(patches, name, "patch")


def _apply_operations(document: Any, operations: list[dict[str, Any]]) -> Any:
    if len(operations) > MAX_PATCH_OPERATIONS:
        raise InputError(
            f"The patch has {len(operations):,} operations; the limit is {MAX_PATCH_OPERATIONS:,}."
        )
    copied_bytes = 0
    for index, operation in enumerate(operations):
        try:
            if operation.get("op") == "copy":  # repeated copies grow the document exponentially
                copied_bytes += len(
                    msgspec.json.encode(jsonpointer.resolve_pointer(document, operation["from"]))
                )
                validate_size(64 * copied_bytes, "The memory of the copied values")
            document = jsonpatch.apply_patch(document, [operation], in_place=True)
        except InputError:
            raise
        except (
            jsonpatch.JsonPatchException,
            jsonpointer.JsonPointerException,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
        ) as error:
            raise InputError(
                f"Operation {index}, {operation.get('op')!r:.20} at {operation.get('path')!r:.100}, cannot "
                f"be applied ({error!s:.150}). Check that the patch belongs to this workspace."
            ) from None
    return document
