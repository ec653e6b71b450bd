"""Text files as editors and spreadsheets save them."""

import json


def encoding_of(start: bytes) -> str:
    """UTF-8, unless a file's first bytes are those of UTF-16 or UTF-32. It drops a leading mark."""
    return json.detect_encoding(start)
