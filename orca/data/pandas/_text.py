"""Turns a file's bytes into text, handling compression, encoding and line ends."""

import codecs
import io
import lzma
import re
import zipfile
import zlib
from dataclasses import dataclass
from typing import IO

import fsspec.compression

from orca._runtime.log import logger
from orca.errors import DataError

SAMPLE_BYTES = 1 << 18
# How a file begins, by the name of fsspec's codec. After bzip2's level comes a block's own mark.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ",
    "zip": rb"PK\x03\x04",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {b"PAR1": "a Parquet file; use read_parquet", b"\xd0\xcf\x11\xe0": "an Excel workbook"}


@dataclass(frozen=True)
class Sample:
    """A file's uncompressed bytes: all of them if ``whole``, and otherwise only the start."""

    content: bytes
    whole: bool
    compressed: bool


def read(name: str, file: IO[bytes], size: int = -1) -> Sample:
    """Return a file's uncompressed content, or its first ``size`` bytes."""
    start = file.read(10)
    file.seek(0)
    if what := _NOT_TEXT.get(start[:4]):
        raise DataError(f"{name} is not text: it is {what}.")
    codec = next((each for each, mark in _COMPRESSIONS.items() if re.match(mark, start)), None)
    try:
        options = {"filename": _only_member(name, file)} if codec == "zip" else {}
        stream = fsspec.compression.compr[codec](file, mode="rb", **options)
        content = stream.read(size)
        whole = size < 0 or not stream.read(1)
        return Sample(content, whole, compressed=codec is not None)
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if codec is None:
            raise
        raise DataError(f"{name} is compressed, but cut short or damaged: {error}.") from None


def _only_member(name: str, file: IO[bytes]) -> str:
    members = [each for each in zipfile.ZipFile(file).namelist() if not each.startswith("__MACOSX")]
    if len(members) != 1:
        raise DataError(f"{name} is a workbook or an archive of several files. Export it as CSV.")
    return members[0]


def find_encoding(name: str, sample: Sample) -> str:
    """Return the encoding that a sample shows, or the only likely one."""
    # charset-normalizer and chardet misread tables, which hold too little prose: they take Western
    # names for cp1250, Mac or Asian text, and say nothing.
    content = sample.content
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    if content.count(0) * 8 > len(content):
        return "utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be"
    if content.count(0) >= max(content.count(b"\n"), 1):  # UTF-16 has one in each line end.
        raise DataError(
            f"{name} holds null bytes, so it may be UTF-16 without a byte-order mark. Pass its "
            'encoding, such as encoding="utf-16-le", "utf-16-be" or "utf-8".'
        )
    try:
        codecs.getincrementaldecoder("utf-8")().decode(content, sample.whole)
    except UnicodeDecodeError as error:
        if not _is_western(content):
            raise _undecodable(name, "utf-8", error) from None
        logger.warning(
            "%s is not UTF-8; reading it as cp1252. Pass encoding= if that is wrong.", name
        )
        return "cp1252"
    return "utf-8"


def _is_western(content: bytes) -> bool:
    """Whether text reads well in cp1252, which Excel saves in western Europe and the Americas."""
    # Western text has accents here and there. Other scripts have whole words of them.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", content)))
    if in_runs * 2 > len(re.findall(rb"[\x80-\xff]", content)):
        return False
    partly_utf8 = re.search(rb"[\xc2-\xc5][\x80-\xbf]", content)
    # The letters of Polish, DOS and Mac code pages come out as signs in the middle of words.
    signs = re.search(rb"[a-z][\x82-\x84\x86-\x88\x8a\x8e\x9f\xb3\xb9\xbe\xbf][a-z]", content)
    return not partly_utf8 and not signs


def decode(name: str, sample: Sample, encoding: str, errors: str = "strict") -> str:
    """Decode a sample and normalise its line ends. A partial sample loses its incomplete line."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
    try:
        text = decoder.decode(sample.content, sample.whole)
    except UnicodeDecodeError as error:
        raise _undecodable(name, encoding, error) from None
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    if sample.whole or "\n" not in text:
        return text
    return text[: text.rfind("\n") + 1]


def _undecodable(name: str, encoding: str, error: UnicodeDecodeError) -> DataError:
    near = bytes(error.object[max(error.start - 10, 0) : error.end + 10])
    return DataError(
        f"{name} is not {encoding} text, as {near!r} shows. Pass its encoding, such as "
        'encoding="cp1252" (Western), "cp1250" (Central European), "cp1251" (Cyrillic), "gbk" or '
        '"shift_jis".'
    )
