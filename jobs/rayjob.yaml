# One run on a cluster of its own, which KubeRay 1.7 or later removes afterwards.
# Replace the image and the two URIs, then run `kubectl apply -f jobs/rayjob.yaml`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raypipe
spec:
  entrypoint: raypipe run s3://BUCKET/study.yaml --out s3://BUCKET/out
  runtimeEnvYAML: |
    env_vars:
      PYTHONUNBUFFERED: "1"
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  backoffLimit: 2  # A retry gets a new cluster and resumes from S3.
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray-head
              image: &image REGISTRY/raypipe:0.3.0
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_task_oom_retries, value: "3"}
              # Only the head touches S3. The secret holds the usual AWS_* variables.
              envFrom:
                - secretRef: {name: raypipe-s3, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 32
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  requests: {cpu: "8", memory: 12Gi}
                  limits: {cpu: "8", memory: 12Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 0  # Raise it where Kubernetes has GPU nodes.
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  requests: {cpu: "2", memory: 12Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "2", memory: 12Gi, nvidia.com/gpu: "1"}
