"""Make a DVC remote's `profile` option usable on nodes that lack that AWS profile.

Such a node gets the profile's endpoint and region from the driver, and uses its own credentials.
"""

import os
from collections.abc import Mapping

from botocore.exceptions import ConfigParseError, ProfileNotFound
from botocore.session import Session

from plantmodels.common.errors import PlantlabError

# boto3 prefers these variables to a profile's settings. By the name of the remote's option.
OVERRIDING_VARIABLES = {
    "endpointurl": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "region": ("AWS_DEFAULT_REGION",),
}


def add_profile_location(remote_options: Mapping[str, str]) -> dict[str, str]:
    """Return `remote_options` with the endpoint and region that the driver takes from `profile`.

    Raises `PlantlabError` if this machine cannot read the profile.
    """
    profile_name = remote_options.get("profile")
    if not profile_name:
        return dict(remote_options)
    session = Session(profile=profile_name)
    try:
        profile = session.get_scoped_config()
    except (ConfigParseError, ProfileNotFound) as error:
        raise PlantlabError(
            f"The DVC remote's profile '{profile_name}' cannot be used ({error}); run "
            f"`aws configure --profile {profile_name}`, or unset it with `dvc remote modify`."
        ) from None
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    profile_options = {
        "endpointurl": services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url"),
        "region": profile.get("region"),
    }
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        del profile_options["endpointurl"]
    effective_options = {
        name: value
        for name, value in profile_options.items()
        if value and not any(map(os.environ.get, OVERRIDING_VARIABLES[name]))
    }
    return effective_options | dict(remote_options)


def remove_missing_profile(remote_options: Mapping[str, str]) -> dict[str, str]:
    """Return `remote_options`, without `profile` if this machine has no profile of that name."""
    options = dict(remote_options)
    if "profile" in options and options["profile"] not in Session().available_profiles:
        del options["profile"]
    return options
