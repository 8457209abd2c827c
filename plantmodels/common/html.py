"""Rendering of self-contained HTML pages, with all template values escaped."""

import base64
import io
from importlib.resources.abc import Traversable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

JPEG_QUALITY = 80


def render_template(template: Traversable, **values: Any) -> str:
    """Render the Jinja file `template` with `values`.

    The template may include `page_head.html`, and use the filters `spaced` (underscores as
    spaces), `n` (thousands separators) and `percent`.
    """
    environment = Environment(
        loader=PackageLoader("plantmodels.common", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["spaced"] = lambda name: name.replace("_", " ")
    environment.filters["n"] = "{:,}".format
    environment.filters["percent"] = "{:.0%}".format
    return environment.from_string(template.read_text("utf-8")).render(**values)


def encode_image_uri(image: Image.Image) -> str:
    """Encode the RGB `image` as a JPEG data URI, without its GPS position or other metadata."""
    stripped_image = Image.frombytes("RGB", image.size, image.tobytes())
    buffer = io.BytesIO()
    stripped_image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return encode_data_uri(buffer.getvalue(), "image/jpeg")


def encode_data_uri(data: bytes, media_type: str) -> str:
    """Encode `data` as a base64 data URI."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
