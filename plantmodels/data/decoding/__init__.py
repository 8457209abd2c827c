"""Image decoding: formats, EXIF orientation, color profiles and truncation checks."""
