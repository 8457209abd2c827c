"""`params.yaml`, presets, `--set` and studies, validated into frozen dataclasses."""
