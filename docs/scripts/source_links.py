"""A MkDocs hook. The pages link to files of the repository, so the site gets a page for each of those."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
LINK = re.compile(r"(?<=\]\()(?!https?:)([^)#\s]+)")
SOURCE = "source"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = [f"docs/{page.src_uri}" for page in files.documentation_pages()]
    while waiting:
        page = waiting.pop()
        for link in LINK.findall((ROOT / page).read_text()):
            target = _target(page, link)
            # A link to a missing file is left for MkDocs to report.
            if (ROOT / target).exists() and not files.get_file_from_path(uri := _uri(target)):
                content, hidden = _content(target), InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, uri, content=content, inclusion=hidden))
                waiting += [target] * target.endswith(".md")
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri
    path = uri.removeprefix(f"{SOURCE}/").removesuffix(".md") if page.file.generated_by else f"docs/{uri}"
    if not path.endswith(".md"):
        return markdown
    here = posixpath.dirname(f"/{uri}")
    return LINK.sub(lambda link: posixpath.relpath(f"/{_uri(_target(path, link[1]))}", here), markdown)


def _target(page: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _uri(path: str) -> str:
    """Where a file of the repository stands in the site."""
    return path.removeprefix("docs/") if path.startswith("docs/") else f"{SOURCE}/{path}.md"


def _content(target: str) -> str:
    path = ROOT / target
    if path.is_dir():
        names = sorted(inner.name for inner in path.iterdir() if inner.name != "__pycache__")
        return f"# {target}/\n\n" + "".join(f"- `{name}`\n" for name in names)
    if path.suffix == ".md":
        return path.read_text()
    return f"# {target}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"
