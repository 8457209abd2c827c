# Ray on your own machines, with the Prefect worker on the head. Set the addresses, the user and the
# image, and copy the generated .env files to the machines; see docs/team.md.
cluster_name: plantlab

# Every listed machine joins at the start, and stays.
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/plantlab # Ray copies it to the head, so make one for this alone

# The token is RAY_AUTH_TOKEN in node.env, which takes precedence over this file. Without the entry,
# `ray up` mounts one that only ssh_user can read, and the autoscaler, as uid 1000, fails on it.
auth_mode: token
file_mounts:
  ~/.ray/auth_token: ray-token-placeholder # empty, and readable by all users

# Ray adds the NVIDIA runtime on machines that have it.
docker:
  image: registry.example.com/plantlab:0.11.0
  container_name: plantlab
  run_options:
    - --init
    - --ulimit=nofile=65536:65536
    - --env-file=node.env
    # Not in the image: on Kubernetes it would expose every GPU to pods that requested none.
    - --env=NVIDIA_VISIBLE_DEVICES=all
    - --env=NVIDIA_DRIVER_CAPABILITIES=compute,utility
    - --volume=plantlab-data:/data
  head_run_options:
    - --env-file=client.env

# `ray up` selects autoscaler v2, which counts the head as a worker and leaves one machine out.
head_start_ray_commands:
  - ray stop
  - RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --include-dashboard=false
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
  # The lock keeps a second `ray up` from starting a second worker.
  - RAY_enable_autoscaler_v2=0 RAY_ADDRESS=auto setsid --fork flock --nonblock /data/worker.lock
    python /opt/plantlab/infra/worker.py </dev/null >>/data/worker.log 2>&1

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
