"""Edited copies of the default `params.yaml`."""


def write_edited_params(params_path, output_directory, old_text, new_text):
    """Copy `params_path` with the first `old_text` replaced, and return the copy's path."""
    text = params_path.read_text()
    assert old_text in text
    output_path = output_directory / "params.yaml"
    output_path.write_text(text.replace(old_text, new_text, 1))
    return output_path
