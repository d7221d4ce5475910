# The image for rayjob.yaml. From the repository's root:
#   docker build -f jobs/Dockerfile -t REGISTRY/raypipe:0.3.0 .
# It has torch's CUDA build, which runs on CPU nodes too.
FROM rayproject/ray:2.61.0-py311-cpu
COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE /tmp/raypipe/
COPY --chown=ray raypipe /tmp/raypipe/raypipe
# Without the bootstrap file, a head asks three clouds' metadata addresses where it runs.
RUN pip install --no-cache-dir -c /tmp/raypipe/constraints.txt /tmp/raypipe \
    && echo '{}' > ~/ray_bootstrap_config.yaml
