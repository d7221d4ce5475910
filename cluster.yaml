# An autoscaling Ray cluster on AWS. docs/cluster.md goes from here to a submitted job.
# Replace the security group and the image, and the region if need be, then run `ray up cluster.yaml`.
cluster_name: raypipe
auth_mode: token
max_workers: 34
upscaling_speed: 4.0
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: raypipe
  pull_before_run: true

head_node_type: head
available_node_types:
  # The head reads the input, coordinates and writes to S3. It runs no task.
  head:
    max_workers: 0
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      <<: &every_node
        # torch needs NVIDIA's driver 580 or later, which Ray's default image lacks.
        ImageId: ami-REPLACE-ME
        # Without a group of your own, Ray makes one that opens SSH to every address.
        SecurityGroupIds: [sg-REPLACE-ME]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, Encrypted: true}
  cpu:
    min_workers: 0
    max_workers: 32
    resources: {CPU: 32}
    node_config:
      <<: *every_node
      InstanceType: c7a.8xlarge
      InstanceMarketOptions: {MarketType: spot}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 4, GPU: 1}
    docker:
      worker_image: rayproject/ray:2.61.0-py311-gpu
    node_config:
      <<: *every_node
      InstanceType: g5.xlarge
      InstanceMarketOptions: {MarketType: spot}

# Only what the installation needs leaves this machine.
file_mounts:
  ~/raypipe/raypipe: ./raypipe
  ~/raypipe/pyproject.toml: ./pyproject.toml
  ~/raypipe/constraints.txt: ./constraints.txt
  ~/raypipe/README.md: ./README.md
  ~/raypipe/LICENSE: ./LICENSE
rsync_exclude: ["**/__pycache__"]

initialization_commands: []
setup_commands:
  - nvidia-smi || pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
  - pip install -c ~/raypipe/constraints.txt ~/"raypipe[aws]"
  # A GPU node whose card torch cannot use fails here, and is not paid for in silence.
  - if nvidia-smi; then python -c "import torch; torch.ones(1, device='cuda').sum().item()"; fi
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - >-
    ulimit -n 65536;
    RAY_task_oom_retries=3 ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
    --disable-usage-stats
worker_start_ray_commands:
  - >-
    ulimit -n 65536;
    RAY_task_oom_retries=3 ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
    --disable-usage-stats
