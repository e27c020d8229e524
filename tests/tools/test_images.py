import os

import pytest
from PIL import Image, ImageDraw

from reflectgym import ToolError
from reflectgym.tools import images


def draw(path, words):
    picture = Image.new("RGBA", (400, 120))
    ImageDraw.Draw(picture).text((20, 30), words, fill="black", font_size=48)
    picture.save(path)
    return path


def test_text_on_a_transparent_picture_is_read_once(tmp_path, monkeypatch):
    captioned = []
    monkeypatch.setattr(images, "_caption", lambda picture: captioned.append(picture) or "A sign.")
    path = draw(tmp_path / "sign.png", "North 42")
    text = images.image_to_text_tool(tmp_path).function(image="sign.png")
    assert text == "A sign.\nText in the image: North 42"
    assert images.describe_image(path.read_bytes()) == text
    assert len(captioned) == 1


def test_only_pictures_inside_the_folder_are_read(tmp_path):
    outside, folder = draw(tmp_path / "outside.png", "Private"), tmp_path / "pictures"
    folder.mkdir()
    (folder / "link.png").symlink_to(outside)
    (folder / "notes.png").write_text("not a picture")
    read = images.image_to_text_tool(folder).function
    for name in ("../outside.png", str(outside), "link.png", "missing.png", "", "a\0", "a" * 5000):
        with pytest.raises(ToolError, match="no picture"):
            read(image=name)
    with pytest.raises(ToolError, match="not a picture"):
        read(image="notes.png")


@pytest.mark.skipif(
    not os.environ.get("REFLECTGYM_TEST_VLM"), reason="REFLECTGYM_TEST_VLM=1 runs the 500 MB model"
)
def test_the_real_model_sees_the_picture(tmp_path):
    picture = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(picture).ellipse((40, 40, 216, 216), fill="red")
    picture.save(tmp_path / "shape.png")
    assert "red" in images.describe_image(tmp_path / "shape.png").lower()
