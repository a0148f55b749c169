"""Which encoding rows travel in, and how their text is read where walbeam needs it.

Converting to UTF-8 and back can change bytes or fail: EUC_JP has two codes for some characters, and SQL_ASCII and
WIN1252 allow bytes that stand for none. So between equal encodings nothing is converted.
"""

from __future__ import annotations

from contextlib import suppress

UTF8, SQL_ASCII, EUC_TW = "UTF8", "SQL_ASCII", "EUC_TW"
# Python has no EUC_TW.
_CODECS = {SQL_ASCII: "utf-8", EUC_TW: "ascii", "KOI8R": "koi8_r", "KOI8U": "koi8_u"}


def wire_encoding(source: str, target: str, needs_text: bool) -> str:
    """For these server encodings. `needs_text` says that walbeam will read names or values that are not ASCII."""
    is_unconverted = source in (target, SQL_ASCII) and not (target == EUC_TW and needs_text)
    return target if is_unconverted else UTF8


def decode(data: bytes, encoding: str, errors: str = "backslashreplace") -> str:
    """By default, bytes that stand for no character are spelt as escapes."""
    for codec in _codecs(encoding):
        with suppress(UnicodeError):
            return data.decode(codec)
    return data.decode(_codecs(encoding)[0], errors)


def encode(text: str, encoding: str, errors: str = "strict") -> bytes:
    *preferred, last = _codecs(encoding)
    for codec in preferred:
        with suppress(UnicodeError):
            return text.encode(codec)
    return text.encode(last, errors)


def _codecs(encoding: str) -> tuple[str, ...]:
    if encoding == "EUC_JP":  # PostgreSQL's has NEC's extensions, which Python has only in the later standard
        return "euc_jp", "euc_jis_2004"
    return (_CODECS.get(encoding) or encoding.lower().replace("win", "cp"),)
