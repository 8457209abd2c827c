"""Encode class and domain names as MLflow metric and tag keys."""

import hashlib
import re

MAX_KEY_LENGTH = 239  # MLflow's 250, less the prefix `winner_` and the suffix `_std`
DIGEST_LENGTH = 8


def encode_key(*parts: str) -> str:
    """Join `parts` with slashes into a valid key. Distinct parts give distinct keys.

    A part that has only word characters, spaces and hyphens is unchanged. In any other, the
    remaining characters become underscores, and a digest of the original follows a period.
    """
    key = "/".join(map(_encode_part, parts))
    if len(key) <= MAX_KEY_LENGTH:
        return key
    return _append_digest(key[: MAX_KEY_LENGTH - DIGEST_LENGTH - 2] + "_", key)


def _encode_part(part: str) -> str:
    sanitized = re.sub(r"[^\w -]", "_", part) or "_"
    return part if sanitized == part else _append_digest(sanitized, part)


def _append_digest(prefix: str, original: str) -> str:
    digest = hashlib.sha256(original.encode(errors="surrogatepass")).hexdigest()
    return f"{prefix}.{digest[:DIGEST_LENGTH]}"
