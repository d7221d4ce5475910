# The runtime environment of every job. raypipe and torch are on the nodes already, because an
# installation here would be repeated on each new node and can time out.
# Credentials do not belong here: Ray's dashboard and logs show this file.
env_vars:
  PYTHONUNBUFFERED: "1"
  # For S3 other than Amazon's:
  # AWS_ENDPOINT_URL: https://s3.example.org
