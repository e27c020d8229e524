"""Reading the user's passages. A file of a folder is read, or it is named."""

import io
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from reflectgym.envs.custom.rows import SUFFIXES, as_text, each_row, is_blank, read_user_rows
from reflectgym.errors import InputError
from reflectgym.io.files import is_hidden, read_bytes, read_text, suffix_of
from reflectgym.progress import warn
from reflectgym.tools.corpus.reader import Passage

TEXT_COLUMNS = ("text", "contents", "content", "passage")
TITLE_COLUMNS = ("title", "id", "_id")
_BLOCKS = "p div li tr dt pre blockquote section article header footer table title h1 h2 h3 h4 h5 h6"


def read_passages(path: Path) -> list[Passage]:
    """Read a table with `text` and perhaps `title`, or documents, whose paragraphs take the file's name."""
    if path.is_dir():
        passages, unread = [], []
        for file in _files(path, set()):
            found = _read_file(file) if suffix_of(file) in (*SUFFIXES, *DOCUMENTS) else []
            passages += found
            unread += [] if found else [str(file.relative_to(path))]
        if unread:
            warn(
                f"These files of {path} are not in the corpus: {', '.join(unread)}. "
                f"They have no text, or are none of: {', '.join([*DOCUMENTS, *SUFFIXES])}."
            )
    else:
        passages = _read_file(path)
    if not passages:
        raise InputError(
            f"env.corpus={path} has no passages. Give a table with a text column, "
            f"or files with text: {', '.join(DOCUMENTS)}."
        )
    return passages


def _files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(folder.resolve())  # a link may lead back up
    for entry in sorted(folder.iterdir()):
        if is_hidden(entry.name):
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in visited:
            yield from _files(entry, visited)


def _read_file(file: Path) -> list[Passage]:
    if (read := DOCUMENTS.get(suffix_of(file))) is None:
        return _read_table(file)
    lines = [" ".join(line.split()) or "\n" for line in read(file).splitlines()]
    title = Path(file.stem).stem if file.suffix.lower() == ".gz" else file.stem
    return [_passage(title, text) for text in " ".join(lines).split("\n") if text.strip()]


def _passage(title: str, text: str) -> Passage:
    """macOS stores an accent as a character of its own, which a policy's query would not match."""
    return Passage(*(unicodedata.normalize("NFC", " ".join(part.split())) for part in (title, text)))


def _read_table(file: Path) -> list[Passage]:
    rows = read_user_rows(file, [TEXT_COLUMNS], also=list(DOCUMENTS))
    unread: dict[str, None] = {}

    def passage(number: int, row: dict[str, Any]) -> Passage:
        column = next(name for name in TEXT_COLUMNS if name in row)
        unread.update(dict.fromkeys(name for name in row if name not in (column, *TITLE_COLUMNS)))
        text = as_text(row[column], column)
        if column == "contents" and "title" not in row and "\n" in text:  # the layout of Wikipedia dumps
            title, _, text = text.partition("\n")
            return _passage(title.strip().strip('"'), text)
        titles = (as_text(row[name], name) for name in TITLE_COLUMNS if not is_blank(row.get(name)))
        return _passage(next(titles, f"Passage {number}"), text)

    passages = each_row(file, rows, passage)
    if unread:
        warn(
            f"A passage is its title and its text. These columns of {file} are not read: {', '.join(unread)}."
        )
    return passages


def _html_text(file: Path) -> str:
    from bs4 import BeautifulSoup

    page = BeautifulSoup(" ".join(read_text(file).split()), "html.parser")
    for gap, names in (("\n\n", _BLOCKS), (" ", "br td th dd option")):
        for tag in page.find_all(names.split()):
            tag.insert(0, gap)
            tag.append(gap)
    return page.get_text()


def _pdf_text(file: Path) -> str:
    from pypdf import PdfReader

    data = read_bytes(file)
    try:
        pages = [page.extract_text() for page in PdfReader(io.BytesIO(data)).pages]
    except Exception as error:  # a damaged file makes pypdf raise built-in errors as well as its own
        raise InputError(f"Can't read {file} as a PDF ({error}). Export it again, or remove it.") from error
    blank = [str(number) for number, text in enumerate(pages, 1) if not text.strip()]
    if 0 < len(blank) < len(pages):
        warn(f"These pages of {file} have no text, and may be scans that need OCR: {', '.join(blank)}.")
    return "\n\n".join(pages)


DOCUMENTS: dict[str, Callable[[Path], str]] = {
    **dict.fromkeys((".txt", ".md", ".markdown", ".mdx", ".rst", ".adoc"), read_text),
    **dict.fromkeys((".html", ".htm"), _html_text),
    ".pdf": _pdf_text,
}
