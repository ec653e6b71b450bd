"""Text files as editors and spreadsheets save them."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_file(content: bytes) -> str:
    """UTF-8 unless the file shows otherwise. Other bytes survive as `os.fsdecode` keeps them.

    Raises `UnicodeDecodeError` for a file that says it is UTF-16 or UTF-32 and is not.
    """
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return content.decode(encoding)
    # With no mark, UTF-16 shows as a NUL in most pairs of bytes, always on the same side.
    sample = content[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if len(content) % 2 == 0 and max(even, odd) > len(sample) // 4 > min(even, odd) * 8:
        return content.decode("utf-16-le" if odd > even else "utf-16-be")
    return content.decode("utf-8-sig", "surrogateescape")
