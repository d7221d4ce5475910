import json
import subprocess
import uuid

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.processes import free_port, kill_family, wait_for


class S3Server:
    """SeaweedFS on loopback, with one bucket and one pair of keys."""

    def __init__(self, folder):
        self.folder, self.secret = folder, uuid.uuid4().hex
        self.ports = {
            f"{part}.port{kind}": free_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        keys = {"accessKey": "raypipe-test", "secretKey": self.secret}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": keys["accessKey"],
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=keys["accessKey"],
            aws_secret_access_key=self.secret,
            config=Config(retries={"max_attempts": 0}, read_timeout=5),
        )

    def start(self):
        options = {
            **self.ports,
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.config": self.folder / "s3.json",
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 20,
            "volume.minFreeSpace": 0,
        }
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                ["weed", "server", "-s3", *(f"-{key}={value}" for key, value in options.items())],
                stdout=log,
                stderr=log,
                cwd=self.folder,
            )
        wait_for(self._takes_writes, "the S3 server")

    def _takes_writes(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="cohorts")
            return self.client.put_object(Bucket="cohorts", Key="ready", Body=b"x" * 4096)
        except (BotoCoreError, ClientError):
            return False

    def stop(self):
        kill_family(self.process)
