"""Validate each file in infra/, and the DVC pipeline, with its own tool or schema."""

import re
import stat
import subprocess
import sys
import tomllib

import pytest
import yaml

from tasks.common.environment import TELEMETRY_OPT_OUT_VARIABLES
from tasks.common.events import IMAGES_ARRIVED_EVENT
from tests.support.compose_files import (
    CONTAINER_PORTS,
    INFRA_DIRECTORY,
    REPOSITORY_ROOT,
    find_executable_or_skip,
    generate_secrets,
    read_env_file,
    read_image_variables,
    resolve_compose_project,
)
from tests.support.s3_server import WEED_EXECUTABLE

KUBERNETES_VERSION = "1.33"
PUBLISHED_ADDRESS = "127.0.0.7"  # never contacted


def read_infra_yaml(relative_path):
    return yaml.safe_load((INFRA_DIRECTORY / relative_path).read_text())


def read_pyproject():
    return tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())


def get_locked_version(package):
    lock_text = (REPOSITORY_ROOT / "requirements.lock").read_text()
    return re.search(rf"(?m)^{package}==(\S+)", lock_text)[1]


def read_server_secrets(directory):
    variables = read_env_file(directory / ".env")
    del variables["ADDRESS"]
    return variables


@pytest.fixture(scope="module")
def secrets_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secrets")
    generate_secrets(directory, "--address", PUBLISHED_ADDRESS).check_returncode()
    return directory


@pytest.fixture(scope="module")
def services(secrets_directory):
    return resolve_compose_project(secrets_directory / ".env", "compose.gpu.yaml")["services"]


@pytest.fixture(scope="module")
def pod_templates():
    spec = read_infra_yaml("kuberay/ray-cluster.yaml")["spec"]
    return [group["template"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


@pytest.fixture(scope="module")
def containers(pod_templates):
    return [container for pod in pod_templates for container in pod["spec"]["containers"]]


def test_secret_files_are_private(secrets_directory):
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets_directory.iterdir()} == {0o600}


def test_default_address_is_loopback(tmp_path):
    generate_secrets(tmp_path).check_returncode()
    assert read_env_file(tmp_path / ".env")["ADDRESS"] == "127.0.0.1"


def test_secrets_are_unique_and_not_printed(secrets_directory, tmp_path):
    result = generate_secrets(tmp_path)
    new_secrets = list(read_server_secrets(tmp_path).values())
    all_secrets = new_secrets + list(read_server_secrets(secrets_directory).values())
    assert len(set(all_secrets)) == len(all_secrets)
    assert not any(secret in result.stdout + result.stderr for secret in new_secrets)


def test_existing_secrets_are_not_replaced(tmp_path):
    generate_secrets(tmp_path).check_returncode()
    expected_contents = {path: path.read_text() for path in tmp_path.iterdir()}
    result = generate_secrets(tmp_path)
    assert result.returncode != 0
    assert str(tmp_path / ".env") in result.stderr
    assert {path: path.read_text() for path in tmp_path.iterdir()} == expected_contents


@pytest.mark.parametrize("address", ["0.0.0.0", "a name"])
def test_unusable_address_is_rejected(tmp_path, address):
    result = generate_secrets(tmp_path, "--address", address)
    assert result.returncode != 0
    assert address in result.stderr
    assert "Traceback" not in result.stderr
    assert not any(tmp_path.iterdir())


def get_bucket_settings(services):
    destination = services["mlflow"]["command"][-1].removeprefix("--artifacts-destination=")
    return destination, services["worker"]["environment"]["PLANTLAB_BUCKET"]


def test_default_bucket_is_the_one_of_earlier_releases(services):
    assert get_bucket_settings(services) == ("s3://plantlab/mlflow", "plantlab")


def test_chosen_bucket_reaches_mlflow_and_every_worker(tmp_path):
    generate_secrets(tmp_path, "--bucket", "hill-farm").check_returncode()
    services = resolve_compose_project(tmp_path / ".env")["services"]
    assert get_bucket_settings(services) == ("s3://hill-farm/mlflow", "hill-farm")
    assert read_env_file(tmp_path / "client.env")["PLANTLAB_BUCKET"] == "hill-farm"


@pytest.mark.parametrize("bucket_name", ["s3://leaves", "Leaves", "a..b"])
def test_invalid_bucket_name_is_rejected(tmp_path, bucket_name):
    result = generate_secrets(tmp_path, "--bucket", bucket_name)
    assert f"'{bucket_name}' is not a bucket name" in result.stderr
    assert not any(tmp_path.iterdir())


def test_git_ignores_the_secrets(secrets_directory):
    paths = [f"infra/{path.name}" for path in secrets_directory.iterdir()]
    command = ["git", "check-ignore", *paths]
    assert subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True).split() == paths


def test_compose_has_no_default_for_any_secret(secrets_directory, tmp_path):
    variables = read_env_file(secrets_directory / ".env")
    for missing_name in variables:
        lines = [f"{name}={value}\n" for name, value in variables.items() if name != missing_name]
        (tmp_path / ".env").write_text("".join(lines))
        with pytest.raises(ValueError, match=f"{missing_name} .* run generate_secrets"):
            resolve_compose_project(tmp_path / ".env")


def test_compose_publishes_only_authenticated_ports(services):
    published_ports = {
        (name, port["host_ip"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    assert published_ports == {
        (name, PUBLISHED_ADDRESS, CONTAINER_PORTS[name]) for name in ("s3", "mlflow", "prefect")
    }
    # The team stack test runs entirely on loopback, so it cannot detect this option's absence.
    assert "-ip.bind=127.0.0.1" in services["s3"]["command"]


def test_no_command_line_has_a_secret(secrets_directory, services):
    secrets = read_server_secrets(secrets_directory)
    for service in services.values():
        command_lines = " ".join([*service["command"], *service["healthcheck"]["test"]])
        assert [name for name, secret in secrets.items() if secret in command_lines] == []


def test_gpu_override_reserves_gpus_for_the_worker(services):
    (reservation,) = services["worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert reservation["capabilities"] == ["gpu"]


def test_dockerfile_passes_hadolint():
    command = [find_executable_or_skip("hadolint"), INFRA_DIRECTORY / "Dockerfile"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_build_context_includes_the_wheel_inputs():
    included_paths = re.findall(r"(?m)^!(.+)", (REPOSITORY_ROOT / ".dockerignore").read_text())
    pyproject = read_pyproject()
    packages = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    symlink_targets = [
        str(path.resolve().relative_to(REPOSITORY_ROOT.resolve()))
        for package in packages
        for path in (REPOSITORY_ROOT / package).rglob("*")
        if path.is_symlink()
    ]
    assert {*packages, *symlink_targets, pyproject["project"]["readme"]} <= set(included_paths)


def test_build_context_includes_the_scripts_that_the_image_runs():
    included_paths = (REPOSITORY_ROOT / ".dockerignore").read_text().split()
    text = "".join((INFRA_DIRECTORY / name).read_text() for name in ("Dockerfile", "compose.yaml"))
    assert {f"!{path}" for path in re.findall(r"infra/\w+\.py", text)} <= set(included_paths)


def test_image_finds_the_driver_that_gke_mounts():
    assert "/usr/local/nvidia/lib64" in read_image_variables()["LD_LIBRARY_PATH"].split(":")


def test_image_disables_all_telemetry():
    assert TELEMETRY_OPT_OUT_VARIABLES.items() <= read_image_variables().items()


def test_ray_cluster_file_matches_the_autoscaler_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(read_infra_yaml("ray-cluster.yaml"))
    validate_config(config)
    (node_type,) = config["available_node_types"].values()
    assert node_type["min_workers"] == node_type["max_workers"] > 0
    for command in (*config["head_start_ray_commands"], *config["worker_start_ray_commands"]):
        subprocess.run(["bash", "-n", "-c", command], check=True)


def test_prefect_yaml_matches_the_deployment_schema():
    from prefect.cli.deploy._models import PrefectYamlModel
    from prefect.events import DeploymentEventTrigger

    # By default the model ignores unknown keys.
    project = PrefectYamlModel.model_validate(read_infra_yaml("prefect.yaml"), extra="forbid")
    deployments = {deployment.name: deployment for deployment in project.deployments}
    entrypoints = {name: deployment.entrypoint for name, deployment in deployments.items()}
    assert entrypoints == {name: f"flows.{name}.{name}" for name in ("sweep", "study", "retrain")}
    (trigger,) = deployments["retrain"].triggers
    assert DeploymentEventTrigger(**trigger).expect == {IMAGES_ARRIVED_EVENT}


def test_manifests_match_the_kubernetes_schemas(pod_templates):
    import kubernetes_validate

    manifests = [read_infra_yaml(path) for path in (INFRA_DIRECTORY / "kuberay").iterdir()]
    # No package has the schema of RayCluster, so its pod templates are validated instead.
    manifests = [manifest for manifest in manifests if manifest["kind"] != "RayCluster"]
    manifests += [{"apiVersion": "v1", "kind": "Pod", **pod} for pod in pod_templates]
    validated_kinds = [
        kubernetes_validate.validate(manifest, KUBERNETES_VERSION, strict=True)
        for manifest in manifests
    ]
    assert len(validated_kinds) == 4


def test_pods_reference_only_generated_secrets(secrets_directory, containers):
    variables_by_secret = {
        f"plantlab-{path.stem}": read_env_file(path) for path in secrets_directory.iterdir()
    }
    for container in containers:
        secret_names = [source["secretRef"]["name"] for source in container["envFrom"]]
        container_variables = {key for name in secret_names for key in variables_by_secret[name]}
        assert "RAY_AUTH_TOKEN" in container_variables
        for variable in container["env"]:
            reference = variable.get("valueFrom", {}).get("secretKeyRef")
            if reference:
                assert reference["key"] in variables_by_secret[reference["name"]]


def test_tool_versions_match_the_lock_file():
    assert read_infra_yaml("prefect.yaml")["prefect-version"] == get_locked_version("prefect")
    ray_cluster = read_infra_yaml("kuberay/ray-cluster.yaml")
    assert ray_cluster["spec"]["rayVersion"] == get_locked_version("ray")
    uv_version = re.search(r"UV_VERSION := (.+)", (REPOSITORY_ROOT / "Makefile").read_text())[1]
    assert f"uv=={uv_version}\n" in (INFRA_DIRECTORY / "Dockerfile").read_text()


def test_image_tags_match_the_project_version(services, containers):
    images = [services[name]["image"] for name in ("mlflow", "prefect", "worker")]
    images += [container["image"] for container in containers]
    images.append(read_infra_yaml("ray-cluster.yaml")["docker"]["image"])
    version = read_pyproject()["project"]["version"]
    assert {image.rpartition("/")[2] for image in images} == {f"plantlab:{version}"}


@pytest.mark.skipif(not WEED_EXECUTABLE, reason="needs SeaweedFS; run `make s3-server`")
def test_s3_image_matches_the_tested_seaweedfs_version(services):
    version_output = subprocess.check_output([WEED_EXECUTABLE, "version"], text=True)
    assert services["s3"]["image"].rpartition(":")[2] in version_output.split()


def test_dvc_ignores_the_template_pipeline():
    command = [sys.executable, "-m", "dvc", "stage", "list", "--all", "--name-only"]
    stage_names = subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True).split()
    assert stage_names == ["ingest", "sweep"]
