"""Prefect events, which an automation can forward as notifications."""

from typing import Any

from tasks.common.logs import is_in_flow_run

IMAGES_ARRIVED_EVENT = "plantlab.photos.arrived"  # triggers the retrain deployment


def emit_event(event: str, model_name: str, payload: dict[str, Any]) -> None:
    """Emit `plantlab.<event>` for the registered model `model_name`.

    Does nothing outside a flow run, where there is no server to receive it.
    """
    if not is_in_flow_run():
        return
    from prefect import events

    resource = {
        "prefect.resource.id": f"plantlab.model.{model_name}",
        "prefect.resource.name": model_name,
    }
    events.emit_event(f"plantlab.{event}", resource, payload=payload)
