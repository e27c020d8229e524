"""Reading a picture: a small vision-language model describes it, and OCR reads its text."""

import hashlib
import io
import threading
from functools import cache
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError, ServiceError, ToolError
from reflectgym.io.cache import cached, fingerprint
from reflectgym.io.files import read_bytes
from reflectgym.plugins import import_extra
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.running import off_the_clock
from reflectgym.tools.tool import Tool

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
PROMPT = "Describe this image briefly."
MAX_NEW_TOKENS = 64
MAX_PIXELS = 50_000_000

# One picture at a time: the models already use every core, and are loaded once.
_reading = threading.Lock()


def describe_image(image: str | Path | bytes) -> str:
    """Describe a picture in words. The result is cached by the picture's content.

    Args:
        image: The picture's path, or its bytes.

    Returns:
        A caption, and any text in the picture.

    Raises:
        InputError: It is not a picture that can be read, or the `images` extra is missing.
        ServiceError: The captioning model can't be loaded.
    """
    data = image if isinstance(image, bytes) else read_bytes(Path(image).expanduser())
    name = "The data" if isinstance(image, bytes) else str(image)

    def write(folder: Path) -> None:
        picture = _decode(data, name)
        # The work is bounded, and most of the time goes on loading and on other episodes' pictures.
        with off_the_clock(), _reading:
            caption, words = _caption(picture), _recognise_text(picture)
        text = f"{caption}\nText in the image: {' | '.join(words)}" if words else caption
        (folder / "description.txt").write_text(text, encoding="utf-8")

    key = fingerprint([hashlib.sha256(data).hexdigest(), MODEL, REVISION, PROMPT, MAX_NEW_TOKENS])
    return cached(
        "images", key, write, lambda folder: (folder / "description.txt").read_text(encoding="utf-8")
    )


def image_to_text_tool(folder: str | Path) -> Tool:
    """A tool that describes the pictures in a folder."""
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that holds the pictures.")
    import_extra("rapidocr", "images")

    def image_to_text(image: str) -> str:
        """Describe a picture, and read the text in it.

        Args:
            image: The picture's file name.
        """
        try:
            path = (root / image).resolve()
            if not (path.is_relative_to(root) and path.is_file()):
                raise FileNotFoundError(image)
        except (OSError, ValueError, RuntimeError):
            raise ToolError(f"There is no picture named {image}.") from None
        try:
            return describe_image(path)
        except UnreadableImageError:
            raise ToolError(f"{image} is not a picture that can be read.") from None

    return tool_from_function(image_to_text)


class UnreadableImageError(InputError):
    """The fault is in the picture, and not in the installation."""


def _decode(data: bytes, name: str) -> Any:
    pillow, operations = import_extra("PIL.Image", "images"), import_extra("PIL.ImageOps", "images")
    try:
        picture = pillow.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"])
        if picture.width * picture.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
        picture = operations.exif_transpose(picture).convert("RGBA")
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        reason = "unknown format" if isinstance(error, pillow.UnidentifiedImageError) else error
        raise UnreadableImageError(
            f"{name} can't be read as a picture ({reason}). Use PNG or JPEG."
        ) from error
    # Diagrams are often black on nothing, and dropping the alpha channel would leave them all black.
    return pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture).convert("RGB")


def _caption(picture: Any) -> str:
    processor, model = _captioner()
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    # Splitting into tiles costs up to 17 passes, for small print that OCR reads better.
    inputs = processor(text=prompt, images=[picture], do_image_splitting=False, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    written = processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    caption = " ".join(written.split())
    # The token limit can cut the last sentence short.
    return caption if caption.endswith(".") else caption[: caption.rfind(". ") + 1] or caption


def _recognise_text(picture: Any) -> tuple[str, ...]:
    return tuple(_recogniser()(picture).txts or ())


@cache
def _captioner() -> tuple[Any, Any]:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(MODEL, revision=REVISION, backend="pil")
        return processor, AutoModelForImageTextToText.from_pretrained(
            MODEL, revision=REVISION, dtype="float32"
        )
    except OSError as error:
        raise ServiceError(
            f"Can't load {MODEL}. On a machine that reaches the hub, run `hf download {MODEL} --revision "
            f"{REVISION}`, and copy what it fetched into the Hugging Face cache here. {error}"
        ) from error


@cache
def _recogniser() -> Any:
    return import_extra("rapidocr", "images").RapidOCR(params={"Global.log_level": "error"})
