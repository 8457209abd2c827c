"""Thumbnails of stored images, for HTML pages."""

from PIL import Image

from plantmodels.data.decoding.decoder import UnreadableImageError, create_placeholder, decode_image

THUMBNAIL_SIZE = 160


def create_thumbnail(data: bytes, max_size: int = THUMBNAIL_SIZE) -> Image.Image:
    """Decode the image file `data`, and scale it down to at most `max_size` pixels per side."""
    try:
        image = decode_image(data, max_size)
    except UnreadableImageError:  # stored by a release whose decoder accepted it
        image = decode_image(create_placeholder(data), max_size)
    image.thumbnail((max_size, max_size))
    return image
