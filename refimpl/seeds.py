"""One run's seed, split into an independent seed for each use."""

import hashlib


def derive(*parts: object) -> int:
    """A 63-bit seed that depends only on the text of `parts`, on any machine and in any process."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
