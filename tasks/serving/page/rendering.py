"""Render a page that extends `layout.html`, and describe a model's classes for it."""

from collections.abc import Collection, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from plantmodels.data.labels.display_names import create_display_names, is_disease

TOP_K = 3  # the number of classes under `guesses`


def render_page(template_name: str, **values: object) -> str:
    """Render the Jinja file `template_name`, which is relative to `tasks/serving`."""
    loader = PackageLoader("tasks.serving", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template_name).render(**values).lstrip()


def describe_classes(
    version: str, classes: Sequence[str], healthy_classes: Collection[str]
) -> dict[str, Any]:
    """Return the body of `GET /classes`."""
    display_names = create_display_names(classes, healthy_classes)
    return {
        "version": version,
        "crops": sorted({name.crop for name in display_names.values() if name.crop}),
        "classes": [
            {
                "label": label,
                "name": name.text,
                "healthy": label in healthy_classes,
                # Without a known healthy class, any class could be it.
                "diseased": bool(healthy_classes) and is_disease(label, healthy_classes),
            }
            for label, name in display_names.items()
        ],
    }
