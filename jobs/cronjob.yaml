# A refresh every night at 02:30, in one pod. It needs no KubeRay, whose
# RayCronJob is alpha and lets runs overlap.
# Replace the image and the two URIs, then run `kubectl apply -f jobs/cronjob.yaml`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raypipe-cache  # Reference tables are downloaded once, not every night.
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: raypipe-refresh
spec:
  schedule: "30 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 2  # A retry resumes from S3.
      activeDeadlineSeconds: 82800  # A refresh that hangs must not hold up the next.
      podFailurePolicy:
        rules:
          - action: FailJob  # Bad input stays bad.
            onExitCodes: {operator: In, values: [2]}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {fsGroup: 100}  # The group of the image's user, who writes the cache.
          containers:
            - name: refresh
              image: REGISTRY/raypipe:0.3.0
              command: [raypipe, refresh, "s3://BUCKET/study.yaml", --out, "s3://BUCKET/out"]
              env:
                - {name: PYTHONUNBUFFERED, value: "1"}
                - {name: RAYPIPE_CACHE, value: /cache}
              envFrom:
                - secretRef: {name: raypipe-s3, optional: true}
              resources:
                requests: {cpu: "8", memory: 16Gi}
                limits: {cpu: "8", memory: 16Gi}
              volumeMounts:
                - {name: object-store, mountPath: /dev/shm}
                - {name: cache, mountPath: /cache}
          volumes:
            - name: object-store
              emptyDir: {medium: Memory}
            - name: cache
              persistentVolumeClaim: {claimName: raypipe-cache}
