"""Generate the passwords of a team's servers, and the variables with which clients reach them."""

from __future__ import annotations  # the host's python3 may be older than 3.10

import argparse
import re
import secrets
import shutil
import subprocess
import sys
from ipaddress import IPv4Address
from pathlib import Path

PASSWORD_VARIABLES = (
    "POSTGRES_PASSWORD",
    "MLFLOW_DATABASE_PASSWORD",
    "MLFLOW_PASSWORD",
    "MLFLOW_SESSION_KEY",
    "PREFECT_DATABASE_PASSWORD",
    "PREFECT_PASSWORD",
    "S3_PASSWORD",
)
CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 3650 "
    "-subj /CN=plantlab -keyout -"
)
BUCKET_NAME_PATTERN = re.compile(r"(?!.*\.\.)[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")


def generate_variables(address: IPv4Address, bucket_name: str | None) -> dict[str, dict[str, str]]:
    """Return the variables of each file, by file name.

    The clients' files have no quotes, since docker and kubectl would keep them in the values.
    """
    passwords = {name: secrets.token_hex(24) for name in PASSWORD_VARIABLES}
    certificate_pem = subprocess.check_output(
        CERTIFICATE_COMMAND.split(), stderr=subprocess.DEVNULL, text=True
    )
    s3_variables = {
        "AWS_ENDPOINT_URL": f"http://{address}:8333",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "plantlab",
        "AWS_SECRET_ACCESS_KEY": passwords["S3_PASSWORD"],
    }
    server_variables = {
        "MLFLOW_TRACKING_URI": f"http://{address}:5000",
        "MLFLOW_TRACKING_USERNAME": "plantlab",
        "MLFLOW_TRACKING_PASSWORD": passwords["MLFLOW_PASSWORD"],
        "PREFECT_API_URL": f"http://{address}:4200/api",
        "PREFECT_API_AUTH_STRING": f"plantlab:{passwords['PREFECT_PASSWORD']}",
    }
    bucket_variables = {"PLANTLAB_BUCKET": bucket_name} if bucket_name else {}
    server_secrets = passwords | {"S3_GRPC_PEM": f'"{certificate_pem}"'}
    return {
        ".env": {"ADDRESS": str(address)} | bucket_variables | server_secrets,
        "client.env": server_variables | s3_variables | bucket_variables,
        "node.env": s3_variables | {"RAY_AUTH_TOKEN": secrets.token_hex(32)},
    }


def parse_bucket_name(text: str) -> str:
    """Return `text` if S3 allows it as the name of a bucket."""
    if not BUCKET_NAME_PATTERN.fullmatch(text):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a bucket name; use 3 to 63 lowercase letters, digits, hyphens and "
            "single dots, with a letter or digit at each end"
        )
    return text


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--address",
        type=IPv4Address,
        default="127.0.0.1",
        help="the IP address of this machine on which the servers listen (default: %(default)s)",
    )
    parser.add_argument(
        "--bucket",
        type=parse_bucket_name,
        help="the name of the S3 bucket for datasets and models (default: plantlab)",
    )
    parser.add_argument(
        "--folder",
        dest="output_directory",
        metavar="FOLDER",
        type=Path,
        default=Path(__file__).parent,
        help="the output directory (default: that of this script)",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.address.is_unspecified:
        sys.exit("Clients cannot reach --address 0.0.0.0; give one of this machine's addresses.")
    if not shutil.which("openssl"):
        sys.exit("openssl is not installed, and the certificate needs it; install openssl.")
    variables_by_path = {
        arguments.output_directory / file_name: variables
        for file_name, variables in generate_variables(arguments.address, arguments.bucket).items()
    }
    for path in variables_by_path:
        if path.exists():
            sys.exit(f"{path} exists, and new passwords would not open the existing databases.")
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for path, variables in variables_by_path.items():
        path.touch(mode=0o600, exist_ok=False)
        path.write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
